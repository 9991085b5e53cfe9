#pragma once

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "checkpoint/writer.h"
#include "patch/live_model.h"
#include "patch/ranges.h"
#include "support/testing.h"

namespace pulse {

inline bool operator==(const Tensor& left, const Tensor& right) {
  return left.info == right.info && left.data == right.data;
}
// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest's name.
inline void PrintTo(const Tensor& tensor, std::ostream* out) {
  *out << tensor.info.name << ' ' << describe_type(tensor.info) << ' '
       << to_hex(sha256(tensor.data)).substr(0, 8);
}

}  // namespace pulse

namespace pulse::testing {

// Sorted by name.
using Model = std::vector<Tensor>;

// BF16 tensors get the exponents of trained weights, and others any bits.
inline Tensor random_tensor(TensorInfo info, uint64_t seed) {
  Bytes data = random_bytes(info.bytes(), seed);
  if (info.dtype == Dtype::kBF16) {
    for (size_t at = 1; at < data.size(); at += 2) data[at] = (data[at] & 0x81) | 0x3c;
  }
  return {std::move(info), std::move(data)};
}

// As `random_tensor`, but far from NaN and infinity, of which a publisher would warn.
inline Tensor finite_tensor(TensorInfo info, uint64_t seed) {
  Tensor tensor = random_tensor(std::move(info), seed);
  const unsigned width = element_bytes(tensor.info.dtype);
  for (size_t top = width - 1; top < tensor.data.size(); top += width) tensor.data[top] &= 0x9f;
  return tensor;
}

// About `elements` BF16 weights, beside tensors of each other lane width and an empty one.
inline Model make_model(uint64_t elements, uint64_t seed = 1) {
  return {random_tensor({"embed", Dtype::kBF16, {elements / 16, 8}}, seed),
          random_tensor({"empty", Dtype::kF16, {3, 0}}, seed + 1),
          random_tensor({"head", Dtype::kBF16, {elements / 2 + 1}}, seed + 2),
          finite_tensor({"norm", Dtype::kF32, {33}}, seed + 3),
          finite_tensor({"quantised", Dtype::kF8E4M3, {129}}, seed + 4),
          random_tensor({"table", Dtype::kI64, {17}}, seed + 5)};
}

// Moves about `share` of each tensor's elements, and at least one, by a little.
inline Model stepped(Model model, uint64_t seed, double share = 0.01) {
  std::mt19937_64 random(seed);
  for (Tensor& tensor : model) {
    const unsigned width = element_bytes(tensor.info.dtype);
    const size_t elements = tensor.data.size() / width;
    if (elements == 0) continue;
    for (auto left = static_cast<size_t>(static_cast<double>(elements) * share) + 1; left > 0;
         --left) {
      tensor.data[random() % elements * width] += 1 + random() % 2;
    }
  }
  return model;
}

inline std::vector<TensorView> views(const Model& model) {
  std::vector<TensorView> all;
  for (const Tensor& tensor : model) all.push_back({tensor.info, tensor.data});
  return all;
}

inline std::vector<MutableTensorView> writable(Model& model) {
  std::vector<MutableTensorView> all;
  for (Tensor& tensor : model) all.push_back({tensor.info, tensor.data});
  return all;
}

inline Model zeroed(Model model) {
  for (Tensor& tensor : model) std::fill(tensor.data.begin(), tensor.data.end(), 0);
  return model;
}

inline fs::path save_model(const Model& model, const fs::path& folder,
                           const SideFiles& side_files = {}, uint64_t shard_bytes = kGiB) {
  std::vector<TensorInfo> infos;
  for (const Tensor& tensor : model) infos.push_back(tensor.info);
  const LayoutPtr layout = standard_layout(infos, {}, side_files, "model", shard_bytes);
  make_folders(folder);
  const auto writer = CheckpointWriter::to_folder(layout, folder);
  for (const Tensor& tensor : model) writer->write(*layout->find(tensor.info.name), 0, tensor.data);
  writer->finish();
  return folder;
}

// The hash of each file that is not hidden.
inline std::map<std::string, std::string> files_in(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file() || entry.path().filename().string().starts_with('.')) continue;
    files[entry.path().lexically_relative(folder)] = to_hex(sha256(*read_file(entry.path(), kGiB)));
  }
  return files;
}

inline void flip_bit(const fs::path& file, uint64_t from_end = 1) {
  const File opened = File::open_or_create(file);
  Bytes byte = opened.read(opened.size() - from_end, 1);
  byte[0] ^= 1;
  opened.write(opened.size() - from_end, byte);
}

}  // namespace pulse::testing
