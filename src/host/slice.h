#pragma once

#include "patch/staged_changes.h"

// The part of a tensor that one rank of an engine holds.
namespace pulse {

// A box of a tensor, as equal runs of bytes. The slice's own bytes are those runs, end to end.
struct Slice {
  using Box = std::vector<std::pair<uint64_t, uint64_t>>;  // [begin, end) of each dimension.
  struct Axis {
    uint64_t count = 0;
    uint64_t step = 0;  // In the tensor's bytes.
  };

  // `shape` may count a packed dtype in bytes. Throws kInvalidArgument if the box does not fit.
  static Slice of(size_t tensor, uint64_t tensor_bytes, std::span<const uint64_t> shape,
                  const Box& box);

  [[nodiscard]] uint64_t bytes() const;
  // Where the slice's byte `at` is in the tensor.
  [[nodiscard]] uint64_t to_tensor(uint64_t at) const;
  // The reverse. Empty for a byte outside the slice.
  [[nodiscard]] std::optional<uint64_t> from_tensor(uint64_t position) const;

  void write(ByteWriter& out) const;
  static Slice read(ByteReader& in);

  size_t tensor = 0;
  uint64_t offset = 0;     // Of the first run.
  uint64_t run = 0;        // The bytes in each.
  std::vector<Axis> axes;  // Outermost first. There are none if the slice is one run.
};

// Reads each slice as a tensor of its own. Both arguments outlive it.
class SlicedTensors final : public Tensors {
 public:
  SlicedTensors(const Tensors& whole, std::span<const Slice> slices)
      : whole_(whole), slices_(slices) {}

  [[nodiscard]] ByteView read(size_t slice, uint64_t offset,
                              MutableByteView scratch) const override;

 private:
  const Tensors& whole_;
  std::span<const Slice> slices_;
};

// Gives the changes to a cell of a tensor in the form of ChangeArray, to last until the next call.
using ListOfCell = std::function<ByteView(const Range& cell)>;

// The changes to the bytes `part` of a slice, as one such list for each of its cells. `part` starts
// at the edge of a cell.
std::vector<Bytes> changes_in_slice(const ListOfCell& list_of, Dtype dtype, const Slice& slice,
                                    const Range& part);

// Each slice's share of its tensor's CRC, read from `held`, whose tensor i has slice i's bytes. If
// slices cover a tensor without overlapping, its CRC is the XOR of their shares. So ranks can check
// a tensor that none of them has whole.
std::vector<uint64_t> crc_shares(const Tensors& held, std::span<const Slice> slices,
                                 std::span<const uint64_t> tensor_bytes, const RunOptions& run);

}  // namespace pulse
