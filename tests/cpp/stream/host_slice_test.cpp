#include <rapidcheck/gtest.h>

#include "codec/crc64.h"
#include "host/packed_changes.h"
#include "host/slice.h"
#include "support/gpus.h"

namespace pulse::testing {
namespace {

// The bytes of a box, found element by element.
Bytes box_of(const Tensor& tensor, const Slice::Box& box) {
  const unsigned width = element_bytes(tensor.info.dtype);
  Bytes found;
  for (size_t element = 0; element < tensor.data.size() / width; ++element) {
    bool inside = true;
    for (size_t i = box.size(), rest = element; i-- > 0; rest /= tensor.info.shape[i]) {
      const uint64_t index = rest % tensor.info.shape[i];
      inside = inside && index >= box[i].first && index < box[i].second;
    }
    if (inside)
      found.insert(found.end(), &tensor.data[element * width],
                   &tensor.data[element * width] + width);
  }
  return found;
}

Slice slice_of(const Tensor& tensor, const Slice::Box& box) {
  return Slice::of(0, tensor.data.size(), tensor.info.shape, box);
}

RC_GTEST_PROP(HostSlice, MapsAndReadsAnyBox, ()) {
  const auto shape = *rc::gen::container<std::vector<uint64_t>>(*rc::gen::inRange<size_t>(0, 5),
                                                                rc::gen::inRange<uint64_t>(1, 6));
  Slice::Box box;
  for (const uint64_t size : shape) {
    const uint64_t begin = *rc::gen::inRange<uint64_t>(0, size);
    box.emplace_back(begin, *rc::gen::inRange(begin + 1, size + 1));
  }
  const Model model{random_tensor({"w", Dtype::kF16, shape}, 1)};
  const Slice slice = slice_of(model[0], box);
  const Bytes expected = box_of(model[0], box);
  RC_ASSERT(slice.bytes() == expected.size());

  const uint64_t offset = *rc::gen::inRange<uint64_t>(0, expected.size());
  Bytes scratch(expected.size() - offset);
  const PlacedModel placed(model, Memory::kOwner, nullptr);
  const ByteView read = SlicedTensors(*placed.live(), {&slice, 1}).read(0, offset, scratch);
  RC_ASSERT(std::ranges::equal(read, std::span(expected).subspan(offset)));

  uint64_t inside = 0;
  for (uint64_t position = 0; position < model[0].data.size(); ++position) {
    if (const std::optional<uint64_t> at = slice.from_tensor(position)) {
      RC_ASSERT(*at == inside);
      RC_ASSERT(slice.to_tensor(inside) == position);
      ++inside;
    }
  }
  RC_ASSERT(inside == expected.size());
}

TEST(HostSlice, ABoxThatDoesNotFitIsRefused) {
  const Tensor tensor = random_tensor({"w", Dtype::kBF16, {4, 6}}, 1);
  for (const Slice::Box& box : {Slice::Box{{0, 4}}, {{0, 4}, {2, 7}}, {{2, 2}, {0, 6}}}) {
    EXPECT_TRUE(fails([&] { slice_of(tensor, box); }, Code::kInvalidArgument, "slice"));
  }
}

TEST(HostSlice, SharesOfSlicesThatCoverATensorGiveItsCrc) {
  const Tensor tensor = random_tensor({"w", Dtype::kBF16, {3, 50, 40}}, 1);
  const std::vector<Slice::Box> boxes{{{0, 1}, {0, 50}, {0, 40}},
                                      {{1, 3}, {0, 20}, {0, 40}},
                                      {{1, 3}, {20, 50}, {0, 7}},
                                      {{1, 3}, {20, 50}, {7, 40}}};
  std::vector<Slice> slices;
  Model held;
  for (const Slice::Box& box : boxes) {
    slices.push_back(slice_of(tensor, box));
    held.push_back({{"part", Dtype::kBF16, {slices.back().bytes() / 2}}, box_of(tensor, box)});
  }
  const std::vector<uint64_t> tensor_bytes{tensor.data.size()};
  for (const Memory kind : {Memory::kHost, Memory::kGpu, Memory::kGpuStrided}) {
    PlacedModel placed(held, kind);
    const auto joined = [&] {
      uint64_t crc = 0;
      for (const uint64_t share : crc_shares(*placed.live(), slices, tensor_bytes, {}))
        crc ^= share;
      return crc;
    };
    EXPECT_EQ(joined(), codec::crc64(tensor.data));
    placed.byte(2, 100) ^= 1;
    EXPECT_NE(joined(), codec::crc64(tensor.data));
  }
}

RC_GTEST_PROP(PackedChanges, GivesBackAnyListInTheOrderOfItsLanes, ()) {
  const Dtype dtype = *rc::gen::element(Dtype::kU8, Dtype::kBF16, Dtype::kF32);
  const uint32_t lanes = kCellBytes / element_bytes(dtype);
  // Gaps about the one that takes a second byte, long ones, and the cell's last lane.
  auto sorted = *rc::gen::unique<std::vector<uint32_t>>(
      rc::gen::oneOf(rc::gen::element<uint32_t>(0, 254, 255, 256, 510, 765, lanes - 1),
                     rc::gen::resize(100, rc::gen::inRange<uint32_t>(0, lanes))));
  const std::vector<uint32_t> unsorted = sorted;
  std::ranges::sort(sorted);
  const Bytes before = random_tensor({"w", dtype, {lanes}}, 1).data;
  RC_PRE(!sorted.empty());
  std::vector<uint32_t> values;
  for (const uint32_t lane : unsorted) values.push_back(lane * 2654435761U);
  Bytes list(ChangeArray::bytes_for(dtype, sorted.size()));
  ChangeArray(dtype, list.data(), sorted.size()).fill(unsorted, values, before.data());
  const LayoutPtr layout = standard_layout({{"w", dtype, {2 * uint64_t{lanes}}}}, {}, {});
  const Range second{0, kCellBytes, 2 * kCellBytes};
  const StagedChanges staged(layout, {Update::Change::kSparse},
                             {{second, static_cast<uint32_t>(sorted.size()), list.data()}});

  const PackedChanges packed(staged, *layout, 1);
  Scratch scratch;
  RC_ASSERT(packed.unpack({0, 0, kCellBytes}, scratch).empty());
  Bytes unpacked = bytes_of(packed.unpack(second, scratch));
  RC_ASSERT(unpacked.size() == list.size());
  const ChangeArray found(dtype, unpacked.data(), sorted.size());
  SparseChanges changes;
  found.append_to(changes, 0);
  RC_ASSERT(std::ranges::equal(changes.indices, sorted));
  Bytes expected = before;
  Bytes written = before;
  ChangeArray(dtype, list.data(), sorted.size()).scatter(expected.data());
  RC_ASSERT(found.scatter(written.data()));  // So it has the old values too.
  RC_ASSERT(written == expected);
}

}  // namespace
}  // namespace pulse::testing
