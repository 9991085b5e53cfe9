#include "patch/live_model.h"
#include "patch/patch_checksum.h"
#include "patch/patch_file.h"
#include "patch/staged_changes.h"
#include "support/models.h"

namespace pulse::testing {
namespace {

TEST(PatchChecksum, DependsOnEveryBlockAndNotOnHowBytesArrive) {
  Bytes bytes = random_bytes(3 * kMiB + 5, 1);
  const auto at_once = [&](uint64_t size, unsigned threads) {
    const auto read = [&](size_t, uint64_t offset, uint64_t count) {
      return PartBytes(ByteView(bytes).subspan(offset, count));
    };
    return PatchChecksum::of(read, size, {threads});
  };
  for (const uint64_t size : {kMiB - 1, kMiB, kMiB + 1, 3 * kMiB, 3 * kMiB + 5}) {
    for (const uint64_t piece : {uint64_t{99'999}, kMiB, 2 * kMiB + 1}) {
      PatchChecksum checksum(3);
      for (uint64_t at = 0; at < size; at += piece) {
        checksum.update(ByteView(bytes).subspan(at, std::min(piece, size - at)));
      }
      EXPECT_EQ(checksum.finish(), at_once(size, 2)) << size << " in pieces of " << piece;
    }
  }
  const Hash whole = at_once(bytes.size(), 1);
  for (const uint64_t at : {uint64_t{0}, kMiB - 1, kMiB, 3 * kMiB - 1, 3 * kMiB + 4}) {
    bytes[at] ^= 1;
    EXPECT_NE(at_once(bytes.size(), 1), whole) << at;
    bytes[at] ^= 1;
  }
}

TEST(Patch, OnlyATensorWithManyDenseChunksIsStagedWhole) {
  Model before = {random_tensor({"all", Dtype::kBF16, {kCellBytes}}, 1),
                  random_tensor({"one_chunk", Dtype::kBF16, {20 * kCellBytes}}, 2),
                  random_tensor({"tiny", Dtype::kBF16, {64}}, 3)};
  Model after = before;
  for (Tensor& tensor : after) {
    const size_t bytes = tensor.info.name == "one_chunk" ? kCellBytes : tensor.data.size();
    std::fill_n(tensor.data.begin(), bytes, 0);
  }
  const Bytes patch = diff(views(before), views(after));

  const MemoryWeights base{LiveModel(views(before))};
  const OpenPatch open = OpenPatch::of_bytes(patch);
  Chain chain(base.layout());
  chain.append(open.index, open.read_part, Chain::Files::kIgnore);
  const Replay replay(std::move(chain), &base);
  const StagedChanges staged(replay, 0, {});
  EXPECT_EQ(staged.kind(0), StagedChanges::Kind::kWhole);
  EXPECT_EQ(staged.kind(1), StagedChanges::Kind::kSparse);
  EXPECT_EQ(staged.kind(2), StagedChanges::Kind::kSparse);

  // The base is still checked where the patch does not need it.
  before[0].data[7] ^= 1;
  EXPECT_TRUE(fails([&] { pulse::apply(patch, writable(before)); }, Code::kWrongBase));
  before[0].data[7] ^= 1;
  pulse::apply(patch, writable(before));
  EXPECT_EQ(before, after);
}

}  // namespace
}  // namespace pulse::testing
