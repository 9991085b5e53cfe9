#include "convert.h"

namespace pulse::python {
namespace {

template <typename Buffer>
auto span_of(const Buffer& buffer) {
  if (buffer.size() > 1 && buffer.stride(0) != 1) {
    throw Error(Code::kInvalidArgument, "a buffer of bytes is not contiguous");
  }
  return std::span(buffer.data(), buffer.size());
}

std::optional<std::string> or_none(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

template <typename Step>
Record step_record(const Step& step) {
  nb::dict record;
  record["codec"] = codec_name(step.codec);
  record["digest"] = step.digest;
  record["sha256"] = or_none(step.sha256);
  record["bytes"] = step.bytes;
  record["tensors"] = step.counts.tensors;
  record["dense_bytes"] = step.counts.dense_bytes;
  record["elements"] = step.counts.elements;
  record["changed"] = step.counts.changed;
  return nb::borrow<Record>(record);
}

}  // namespace

ByteView view_of(const ReadBuffer& buffer) { return span_of(buffer); }
MutableByteView view_of(const WriteBuffer& buffer) { return span_of(buffer); }

TensorInfo to_info(const InfoTuple& fields) {
  const auto& [name, dtype, shape] = fields;
  const std::optional<Dtype> parsed = parse_dtype(dtype);
  if (!parsed) throw Error(Code::kUnsupported, name + " has the unknown dtype " + dtype);
  return {name, *parsed, shape};
}

Codec to_codec(const std::string& name) {
  const std::optional<Codec> codec = parse_codec(name);
  if (!codec) {
    throw Error(Code::kInvalidArgument,
                "the codec is context, values, values-lz4 or dense, not '" + name + "'");
  }
  return *codec;
}

ByteView view_of(const nb::bytes& bytes) {
  return {static_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

Bytes to_bytes(const nb::bytes& bytes) {
  const ByteView view = view_of(bytes);
  return {view.begin(), view.end()};
}

Trust to_trust(const std::vector<Path>& key_files) {
  Trust trust;
  for (const Path& file : key_files) {
    for (const PublicKey& key : PublicKey::load(file)) trust.keys.push_back(key);
  }
  return trust;
}

std::optional<SigningKey> to_key(const std::optional<Path>& file) {
  if (!file) return std::nullopt;
  return SigningKey::load(*file);
}

nb::str to_text(std::string_view text) {
  const auto size = static_cast<Py_ssize_t>(text.size());
  PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), size, "replace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::bytes to_python(ByteView bytes) { return nb::bytes(bytes.data(), bytes.size()); }

Record to_python(const PatchInfo& info) {
  Record record = step_record(info);
  record["base_digest"] = or_none(info.base_digest);
  return record;
}

Record to_python(const CheckpointInfo& info) {
  nb::dict record;
  record["tensors"] = info.tensors;
  record["dense_bytes"] = info.dense_bytes;
  record["digest"] = info.digest;
  return nb::borrow<Record>(record);
}

Record to_python(const VersionInfo& info) {
  Record record = step_record(info);
  record["stream_id"] = info.stream_id;
  record["version"] = info.version;
  record["step"] = info.step;
  record["time"] = Seconds(info.time.time_since_epoch()).count();
  record["writer"] = info.writer;
  record["metadata"] = info.metadata;
  record["signer"] = or_none(info.signer);
  record["full"] = info.full;
  const NonFinite counts = info.non_finite.value_or(NonFinite());
  record["turned_non_finite"] = info.non_finite ? std::optional(counts.turned) : std::nullopt;
  record["non_finite"] = info.non_finite ? std::optional(counts.held) : std::nullopt;
  record["has_diverged"] = counts.has_diverged();
  record["reverts_to"] = info.reverts_to;
  record["base"] = or_none(info.base);
  record["on_base"] = info.on_base;
  return record;
}

Record to_python(const Arrival& arrival) {
  Record record = to_python(arrival.info);
  record["anchor"] = arrival.anchor;
  record["from_seed"] = arrival.from_seed;
  record["repaired"] = arrival.repaired;
  record["patches"] = arrival.patches;
  record["downloaded_bytes"] = arrival.downloaded_bytes;
  record["plan_seconds"] = arrival.plan.count();
  record["download_seconds"] = arrival.download.count();
  record["apply_seconds"] = arrival.apply.count();
  record["commit_seconds"] = arrival.commit.count();
  record["lag_seconds"] = arrival.lag.count();
  return record;
}

}  // namespace pulse::python
