#include "stream/records.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "hub/hub_model.h"
#include "patch/index.h"
#include "stream/access.h"
#include "stream/neighbours.h"

namespace pulse {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxIdBytes = 64;
constexpr uint64_t kMaxByteCount = uint64_t{1} << 62;

// A record has the newer format only if the first release would misread it.
constexpr uint64_t kFormatWithBase = 2;
constexpr std::array<std::string_view, 3> kBaseKinds{"checkpoint", "hub", "stream"};

Json start_record(std::string_view kind, bool has_base = false) {
  return {{"pulse", kind}, {"format", has_base ? kFormatWithBase : kFormatVersion}};
}

// One JSON object's fields. Unknown ones are ignored, and null is the same as absent.
class Fields {
 public:
  explicit Fields(const Json& object) : object_(&object) {
    if (!object.is_object()) fail(Code::kCorrupt, "a field that should be an object is not");
  }

  [[nodiscard]] bool has(const char* name) const {
    const auto found = object_->find(name);
    return found != object_->end() && !found->is_null();
  }
  [[nodiscard]] const Json& at(const char* name, Json::value_t type) const {
    if (!has(name) || object_->at(name).type() != type) refuse(name);
    return object_->at(name);
  }
  [[nodiscard]] Fields object(const char* name) const {
    return Fields(at(name, Json::value_t::object));
  }
  [[nodiscard]] std::string text(const char* name) const { return at(name, Json::value_t::string); }

  [[nodiscard]] uint64_t number(const char* name, uint64_t most = UINT64_MAX) const {
    const auto value = at(name, Json::value_t::number_unsigned).get<uint64_t>();
    if (value > most) refuse(name);
    return value;
  }
  [[nodiscard]] bool flag(const char* name) const {
    return has(name) && at(name, Json::value_t::boolean).get<bool>();
  }
  [[nodiscard]] Hash hash(const char* name) const {
    const std::optional<Hash> value = hash_from_hex(text(name));
    if (!value) refuse(name);
    return *value;
  }
  [[nodiscard]] std::string id(const char* name) const {
    std::string value = text(name);
    if (value.empty() || value.size() > kMaxIdBytes || !from_hex(value)) refuse(name);
    return value;
  }
  [[nodiscard]] Metadata texts(const char* name) const {
    Metadata values;
    for (const auto& entry : at(name, Json::value_t::object).items()) {
      if (!entry.value().is_string()) refuse(name);
      values[entry.key()] = entry.value();
    }
    return values;
  }
  [[noreturn]] static void refuse(const char* name) {
    fail(Code::kCorrupt, "its field \"{}\" is missing or impossible", name);
  }

