#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pulse {

using Bytes = std::vector<uint8_t>;
using ByteView = std::span<const uint8_t>;
using MutableByteView = std::span<uint8_t>;

// Every safetensors dtype.
enum class Dtype : uint8_t {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
};

// Names are those of safetensors, such as "BF16".
std::string_view dtype_name(Dtype dtype);
std::optional<Dtype> parse_dtype(std::string_view name);
unsigned dtype_bits(Dtype dtype);

struct TensorInfo {
  std::string name;
  Dtype dtype = Dtype::kU8;
  std::vector<uint64_t> shape;

  // Throws kInvalidArgument if the size overflows, or a packed dtype does not fill whole bytes.
  [[nodiscard]] uint64_t bytes() const;
  bool operator==(const TensorInfo&) const = default;
};

// Row-major little-endian tensors in the caller's memory, at any alignment.
struct TensorView {
  TensorInfo info;
  ByteView data;
};

struct MutableTensorView {
  TensorInfo info;
  MutableByteView data;
};

struct Tensor {
  TensorInfo info;
  Bytes data;
};

// Tied tensors: a name that is not stored, to the stored name that holds its bytes.
using Aliases = std::map<std::string, std::string>;

// Files that travel with the weights, such as config.json, by relative path.
using SideFiles = std::map<std::string, Bytes>;

}  // namespace pulse
