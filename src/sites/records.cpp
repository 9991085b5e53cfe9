#include "sites/records.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/sha256.h"
#include "stream/signing.h"

namespace pulse::sites {

using Json = nlohmann::json;

NLOHMANN_JSON_SERIALIZE_ENUM(Verdict, {{Verdict::kAbsent, ""},
                                       {Verdict::kMerged, "merged"},
                                       {Verdict::kUnusable, "unusable"},
                                       {Verdict::kDiverged, "diverged"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Payload, bytes, sha256)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Message, run, round, base, flush, move, divergence,
                                                payload)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Member, key, expected, verdict, message, reason,
                                                left)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Charter, terms, start)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Result, run, round, parent, base, flush, mean,
                                                sites, usual_move, backlog, anchor, charter)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Anchor, result, shared, state, charter)

namespace {

constexpr uint64_t kRecordFormat = 1;

constexpr const char* kind_of(const Message& /*fields*/) { return "loco-message"; }
constexpr const char* kind_of(const Result& /*fields*/) { return "loco-result"; }
constexpr const char* kind_of(const Anchor& /*fields*/) { return "loco-anchor"; }

// Every site reads each result, so fields that are false or empty are left out.
void drop_empty_fields(Json& value) {
  if (!value.is_structured()) return;
  for (auto field = value.begin(); field != value.end();) {
    drop_empty_fields(*field);
    const bool is_empty = field->empty() || *field == false || *field == "" || *field == 0;
    field = is_empty && value.is_object() ? value.erase(field) : std::next(field);
  }
}

std::string id_of(ByteView record) { return to_hex(sha256(record)).substr(0, 16); }

}  // namespace

Payload Payload::of(const Parts& parts) {
  Payload payload;
  Sha256 hash;
  for (const Bytes& part : parts) {
    ByteWriter size;
    size.fixed<uint64_t>(part.size());
    hash.update(size.view());
    hash.update(part);
    payload.bytes += part.size();
  }
  if (!parts.empty()) payload.sha256 = to_hex(hash.finish());
  return payload;
}

const Member* Result::find(std::string_view key) const {
  const auto found = std::ranges::find(sites, key, &Member::key);
  return found == sites.end() ? nullptr : &*found;
}

bool Result::takes_announcements() const { return std::ranges::none_of(sites, &Member::expected); }

template <typename Fields>
Signed<Fields> sign(Fields fields, const SigningKey& key) {
  Json object = fields;
  drop_empty_fields(object);
  object["pulse"] = kind_of(fields);
  object["format"] = kRecordFormat;
  Bytes record =
      sign_and_checksum(object.dump(-1, ' ', false, Json::error_handler_t::replace), key);
  if (record.size() > kMaxRecordBytes) {
    fail(Code::kInvalidArgument, "a record of {} bytes is too long; trust fewer keys",
         record.size());
  }
  std::string id = id_of(record);
  return {std::move(fields), std::move(record), key.public_key().hex(), std::move(id)};
}

template <typename Fields>
std::optional<Signed<Fields>> verify(ByteView record,
                                     const std::function<bool(const std::string&)>& accepts) {
  // Strangers' records are met again at each poll, so they are turned away before any arithmetic.
  constexpr std::string_view kKeyField = R"(,"key":")";
  const size_t key_at = text_of(record).rfind(kKeyField);
  if (key_at == std::string_view::npos ||
      !accepts(std::string(
          text_of(record).substr(key_at + kKeyField.size(), 2 * sizeof(PublicKey::bytes))))) {
    return std::nullopt;
  }
  std::optional<PublicKey> signer;
  try {
    signer = verify_record(record);
  } catch (const Error&) {
    return std::nullopt;
  }
  if (!signer || !accepts(signer->hex())) return std::nullopt;
  try {
    const Json object = Json::parse(record.begin(), record.end());
    if (object.at("pulse") != kind_of(Fields{})) return std::nullopt;
    if (object.at("format") != kRecordFormat) {
      fail(Code::kUnsupported,
           "site {:.8} writes LoCo's records in format {}, and this build reads {}; upgrade PULSE",
           signer->hex(), quote(object.at("format").dump()), kRecordFormat);
    }
    return Signed<Fields>{object.get<Fields>(), bytes_of(record), signer->hex(), id_of(record)};
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

template <typename Fields>
Signed<Fields> reopen(ByteView record) {
  std::optional<Signed<Fields>> opened =
      verify<Fields>(record, [](const std::string&) { return true; });
  if (!opened) fail(Code::kCorrupt, "a {} record is damaged", kind_of(Fields{}));
  return *std::move(opened);
}

using Accepts = const std::function<bool(const std::string&)>&;
template Signed<Message> sign(Message, const SigningKey&);
template Signed<Result> sign(Result, const SigningKey&);
template Signed<Anchor> sign(Anchor, const SigningKey&);
template std::optional<Signed<Message>> verify(ByteView, Accepts);
template std::optional<Signed<Result>> verify(ByteView, Accepts);
template std::optional<Signed<Anchor>> verify(ByteView, Accepts);
template Signed<Message> reopen(ByteView);
template Signed<Result> reopen(ByteView);

}  // namespace pulse::sites
