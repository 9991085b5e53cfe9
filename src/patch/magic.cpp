#include "patch/magic.h"

#include "base/fail.h"

namespace pulse {

void Magic::write(ByteWriter& out) const {
  out.raw(view_of(letters));
  out.fixed(kFormatVersion);
}

void Magic::check(ByteView start) const {
  if (start.size() < kMagicBytes || !text_of(start).starts_with(letters) ||
      start[kMagicBytes - 1] == 0) {
    fail(Code::kCorrupt, "this is not {}", subject);
  }
  if (const unsigned version = start[kMagicBytes - 1]; version > kFormatVersion) {
    fail(Code::kUnsupported,
         "this is {} of format {}, and this build reads up to {}; upgrade PULSE", subject, version,
         kFormatVersion);
  }
}

}  // namespace pulse
