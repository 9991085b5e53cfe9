#pragma once

#include "base/file.h"
#include "stream/records.h"

namespace pulse {

// What a user names as a stream's base: hf://ORG/NAME[@REVISION], a checkpoint, or a stream with an
// optional @VERSION or @PIN.
struct BaseName {
  BaseModel::Kind kind = BaseModel::Kind::kCheckpoint;
  fs::path seed;      // The model or the stream, as a reader would name it.
  Selector selector;  // Only for a stream.

  // Makes no request. Throws kInvalidArgument.
  static BaseName parse(const std::string& text);

  // Says exactly which model this is now, for the manifests of the new stream `own`. It leaves the
  // table's fields unset. A parent's version is pinned, so that it is never collected.
  [[nodiscard]] BaseModel resolve(const Stream& own, const std::optional<SigningKey>& key,
                                  const RunOptions& run) const;
  // Throws kWrongBase if a short look shows that this is not the base that `own` has. That it
  // cannot be found is no error, since the stream may no longer need it.
  void check_is(const BaseModel& model, const Stream& own, const Cancel& cancel) const;
};

// Removes the pin that `resolve` made for a fork that will not use it, if the parent can be reached
// and written.
void release_parent(const Stream& fork, const BaseModel& model, const fs::path& seed,
                    const RunOptions& run);

}  // namespace pulse
