#include "folder/record.h"

#include "base/fail.h"
#include "checkpoint/file_pool.h"
#include "tensor/file_names.h"
#include "tensor/json_walk.h"

namespace pulse {
namespace {

constexpr uint64_t kRecordFormat = 1;
constexpr uint64_t kMaxRecordBytes = 128 * kMiB;

// The list decides what a commit deletes, so damage that is still valid JSON must be noticed.
std::string checksum_of(const FolderRecord& record) {
  ByteWriter fields;
  fields.varint(record.files.size());
  for (const auto& [path, stamp] : record.files) {
    fields.text(path);
    fields.fixed(stamp.inode);
    fields.fixed(stamp.size);
    fields.fixed(stamp.modified_ns);
  }
  for (const auto& [key, value] : record.notes) {
    fields.text(key);
    fields.text(value);
  }
  return to_hex(sha256(fields.view()));
}

struct RecordReader {
  FolderRecord record;
  uint64_t format = 0;
  std::string checksum;
  std::string section;
  FileStamp* stamp = nullptr;

  void visit(const JsonEvent& event) {
    if (event.kind == JsonEvent::Kind::kEnd) return;
    if (event.depth == 1) {
      section = event.key;
      if (section == "format") format = event.number;
      if (section == "checksum") checksum = event.text;
    } else if (event.depth == 2 && section == "notes") {
      record.notes[std::string(event.key)] = event.text;
    } else if (event.depth == 2 && section == "files") {
      stamp = &record.files[std::string(event.key)];
    } else if (event.depth == 3 && section == "files") {
      if (event.key == "inode") stamp->inode = event.number;
      if (event.key == "size") stamp->size = event.number;
      if (event.key == "modified_ns") stamp->modified_ns = static_cast<int64_t>(event.number);
    }
  }
};

}  // namespace

FolderRecord FolderRecord::take(const fs::path& folder, const std::vector<FileEntry>& files,
                                const std::map<std::string, std::string>& notes) {
  for (const auto& [key, value] : notes) {
    if (!is_utf8(key) || !is_utf8(value)) {
      fail(Code::kInvalidArgument, "the note {} is not UTF-8", quote(key));
    }
  }
  FolderRecord record{{}, notes};
  for (const FileEntry& file : files) {
    const std::optional<FileStamp> stamp = stamp_at(folder / file.path);
    if (!stamp) fail_errno("inspect", folder / file.path);
    record.files[file.path] = *stamp;
  }
  return record;
}

std::optional<FolderRecord> FolderRecord::read(const fs::path& folder) {
  const fs::path path = folder / kRecordName;
  RecordReader reader;
  try {
    const std::optional<Bytes> json = read_file(path, kMaxRecordBytes);
    if (!json) return std::nullopt;
    walk_json(text_of(*json), kRecordName, [&](const JsonEvent& event) { reader.visit(event); });
  } catch (const Error& error) {
    if (error.code() == Code::kCorrupt) return std::nullopt;
    throw;
  }
  if (reader.format > kRecordFormat) {
    fail(Code::kUnsupported, "{} has format {}, and this PULSE reads format {}; upgrade PULSE",
         quote(path.string()), reader.format, kRecordFormat);
  }
  if (reader.format != kRecordFormat || reader.checksum != checksum_of(reader.record)) {
    return std::nullopt;
  }
  for (const auto& file : reader.record.files) {
    if (!path_fault(file.first).empty()) return std::nullopt;
  }
  return std::move(reader.record);
}

Bytes FolderRecord::encode() const {
  std::string note_lines;
  for (const auto& [key, value] : notes) {
    note_lines += fmt::format("{}\n    {}: {}", note_lines.empty() ? "" : ",", json_string(key),
                              json_string(value));
  }
  std::string file_lines;
  for (const auto& [path, stamp] : files) {
    file_lines += fmt::format("{}\n    {}: {{\"size\": {}, \"inode\": {}, \"modified_ns\": {}}}",
                              file_lines.empty() ? "" : ",", json_string(path), stamp.size,
                              stamp.inode, static_cast<uint64_t>(stamp.modified_ns));
  }
  return bytes_of(fmt::format(R"({{
  "format": {},
  "notes": {{{}
  }},
  "files": {{{}
  }},
  "checksum": "{}"
}}
)",
                              kRecordFormat, note_lines, file_lines, checksum_of(*this)));
}

}  // namespace pulse
