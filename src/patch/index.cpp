#include "patch/index.h"

#include <array>

#include "base/fail.h"
#include "pulse/version.h"
#include "tensor/file_names.h"

namespace pulse {
namespace {

constexpr Magic kIndexMagic{"PULSEIX", "a patch's index"};

enum Flag : uint8_t {
  kHasBase = 1,
  kSameTensors = 2,
  kWeightsOnly = 4,
  kHasSha256 = 8,
  kOnBaseModel = 16
};
constexpr uint8_t kKnownFlags = 31;

struct CodecEntry {
  std::string_view name;
  codec::Id id;
};
constexpr std::array<CodecEntry, codec::kIdCount> kCodecs{{{"context", codec::Id::kContext},
                                                           {"values", codec::Id::kValuesZstd},
                                                           {"values-lz4", codec::Id::kValuesLz4},
                                                           {"dense", codec::Id::kDense}}};

Codec read_codec(ByteReader& in) {
  const auto id = in.fixed<uint8_t>();
  for (size_t i = 0; i < kCodecs.size(); ++i) {
    if (kCodecs[i].id == static_cast<codec::Id>(id)) return static_cast<Codec>(i);
  }
  fail(Code::kUnsupported, "the patch uses codec {}, which this build lacks; upgrade PULSE", id);
}

void write_state(ByteWriter& out, const State& state, bool weights_only) {
  out.raw(state.weights);
  if (!weights_only) out.raw(state.files);
}

State read_state(ByteReader& in, bool weights_only) {
  State state{in.fixed<Hash>()};
  if (!weights_only) state.files = in.fixed<Hash>();
  return state;
}

void write_group(ByteWriter& out, const GroupEntry& group, uint64_t& position) {
  out.fixed(static_cast<uint8_t>(group.codec));
  out.varint(group.bytes);
  out.varint(group.spans.size());
  for (const Span& span : group.spans) {
    out.varint(span.begin >= position ? (span.begin - position) * 2
                                      : (position - span.begin) * 2 - 1);
    out.varint(span.end - span.begin);
    position = span.end;
  }
}

GroupEntry read_group(ByteReader& in, uint64_t& position, uint64_t total_bytes) {
  GroupEntry group{codec_id(read_codec(in))};
  group.bytes = in.varint_at_most(codec::kMaxPayloadBytes, "a group's size");
  const size_t spans = in.count(2);
  uint64_t covered = 0;
  for (size_t i = 0; i < spans; ++i) {
    const uint64_t jump = in.varint_at_most(2 * total_bytes, "a span's start");
    const uint64_t begin = jump % 2 == 0 ? position + jump / 2 : position - (jump + 1) / 2;
    const uint64_t size = in.varint();
    if (size == 0 || begin > total_bytes || size > total_bytes - begin) {
      fail(Code::kCorrupt, "a span of the patch is empty, or lies outside the weights");
    }
    position = begin + size;
    covered += size;
    group.spans.push_back({begin, position});
    if (covered > codec::kMaxGroupChunks * kCellBytes) break;
  }
  if (group.bytes == 0 || spans == 0 || covered > codec::kMaxGroupChunks * kCellBytes) {
    fail(Code::kCorrupt, "a group of the patch is empty, or covers too many bytes");
  }
  return group;
}

std::vector<FileEdit> read_edits(ByteReader& in) {
  std::vector<FileEdit> edits;
  const size_t count = in.count(3);
  if (count > 2 * kMaxFiles) fail(Code::kCorrupt, "the patch edits {} files", count);
  while (edits.size() < count) {
    FileEdit edit{in.text()};
    if (const std::string fault = path_fault(edit.path); !fault.empty()) {
      fail(Code::kCorrupt, "the path {} {}", quote(edit.path), fault);
    }
    if (!edits.empty() && edits.back().path >= edit.path) {
      fail(Code::kCorrupt, "the patch's file {} is out of order", quote(edit.path));
    }
    edit.kind = static_cast<FileEdit::Kind>(
        in.varint_at_most(static_cast<uint8_t>(FileEdit::Kind::kRewrite), "a kind of edit"));
    if (edit.kind != FileEdit::Kind::kRemove) edit.compressed = bytes_of(in.sized());
    edits.push_back(std::move(edit));
  }
  return edits;
}

}  // namespace

std::string_view codec_name(Codec codec) { return kCodecs.at(static_cast<size_t>(codec)).name; }
codec::Id codec_id(Codec codec) { return kCodecs.at(static_cast<size_t>(codec)).id; }
std::string_view simd_target() { return codec::simd_target(); }

std::optional<Codec> parse_codec(std::string_view name) {
  for (size_t i = 0; i < kCodecs.size(); ++i) {
    if (kCodecs[i].name == name) return static_cast<Codec>(i);
  }
  return std::nullopt;
}

uint64_t Part::bytes() const {
  uint64_t total = kMagicBytes;
  for (const GroupEntry& group : groups) total += group.bytes;
  return total;
}

uint64_t PatchIndex::part_bytes() const {
  uint64_t total = 0;
  for (const Part& part : parts) total += part.bytes();
  return total;
}

Bytes PatchIndex::encode() const {
  ByteWriter out;
  kIndexMagic.write(out);
  out.fixed<uint8_t>((base ? kHasBase : 0) | (same_tensors ? kSameTensors : 0) |
                     (weights_only ? kWeightsOnly : 0) | (sha256 ? kHasSha256 : 0) |
                     (on_base_model ? kOnBaseModel : 0));
  out.fixed(static_cast<uint8_t>(codec_id(codec)));
  if (base) write_state(out, *base, weights_only);
  write_state(out, target, weights_only);
  if (sha256) out.raw(*sha256);
  for (const uint64_t count :
       {counts.tensors, counts.dense_bytes, counts.elements, counts.changed}) {
    out.varint(count);
  }
  out.varint(edits.size());
  for (const FileEdit& edit : edits) {
    out.text(edit.path);
    out.varint(static_cast<uint8_t>(edit.kind));
    if (edit.kind != FileEdit::Kind::kRemove) out.sized(edit.compressed);
  }
  uint64_t position = 0;
  out.varint(parts.size());
  for (const Part& part : parts) {
    out.text(part.name);
    if (!part.name.empty()) out.raw(part.hash);
    out.varint(part.groups.size());
    for (const GroupEntry& group : part.groups) write_group(out, group, position);
  }
  return out.take();
}

PatchIndex PatchIndex::decode(ByteView bytes) {
  kIndexMagic.check(bytes);
  ByteReader in(bytes.subspan(kMagicBytes), kIndexMagic.subject);
  const auto flags = in.fixed<uint8_t>();
  if ((flags & ~kKnownFlags) != 0) {
    fail(Code::kUnsupported, "the patch uses a feature that this build lacks; upgrade PULSE");
  }
  PatchIndex index{read_codec(in)};
  index.same_tensors = (flags & kSameTensors) != 0;
  index.weights_only = (flags & kWeightsOnly) != 0;
  index.on_base_model = (flags & kOnBaseModel) != 0;
  if ((flags & kHasBase) != 0) index.base = read_state(in, index.weights_only);
  index.target = read_state(in, index.weights_only);
  if ((flags & kHasSha256) != 0) index.sha256 = in.fixed<Hash>();
  index.counts.tensors = in.varint_at_most(kMaxTensors, "the number of tensors");
  index.counts.dense_bytes = in.varint_at_most(kMaxWeightBytes, "the weights' size");
  index.counts.elements = in.varint_at_most(index.counts.dense_bytes, "the number of elements");
  index.counts.changed = in.varint_at_most(index.counts.elements, "the number changed");
  index.edits = read_edits(in);
  if ((index.same_tensors && !index.base) || (index.on_base_model && index.base) ||
      (index.weights_only && (!index.same_tensors || !index.edits.empty()))) {
    fail(Code::kCorrupt, "the patch's flags contradict each other");
  }
  uint64_t position = 0;
  for (size_t parts = in.count(2); parts > 0; --parts) {
    Part& part = index.parts.emplace_back(Part{in.text()});
    if (!part.name.empty()) part.hash = in.fixed<Hash>();
    if (part.name.empty() && index.parts.size() > 1) fail(Code::kCorrupt, "a part has no name");
    for (size_t groups = in.count(5); groups > 0; --groups) {
      part.groups.push_back(read_group(in, position, index.counts.dense_bytes));
    }
  }
  in.expect_end();
  return index;
}

}  // namespace pulse