 private:
  const Json* object_;
};

uint64_t format_of(std::string_view text, std::string_view kind) {
  const std::string opening = fmt::format(R"({{"pulse":"{}","format":)", kind);
  if (!text.starts_with(opening)) fail(Code::kCorrupt, "it is not a PULSE {}", kind);
  uint64_t format = 0;
  std::from_chars(text.data() + opening.size(), text.data() + text.size(), format);
  if (format == 0) Fields::refuse("format");
  return format;
}

Json parse_record(ByteView bytes, std::string_view kind, std::optional<PublicKey>& signer) {
  constexpr int kDeepest = 16;
  if (bytes.size() > kMaxRecordBytes) fail(Code::kCorrupt, "it is too large for a {}", kind);
  const bool has_two_formats = kind == "manifest" || kind == "anchor" || kind == "base-copy";
  const uint64_t newest = has_two_formats ? kFormatWithBase : kFormatVersion;
  if (const uint64_t format = format_of(text_of(bytes), kind); format > newest) {
    // Later formats keep the checksum, so a damaged format number can be told from a newer one.
    const std::string advice = fmt::format(
        "it has format {}, and this build reads up to {}; upgrade PULSE", format, newest);
    if (!has_checksum(bytes)) fail(Code::kCorrupt, "it is damaged, or else {}", advice);
    throw Error(Code::kUnsupported, advice);
  }
  signer = verify_record(bytes);
  const auto limit_depth = [](int depth, Json::parse_event_t, Json&) {
    if (depth > kDeepest) fail(Code::kCorrupt, "it is nested too deeply");
    return true;
  };
  Json json = Json::parse(bytes.begin(), bytes.end(), limit_depth, false);
  if (!json.is_object()) fail(Code::kCorrupt, "it is not valid JSON");
  return json;
}

Json state_json(const State& state) {
  return {{"digest", to_hex(state.weights)}, {"files", to_hex(state.files)}};
}
State read_state(const Fields& in) { return {in.hash("digest"), in.hash("files")}; }

Json payload_json(const Payload& payload) {
  Json index = Json::array();
  for (const Payload::Object& piece : payload.index) {
    index.push_back({{"bytes", piece.bytes}, {"sha256", to_hex(piece.hash)}});
  }
  Json out = {{"folder", payload.folder}, {"bytes", payload.bytes}, {"index", index}};
  if (payload.on_base) out["on_base"] = true;
  return out;
}

// The copy of a base model belongs to no version.
Payload read_payload(const Fields& in, std::optional<uint64_t> version) {
  Payload payload{
      in.text("folder"), {}, in.number("bytes", 2 * kMaxWeightBytes), in.flag("on_base")};
  keys::object(payload.folder, keys::index_name(0));
  if (keys::version_in(payload.folder) != version) Fields::refuse("folder");
  uint64_t index_bytes = 0;
  for (const Json& entry : in.at("index", Json::value_t::array)) {
    const Fields piece(entry);
    payload.index.push_back({piece.number("bytes", kMaxObjectBytes), piece.hash("sha256")});
    index_bytes += payload.index.back().bytes;
  }
  if (index_bytes == 0 || index_bytes > std::min(kMaxIndexBytes, payload.bytes)) {
    Fields::refuse("index");
  }
  return payload;
}

Json base_json(const BaseModel& model) {
  Json out = {{"kind", kBaseKinds.at(static_cast<size_t>(model.kind))}, {"name", model.name}};
  if (model.kind == BaseModel::Kind::kHub) out["revision"] = model.revision;
  if (model.kind == BaseModel::Kind::kStream) {
    out["stream"] = model.revision;
    out["version"] = model.version;
    out["manifest"] = to_hex(model.manifest);
    if (!model.pin.empty()) out["pin"] = model.pin;
  }
  out["table"] = {{"bytes", model.table.bytes}, {"sha256", to_hex(model.table.hash)}};
  out["bytes"] = model.bytes;
  if (model.original) out["original"] = to_hex(*model.original);
  return out;
}

// The names become parts of paths and addresses, so each is held to a form that cannot lead
// anywhere else.
BaseModel read_base(const Fields& in) {
  const auto* const kind = std::ranges::find(kBaseKinds, in.text("kind"));
  if (kind == kBaseKinds.end()) {
    fail(Code::kUnsupported, "its base is of the kind {}; upgrade PULSE", quote(in.text("kind")));
  }
  BaseModel model{static_cast<BaseModel::Kind>(kind - kBaseKinds.begin()), in.text("name")};
  if (model.kind == BaseModel::Kind::kHub) {
    model.revision = in.text("revision");
    if (!is_repository_name(model.name)) Fields::refuse("name");
    if (!is_commit(model.revision)) Fields::refuse("revision");
  } else if (model.kind == BaseModel::Kind::kStream) {
    if (!model.name.empty() && !is_neighbour_name(model.name)) Fields::refuse("name");
    model.revision = in.id("stream");
    model.version = in.number("version", kMaxVersion);
    model.manifest = in.hash("manifest");
    if (in.has("pin")) model.pin = in.text("pin");
    if (!model.pin.empty() && !is_neighbour_name(model.pin)) Fields::refuse("pin");
  }
  const Fields table = in.object("table");
  model.table = {table.number("bytes", kMaxObjectBytes), table.hash("sha256")};
  model.bytes = in.number("bytes", kMaxWeightBytes);
  if (in.has("original")) model.original = in.hash("original");
  return model;
}

// Writes versions as [first, last] pairs, since garbage collection deletes long runs of them.
Json runs_json(const std::vector<uint64_t>& versions) {
  Json runs = Json::array();
  for (const uint64_t version : versions) {
    if (!runs.empty() && runs.back()[1] == version - 1) {
      runs.back()[1] = version;
    } else {
      runs.push_back({version, version});
    }
  }
  return runs;
}

std::vector<uint64_t> read_runs(const Fields& in, const char* name) {
  constexpr uint64_t kMostVersions = 10'000'000;
  std::vector<uint64_t> versions;
  for (const Json& run : in.at(name, Json::value_t::array)) {
    if (!run.is_array() || run.size() != 2 || !run[0].is_number_unsigned() ||
        !run[1].is_number_unsigned()) {
      Fields::refuse(name);
    }
    const auto last = run[1].get<uint64_t>();
    for (auto version = run[0].get<uint64_t>(); version <= last; ++version) {
      if (versions.size() == kMostVersions || last > kMaxVersion) Fields::refuse(name);
      versions.push_back(version);
    }
  }
  return versions;
}

std::string_view kind_name(VersionRecord::Kind kind) {
  return kind == VersionRecord::Kind::kPin ? "pin" : "anchor";
}

}  // namespace

std::string BaseModel::describe() const {
  if (kind == Kind::kHub) return HubModel{name, revision}.text();
  if (kind == Kind::kCheckpoint) return "the checkpoint " + quote(name);
  return fmt::format("version {} of the stream {}{}", version,
                     name.empty() ? "with id " + revision : quote(name),
                     pin.empty() ? "" : " (pinned there as " + pin + ")");
}

