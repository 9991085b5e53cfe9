#include "command.h"
#include "pulse/keys.h"

namespace pulse::cli {
namespace {

class KeygenCommand : public Command {
  Usage usage() override {
    return {.name = "keygen",
            .summary = "Make an Ed25519 key pair for signing a stream",
            .parameters = {operand("FILE", "Gets the private key; FILE.pub gets the public one",
                                   text_into(file_))}};
  }

  void run(Console& console, const RunOptions& /*run*/) override {
    const SigningKey key = SigningKey::generate();
    key.save(file_);
    const std::string public_file = file_ + ".pub";
    const std::string public_key = key.public_key().hex();
    console.result(
        JsonObject()
            .add("private_key_file", file_)
            .add("public_key_file", public_file)
            .add("public_key", public_key),
        {fmt::format("wrote {} (secret, for `publish --key`) and {} (for `pull --trust`)", file_,
                     public_file),
         "public key " + public_key});
  }

  std::string file_;
};

}  // namespace

std::unique_ptr<Command> make_keygen() { return std::make_unique<KeygenCommand>(); }

}  // namespace pulse::cli
