#pragma once

#include <array>
#include <filesystem>

#include "pulse/error.h"
#include "pulse/tensor.h"

// Ed25519 keys, kept in PEM files that `openssl` reads.
namespace pulse {

using Signature = std::array<uint8_t, 64>;

struct PublicKey {
  std::array<uint8_t, 32> bytes{};

  // Every public key in the file: at least one.
  static std::vector<PublicKey> load(const std::filesystem::path& file);

  [[nodiscard]] std::string hex() const;
  [[nodiscard]] bool verifies(ByteView message, const Signature& signature) const;
  bool operator==(const PublicKey&) const = default;
};

class SigningKey {
 public:
  static SigningKey generate();
  static SigningKey load(const std::filesystem::path& file);

  // Writes `file`, for its owner alone, and `file`.pub. Refuses to overwrite either.
  void save(const std::filesystem::path& file) const;

  [[nodiscard]] PublicKey public_key() const;
  [[nodiscard]] Signature sign(ByteView message) const;

 private:
  SigningKey() = default;
  std::array<uint8_t, 32> secret_{};
};

}  // namespace pulse
