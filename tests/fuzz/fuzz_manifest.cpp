// An input is a manifest or another record of a stream. It is read as it is, and with its checksum
// put right, so that edits reach the fields.
#include <cstdlib>

#include "stream/base_model.h"

namespace pulse {
namespace {

// What is accepted must survive being written and read again.
template <typename Decode, typename Encode>
void try_record(ByteView bytes, const Decode& decode, const Encode& encode) {
  Bytes written;
  try {
    written = encode(decode(bytes));
  } catch (const Error& error) {
    const Code code = error.code();
    if (code != Code::kCorrupt && code != Code::kUnsupported && code != Code::kUntrusted)
      std::abort();
    return;
  }
  if (encode(decode(written)) != written) std::abort();
}

void try_every_kind(ByteView bytes) {
  const auto unsigned_form = [](const auto& record) { return record.encode(std::nullopt); };
  try_record(bytes, Manifest::decode, unsigned_form);
  for (const auto kind : {VersionRecord::Kind::kAnchor, VersionRecord::Kind::kPin}) {
    try_record(
        bytes, [&](ByteView record) { return VersionRecord::decode(record, kind); }, unsigned_form);
  }
  const auto encode = [](const auto& record) { return record.encode(); };
  try_record(bytes, Announcement::decode, encode);
  try_record(bytes, BaseCopy::decode, encode);
  try_record(bytes, BaseTable::decode, encode);
  try_record(
      bytes, [](ByteView record) { return decode_notes("publisher", record); },
      [](const Metadata& notes) {
        const std::optional<Position> position = Position::from_notes(notes);
        return encode_notes("publisher", position ? position->to_notes() : notes);
      });
}

}  // namespace
}  // namespace pulse

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view text = pulse::text_of({data, size});
  pulse::try_every_kind({data, size});
  const size_t sign_and_checksum = std::min(text.rfind(R"(,"key")"), text.rfind(R"(,"checksum")"));
  pulse::try_every_kind(
      pulse::sign_and_checksum(std::string(text.substr(0, sign_and_checksum)) + "}", std::nullopt));
  return 0;
}
