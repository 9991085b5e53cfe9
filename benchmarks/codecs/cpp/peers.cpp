#include "peers.h"

#include <cstring>
#include <numeric>

#include "base/fail.h"
#include "lanes.h"
#include "piecewise.h"
#include "scan.h"

namespace pulse::bench {
namespace {

// Writes `number(i)` for each i below `count`, at any alignment, and returns the end.
template <typename Stored, typename Number>
uint8_t* put_each(size_t count, uint8_t* out, Number number) {
  for (size_t i = 0; i < count; ++i) {
    const auto value = static_cast<Stored>(number(i));
    std::memcpy(out + i * sizeof(value), &value, sizeof(value));
  }
  return out + count * sizeof(Stored);
}

template <typename Stored>
Stored stored_at(const uint8_t* in, size_t i) {
  Stored value;
  std::memcpy(&value, in + i * sizeof(value), sizeof(value));
  return value;
}

// As uint32 if one of them does not fit `Narrow`.
template <typename Narrow>
uint8_t* put_gaps(const uint32_t* gaps, size_t count, unsigned& width, uint8_t* out) {
  uint32_t all = 0;
  for (size_t i = 0; i < count; ++i) all |= gaps[i];
  width = all == static_cast<Narrow>(all) ? sizeof(Narrow) : sizeof(uint32_t);
  const auto gap = [gaps](size_t i) { return gaps[i]; };
  return width == sizeof(Narrow) ? put_each<Narrow>(count, out, gap)
                                 : put_each<uint32_t>(count, out, gap);
}

template <typename Narrow>
const uint8_t* take_gaps(const uint8_t* in, size_t count, unsigned width, uint32_t* gaps) {
  if (width == sizeof(Narrow)) {
    for (size_t i = 0; i < count; ++i) gaps[i] = stored_at<Narrow>(in, i);
  } else {
    std::memcpy(gaps, in, count * width);
  }
  return in + count * width;
}

// Calls `edit(weight, value)` at each position, with the next of `values`.
template <typename Edit>
void scatter(const Piece& piece, const uint32_t* positions, const uint8_t* values,
             MutableByteView weights, Edit edit) {
  constexpr size_t kAhead = 48;
  with_lane(piece.dtype, [=, count = piece.changes]<typename Lane>(Lane) {
    auto* lanes = reinterpret_cast<Lane*>(weights.data());
    for (size_t i = 0; i < count; ++i) {
      __builtin_prefetch(lanes + positions[std::min(i + kAhead, count - 1)], 1);
      edit(lanes[positions[i]], stored_at<Lane>(values, i));
    }
  });
}

size_t list_changes(ByteView before, ByteView after, Piece& piece, Scratch& scratch) {
  const size_t size = lane_bytes(piece.dtype);
  return piece.changes = find_changes(before.data(), after.data(), after.size() / size, size,
                                      scratch.positions.data());
}

class PaperMethod : public PiecewiseMethod {
  void encode(ByteView before, ByteView after, Piece& piece, Scratch& scratch) override {
    const size_t count = list_changes(before, after, piece, scratch);
    piece.hash = sha256(after);
    if (count == 0) return;
    const uint32_t* positions = scratch.positions.data();
    const uint32_t columns = piece.columns;
    for (uint32_t i = 0, row_start = 0, last = 0; i < count; last = positions[i++]) {
      uint32_t rows = 0;
      if (positions[i] - row_start >= columns) {
        rows = (positions[i] - row_start) / columns;
        last = row_start += rows * columns;
      }
      scratch.row_gaps[i] = rows;
      scratch.gaps[i] = positions[i] - last;
    }
    uint8_t* end = scratch.fields.data();
    end = put_gaps<uint8_t>(scratch.row_gaps.data(), count, piece.gap_bytes[0], end);
    end = put_gaps<uint16_t>(scratch.gaps.data(), count, piece.gap_bytes[1], end);
    end = with_lane(piece.dtype, [=]<typename Lane>(Lane) {
      return put_each<Lane>(count, end,
                            [=](size_t i) { return lanes_of<Lane>(after)[positions[i]]; });
    });
    scratch.compress({scratch.fields.data(), end}, piece.frames[0]);
  }

  void decode(const Piece& piece, MutableByteView weights, Scratch& scratch) override {
    if (const size_t count = piece.changes) {
      scratch.decompress(piece.frames[0], scratch.fields);
      const uint8_t* in = scratch.fields.data();
      in = take_gaps<uint8_t>(in, count, piece.gap_bytes[0], scratch.row_gaps.data());
      in = take_gaps<uint16_t>(in, count, piece.gap_bytes[1], scratch.gaps.data());
      for (uint32_t i = 0, row = 0, column = 0; i < count; ++i) {
        row += scratch.row_gaps[i];
        column = scratch.gaps[i] + (scratch.row_gaps[i] == 0 ? column : 0);
        scratch.positions[i] = row * piece.columns + column;
      }
      scatter(piece, scratch.positions.data(), in, weights,
              [](auto& weight, auto value) { weight = value; });
    }
    if (sha256(weights) != piece.hash) fail(Code::kCorrupt, "the paper's SHA-256 does not match");
  }
};

class XorMethod : public PiecewiseMethod {
  void encode(ByteView before, ByteView after, Piece& piece, Scratch& scratch) override {
    xor_bytes(before.data(), after.data(), after.size(), scratch.fields.data());
    scratch.compress({scratch.fields.data(), after.size()}, piece.frames[0]);
  }

  void decode(const Piece& piece, MutableByteView weights, Scratch& scratch) override {
    const size_t size = scratch.decompress(piece.frames[0], scratch.fields);
    xor_bytes(weights.data(), scratch.fields.data(), size, weights.data());
  }
};

class GapsXorMethod : public PiecewiseMethod {
  void encode(ByteView before, ByteView after, Piece& piece, Scratch& scratch) override {
    const size_t count = list_changes(before, after, piece, scratch);
    if (count == 0) return;
    const uint32_t* positions = scratch.positions.data();
    uint8_t* fields = scratch.fields.data();
    uint8_t* end = with_lane(piece.dtype, [=]<typename Lane>(Lane) {
      return put_each<Lane>(count, fields, [=](size_t i) {
        return lanes_of<Lane>(before)[positions[i]] ^ lanes_of<Lane>(after)[positions[i]];
      });
    });
    scratch.compress({fields, end}, piece.frames[1]);
    std::adjacent_difference(positions, positions + count, scratch.gaps.data());
    end = put_gaps<uint16_t>(scratch.gaps.data(), count, piece.gap_bytes[0], fields);
    scratch.compress({fields, end}, piece.frames[0]);
  }

  void decode(const Piece& piece, MutableByteView weights, Scratch& scratch) override {
    if (piece.changes == 0) return;
    uint32_t* positions = scratch.positions.data();
    scratch.decompress(piece.frames[0], scratch.fields);
    take_gaps<uint16_t>(scratch.fields.data(), piece.changes, piece.gap_bytes[0], positions);
    std::partial_sum(positions, positions + piece.changes, positions);
    scratch.decompress(piece.frames[1], scratch.fields);
    scatter(piece, positions, scratch.fields.data(), weights,
            [](auto& weight, auto flips) { weight ^= flips; });
  }
};

}  // namespace

std::unique_ptr<Method> make_paper_method() { return std::make_unique<PaperMethod>(); }
std::unique_ptr<Method> make_xor_method() { return std::make_unique<XorMethod>(); }
std::unique_ptr<Method> make_gaps_xor_method() { return std::make_unique<GapsXorMethod>(); }

}  // namespace pulse::bench
