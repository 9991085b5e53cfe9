#include "stream_arguments.h"

namespace pulse::cli {

Parameter StreamArguments::location(const char* name, const char* help) {
  return operand(name, help, text_into(location_));
}

Parameter StreamArguments::transfers() {
  return option("--transfers", "N", "Objects to move at once (default 8)",
                number_into(transfers_, 1, 256));
}

Parameter TrustArguments::keys() {
  return repeated(option("--trust", "FILE", "Accept only what these public keys signed; repeatable",
                         texts_into(key_files_)));
}

Parameter TrustArguments::stream_id() {
  return option("--stream-id", "ID", "Accept only the stream with this id", text_into(stream_id_));
}

Trust TrustArguments::load() const {
  Trust trust{.stream_id = stream_id_};
  for (const std::filesystem::path& file : key_files_) {
    for (const PublicKey& key : PublicKey::load(file)) trust.keys.push_back(key);
  }
  return trust;
}

Parameter KeyArgument::key() {
  return option("--key", "FILE", "Sign with this private key", text_into(file_));
}

std::optional<SigningKey> KeyArgument::load() const {
  return file_.empty() ? std::nullopt : std::optional(SigningKey::load(file_));
}

Parameter keep_versions_option(GcOptions& overrides) {
  return option("--keep-versions", "N|all", "Keep this many of the newest versions restorable",
                [&overrides](const std::string& text) {
                  overrides.keep_all_versions = text == "all";
                  if (text != "all") overrides.keep_versions = parse_number(text, 1);
                });
}

Parameter keep_anchors_option(GcOptions& overrides) {
  return option("--keep-anchors", "N", "Keep this many of the newest anchors",
                number_into(overrides.keep_anchors, 1));
}

}  // namespace pulse::cli
