#include "checkpoint/cast.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "tensor/dtype.h"
#include "tensor/file_names.h"
#include "tensor/safetensors_header.h"
#include "tensor/shard_index.h"

namespace pulse {
namespace {

constexpr std::string_view kConfigFile = "config.json";

// PyTorch's name for a float that can be cast. Empty for any other dtype.
std::string_view torch_name(Dtype dtype) {
  if (dtype == Dtype::kBF16) return "bfloat16";
  if (dtype == Dtype::kF16) return "float16";
  if (dtype == Dtype::kF32) return "float32";
  return dtype == Dtype::kF64 ? "float64" : "";
}

// Rounds to the nearest even value, as PyTorch does.
uint32_t shift_rounding(uint32_t bits, unsigned shift) {
  return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

uint16_t to_bf16(float value) {
  return std::isnan(value) ? 0x7FC0 : shift_rounding(std::bit_cast<uint32_t>(value), 16);
}

uint16_t to_f16(float value) {
  constexpr uint32_t kInfinity = 0x7C00;
  constexpr uint32_t kBiasDifference = uint32_t{127 - 15} << 23;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::abs(value);
  if (std::isnan(value)) return sign | 0x7E00;
  if (size < 0x1p-14F) return sign | static_cast<uint32_t>(std::lrint(size * 0x1p24F));
  return sign |
         std::min(kInfinity, shift_rounding(std::bit_cast<uint32_t>(size) - kBiasDifference, 13));
}

float from_f16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = std::ldexp(static_cast<float>(exponent == 0 ? fraction : 1024 + fraction),
                          std::max(exponent, 1) - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

// Rounds to the neighbour whose last bit is odd, so that rounding that again to 16 bits gives the
// same as rounding once.
float to_odd_f32(double value) {
  const auto nearest = static_cast<float>(value);
  const auto bits = std::bit_cast<uint32_t>(nearest);
  if (nearest == value || std::isnan(value)) return nearest;
  return std::bit_cast<float>((std::abs(nearest) > std::abs(value) ? bits - 1 : bits) | 1);
}

template <typename From, typename Widen>
void convert(ByteView in, const Widen& widen, Dtype to, MutableByteView out) {
  const auto each = [&](const auto& narrow) {
    for (size_t i = 0; i < in.size() / sizeof(From); ++i) {
      const auto value = narrow(widen(load<From>(&in[i * sizeof(From)])));
      store(&out[i * sizeof(value)], value);
    }
  };
  if (to == Dtype::kBF16) return each([](float value) { return to_bf16(value); });
  if (to == Dtype::kF16) return each([](float value) { return to_f16(value); });
  each([](float value) { return value; });
}

void convert(Dtype from, ByteView in, Dtype to, MutableByteView out) {
  const auto as_float = [](auto value) { return static_cast<float>(value); };
  if (from == Dtype::kF32) return convert<float>(in, as_float, to, out);
  if (from == Dtype::kF64 && to != Dtype::kF32) return convert<double>(in, to_odd_f32, to, out);
  if (from == Dtype::kF64) return convert<double>(in, as_float, to, out);
  if (from == Dtype::kF16) return convert<uint16_t>(in, from_f16, to, out);
  convert<uint16_t>(
      in, [](uint32_t bits) { return std::bit_cast<float>(bits << 16); }, to, out);
}

// Replaces the simple values of a key in JSON text, and leaves every other byte as it is. A parser
// would refuse the Infinity that some configurations hold.
void replace_values(std::string& json, std::string_view key,
                    const std::function<std::string(const std::string&)>& replace) {
  constexpr const char* kSpace = " \t\r\n";
  const std::string quoted = fmt::format("\"{}\"", key);
  for (size_t at = json.find(quoted); at != std::string::npos; at = json.find(quoted, at + 1)) {
    const size_t colon = json.find_first_not_of(kSpace, at + quoted.size());
    if (colon == std::string::npos || json[colon] != ':') continue;
    const size_t begin = json.find_first_not_of(kSpace, colon + 1);
    const size_t end = json.find_first_of(" \t\r\n,}", begin);
    if (end != std::string::npos)
      json.replace(begin, end - begin, replace(json.substr(begin, end - begin)));
  }
}

// A loader that is asked for no dtype takes the one in the configuration.
FileEntry with_dtype(const FileEntry& config, Dtype dtype) {
  std::string json(text_of(*config.content));
  for (const char* key : {"dtype", "torch_dtype"}) {
    replace_values(json, key, [&](const std::string& old) {
      const bool is_float = old == "\"float64\"" || old == "\"float32\"" || old == "\"float16\"" ||
                            old == "\"bfloat16\"";
      return is_float ? fmt::format("\"{}\"", torch_name(dtype)) : old;
    });
  }
  return FileEntry::make(config.path, false, bytes_of(json));
}

FileEntry with_total_size(const FileEntry& index, const std::map<std::string, uint64_t>& sizes) {
  uint64_t total = 0;
  for (const std::string& shard : indexed_files(index)) total += sizes.at(shard);
  std::string json(text_of(*index.content));
  replace_values(json, "total_size", [&](const std::string& old) {
    return parse_decimal(old) ? std::to_string(total) : old;
  });
  return FileEntry::make(index.path, false, bytes_of(json));
}

bool name_matches(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

// Returns `layout` itself if no tensor is cast.
LayoutPtr cast_layout(const LayoutPtr& layout, const Cast& cast) {
  const FileEntry* config = layout->find_file(kConfigFile);
  const bool quantised =
      config != nullptr &&
      text_of(*config->content).find("\"quantization_config\"") != std::string_view::npos;
  const auto is_cast = [&](const std::string& name, Dtype dtype) {
    // The other tensors of a quantised model are scales, which keep their precision.
    if (quantised && !name.ends_with(".weight") && !name.ends_with(".bias")) return false;
    return !torch_name(dtype).empty() && dtype != cast.dtype &&
           std::ranges::none_of(
               cast.keep, [&](const std::string& pattern) { return name_matches(name, pattern); });
  };
  std::vector<FileEntry> files = layout->files();
  std::map<std::string, uint64_t> sizes;
  bool any_cast = false;
  for (FileEntry& file : files) {
    if (!file.holds_tensors) continue;
    const SafetensorsHeader header = parse_header(*file.content);
    std::vector<TensorInfo> tensors;
    uint64_t& size = sizes[file.path];
    bool changes = false;
    for (const StoredTensor& stored : header.tensors) {
      TensorInfo& info = tensors.emplace_back(stored.info);
      if (is_cast(std::string(folder_part(file.path)) + info.name, info.dtype))
        info.dtype = *cast.dtype;
      changes = changes || info != stored.info;
      size += info.bytes();
    }
    if (!changes) continue;
    any_cast = true;
    // Widest first, so that every tensor stays aligned.
    std::ranges::stable_sort(tensors, std::greater(),
                             [](const TensorInfo& info) { return dtype_bits(info.dtype); });
    file = FileEntry::make(file.path, true, write_header(tensors, header.aliases));
  }
  if (!any_cast) return layout;
  for (FileEntry& file : files) {
    if (name_part(file.path) == kConfigFile) file = with_dtype(file, *cast.dtype);
    if (is_shard_index(file.path)) file = with_total_size(file, sizes);
  }
  return Layout::from_files(std::move(files));
}

class CastWeights final : public Weights {
 public:
  CastWeights(std::shared_ptr<const Weights> source, LayoutPtr layout)
      : source_(std::move(source)), layout_(std::move(layout)) {}

  [[nodiscard]] const LayoutPtr& layout() const override { return layout_; }
  void check_unchanged() const override { source_->check_unchanged(); }

  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override {
    const Dtype from = source_->layout()->tensors()[tensor].dtype;
    const Dtype to = layout_->tensors()[tensor].dtype;
    if (from == to) return source_->read(tensor, offset, scratch);
    thread_local Bytes stored;
    stored.resize(scratch.size() / element_bytes(to) * element_bytes(from));
    convert(from, source_->read(tensor, offset / element_bytes(to) * element_bytes(from), stored),
            to, scratch);
    return scratch;
  }

 private:
  std::shared_ptr<const Weights> source_;
  LayoutPtr layout_;
};

}  // namespace

void check_kept_names(const Layout& layout, const Cast& cast) {
  for (const std::string& pattern : cast.keep) {
    const auto is_kept = [&](const TensorInfo& info) { return name_matches(info.name, pattern); };
    if (std::ranges::any_of(layout.tensors(), is_kept)) continue;
    fail(Code::kInvalidArgument,
         "no tensor's name matches {}; a pattern must match a whole name, as '*.bias' does",
         quote(pattern));
  }
}

std::optional<Dtype> parse_cast_dtype(std::string_view name) {
  for (const Dtype dtype : {Dtype::kBF16, Dtype::kF16, Dtype::kF32}) {
    if (name == torch_name(dtype) || lower_case(name) == lower_case(dtype_name(dtype)))
      return dtype;
  }
  return std::nullopt;
}

std::shared_ptr<const Weights> cast_checkpoint(std::shared_ptr<const Weights> checkpoint,
                                               const Cast& cast) {
  if (!cast.dtype) return checkpoint;
  if (!parse_cast_dtype(dtype_name(*cast.dtype))) {
    fail(Code::kInvalidArgument, "a checkpoint can be cast to bfloat16, float16 or float32, not {}",
         dtype_name(*cast.dtype));
  }
  LayoutPtr layout = cast_layout(checkpoint->layout(), cast);
  return std::make_shared<const CastWeights>(std::move(checkpoint), std::move(layout));
}

}  // namespace pulse