std::string BaseModel::to_text() const { return base_json(*this).dump(); }

BaseModel BaseModel::from_text(std::string_view text) {
  const Json json = Json::parse(text, nullptr, false);
  return read_base(Fields(json));
}

Bytes BaseCopy::encode() const {
  Json out = start_record("base-copy", true);
  out["target"] = state_json(state);
  out["data"] = payload_json(data);
  return sign_and_checksum(out.dump(), std::nullopt);
}

BaseCopy BaseCopy::decode(ByteView bytes) {
  std::optional<PublicKey> signer;
  const Json json = parse_record(bytes, "base-copy", signer);
  const Fields in(json);
  BaseCopy read{read_state(in.object("target")), read_payload(in.object("data"), std::nullopt)};
  if (read.data.on_base) Fields::refuse("on_base");
  return read;
}

VersionInfo Manifest::info() const {
  return {stream,
          version,
          step,
          UnixTime(std::chrono::milliseconds(time_ms)),
          writer,
          metadata,
          to_hex(target.weights),
          sha256 ? to_hex(*sha256) : "",
          signer ? signer->hex() : "",
          full(),
          codec,
          data.bytes,
          counts,
          retention,
          non_finite,
          reverts_to,
          base_model ? base_model->describe() : "",
          data.on_base};
}

Bytes Manifest::encode(const std::optional<SigningKey>& key) const {
  Json out = start_record("manifest", base_model.has_value());
  out["stream"] = stream;
  out["version"] = version;
  out["step"] = step;
  out["run_start"] = run_start;
  out["time_ms"] = time_ms;
  out["writer"] = writer;
  out["metadata"] = metadata;
  out["previous"] = previous ? Json(to_hex(*previous)) : Json();
  out["base"] = base ? state_json(*base) : Json();
  out["target"] = state_json(target);
  out["sha256"] = sha256 ? Json(to_hex(*sha256)) : Json();
  out["codec"] = codec_name(codec);
  out["counts"] = {{"tensors", counts.tensors},
                   {"dense_bytes", counts.dense_bytes},
                   {"elements", counts.elements},
                   {"changed", counts.changed}};
  out["data"] = payload_json(data);
  if (has_crc_list) out["crcs"] = true;
  if (values_follow) out["values_follow"] = true;
  out["last_full"] = last_full;
  out["patch_bytes"] = patch_bytes;
  out["anchor"] = {
      {"version", anchor.version}, {"bytes", anchor.bytes}, {"patch_bytes", anchor.patch_bytes}};
  if (anchor.on_base) out["anchor"]["on_base"] = true;
  out["anchor_started"] = anchor_started;
  out["retention"] = {{"versions", retention.versions ? Json(*retention.versions) : Json()},
                      {"anchors", retention.anchors}};
  if (non_finite) {
    out["non_finite"] = {{"turned", non_finite->turned},
                         {"held", non_finite->held},
                         {"initial", non_finite->initial}};
  }
  if (reverts_to) out["reverts_to"] = *reverts_to;
  if (base_model) out["base_model"] = base_json(*base_model);
  return sign_and_checksum(out.dump(), key);
}

Manifest Manifest::decode(ByteView bytes) {
  Manifest read;
  const Json json = parse_record(bytes, "manifest", read.signer);
  const Fields in(json);
  read.hash = pulse::sha256(bytes);
  read.stream = in.id("stream");
  read.version = in.number("version", kMaxVersion);
  read.step = in.number("step");
  read.run_start = in.number("run_start", read.version);
  read.time_ms = static_cast<int64_t>(in.number("time_ms", INT64_MAX));
  read.writer = in.id("writer");
  read.metadata = in.texts("metadata");
  if (read.version > 0) read.previous = in.hash("previous");
  if (in.has("base")) read.base = read_state(in.object("base"));
  read.target = read_state(in.object("target"));
  if (in.has("sha256")) read.sha256 = in.hash("sha256");
  const std::optional<Codec> codec = parse_codec(in.text("codec"));
  if (!codec)
    fail(Code::kUnsupported, "it uses the codec {}; upgrade PULSE", quote(in.text("codec")));
  read.codec = *codec;
  const Fields counts = in.object("counts");
  read.counts = {
      counts.number("tensors", kMaxTensors), counts.number("dense_bytes", kMaxWeightBytes),
      counts.number("elements", kMaxWeightBytes), counts.number("changed", kMaxWeightBytes)};
  read.data = read_payload(in.object("data"), read.version);
  read.has_crc_list = in.flag("crcs");
  read.values_follow = in.flag("values_follow");
  read.last_full = in.number("last_full", read.version);
  if (read.full() != (read.last_full == read.version)) Fields::refuse("last_full");
  read.patch_bytes = in.number("patch_bytes", kMaxByteCount);
  const Fields anchor = in.object("anchor");
  read.anchor = {anchor.number("version", read.version), anchor.number("bytes", kMaxByteCount),
                 anchor.number("patch_bytes", read.patch_bytes), anchor.flag("on_base")};
  read.anchor_started = in.number("anchor_started", read.version);
  const Fields retention = in.object("retention");
  read.retention = {std::nullopt, retention.number("anchors")};
  if (retention.has("versions")) read.retention.versions = retention.number("versions");
  if (read.retention.versions == 0) Fields::refuse("versions");
  if (in.has("non_finite")) {
    const Fields found = in.object("non_finite");
    read.non_finite = {found.number("turned", kMaxWeightBytes),
                       found.number("held", kMaxWeightBytes),
                       found.number("initial", kMaxWeightBytes)};
  }
  if (in.has("reverts_to")) read.reverts_to = in.number("reverts_to", read.version);
  if (format_of(text_of(bytes), "manifest") == kFormatWithBase) {
    read.base_model = read_base(in.object("base_model"));
  }
  if (read.data.on_base && (!read.base_model || !read.full())) Fields::refuse("on_base");
  return read;
}

