#pragma once

#include <array>
#include <memory>

#include "base/bytes.h"

struct evp_md_ctx_st;

namespace pulse {

using Hash = std::array<uint8_t, 32>;

class Sha256 {
 public:
  Sha256();
  void update(ByteView bytes);
  Hash finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

Hash sha256(ByteView bytes);
std::optional<Hash> hash_from_hex(std::string_view text);

}  // namespace pulse