VersionRecord VersionRecord::about(const Manifest& manifest, Kind kind) {
  return {kind, manifest.stream, manifest.version, manifest.hash};
}

bool VersionRecord::is_about(const Manifest& other) const {
  return stream == other.stream && version == other.version && manifest == other.hash;
}

Bytes VersionRecord::encode(const std::optional<SigningKey>& key) const {
  Json out = start_record(kind_name(kind), data && data->on_base);
  out["stream"] = stream;
  out["manifest"] = to_hex(manifest);
  if (kind == Kind::kPin) {
    out["name"] = name;
    if (time) out["time_ms"] = time->time_since_epoch().count();
  } else {
    out["data"] = data ? payload_json(*data) : Json();
  }
  out["version"] = version;
  return sign_and_checksum(out.dump(), key);
}

VersionRecord VersionRecord::decode(ByteView bytes, Kind kind) {
  VersionRecord read{kind};
  const Json json = parse_record(bytes, kind_name(kind), read.signer);
  const Fields in(json);
  read.stream = in.id("stream");
  read.version = in.number("version", kMaxVersion);
  read.manifest = in.hash("manifest");
  if (kind == Kind::kPin) {
    read.name = in.text("name");
    if (in.has("time_ms"))
      read.time = UnixTime(std::chrono::milliseconds(in.number("time_ms", INT64_MAX / 2)));
  } else if (in.has("data")) {
    read.data = read_payload(in.object("data"), read.version);
  }
  return read;
}

Bytes Announcement::encode() const {
  Json out = start_record("announcement");
  out["patches"] = runs_json(patches);
  out["anchors"] = runs_json(anchors);
  return sign_and_checksum(out.dump(), std::nullopt);
}

Announcement Announcement::decode(ByteView bytes) {
  std::optional<PublicKey> signer;
  const Json json = parse_record(bytes, "announcement", signer);
  return {read_runs(Fields(json), "patches"), read_runs(Fields(json), "anchors")};
}

Position Position::of(const Manifest& manifest) {
  return {manifest.stream, manifest.version, manifest.step,
          manifest.hash,   manifest.target,  manifest.patch_bytes};
}

Metadata Position::to_notes() const {
  return {{"stream", stream},
          {"version", std::to_string(version)},
          {"step", std::to_string(step)},
          {"manifest", to_hex(manifest)},
          {"digest", to_hex(state.weights)},
          {"files", to_hex(state.files)},
          {"patch_bytes", std::to_string(patch_bytes)}};
}

std::optional<Position> Position::from_notes(const Metadata& notes) {
  const Json json = notes;
  const Fields in(json);
  const auto number = [&](const char* name) {
    const std::string text = in.text(name);
    uint64_t value = 0;
    std::from_chars(text.data(), text.data() + text.size(), value);
    if (std::to_string(value) != text) Fields::refuse(name);
    return value;
  };
  try {
    return Position{in.id("stream"),     number("version"), number("step"),
                    in.hash("manifest"), read_state(in),    number("patch_bytes")};
  } catch (const Error&) {
    return std::nullopt;
  }
}

Bytes encode_notes(std::string_view kind, const Metadata& notes) {
  Json out = start_record(kind);
  out["notes"] = notes;
  return sign_and_checksum(out.dump(), std::nullopt);
}

Metadata decode_notes(std::string_view kind, ByteView bytes) {
  std::optional<PublicKey> signer;
  const Json json = parse_record(bytes, kind, signer);
  return Fields(json).texts("notes");
}

}  // namespace pulse
