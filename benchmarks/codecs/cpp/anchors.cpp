#include "anchors.h"

#include <malloc.h>

#include "piecewise.h"

namespace pulse::bench {
namespace {

// Without this, a later round would reuse pages that are already mapped, and seem faster.
void return_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

class PulseAnchor : public Method {
  void reset() override {
    anchor_ = Bytes();
    tensors_.clear();
    return_freed_memory();
  }

  uint64_t diff(std::span<const TensorView> /*before*/, std::span<const TensorView> after,
                const RunOptions& run) override {
    anchor_ = pulse::diff({}, after, {Codec::kDense}, run);
    return anchor_.size();
  }

  void stage(std::span<const MutableTensorView> weights, const RunOptions& run) override {
    weights_ = weights;
    tensors_ = apply_copy(anchor_, {}, run);
  }

  // Both are sorted by name.
  void commit() override {
    for (size_t i = 0; i < weights_.size(); ++i) {
      std::ranges::copy(tensors_.at(i).data, weights_[i].data.begin());
    }
  }

  Bytes anchor_;
  std::vector<Tensor> tensors_;
  std::span<const MutableTensorView> weights_;
};

class ZstdAnchor : public PiecewiseMethod {
  struct Decoded {
    std::unique_ptr<uint8_t[]> bytes;
    MutableByteView weights;
  };

  void reset() override {
    pieces_.clear();
    decoded_.clear();
    return_freed_memory();
  }

  void encode(ByteView /*before*/, ByteView after, Piece& piece, Scratch& scratch) override {
    scratch.compress(after, piece.frames[0]);
  }

  void stage(std::span<const MutableTensorView> weights, const RunOptions& run) override {
    decoded_.resize(pieces_.size());
    PiecewiseMethod::stage(weights, run);
  }

  void decode(const Piece& piece, MutableByteView weights, Scratch& scratch) override {
    Decoded& decoded = decoded_[&piece - pieces_.data()];
    decoded = {std::make_unique_for_overwrite<uint8_t[]>(weights.size()), weights};
    scratch.decompress(piece.frames[0], {decoded.bytes.get(), weights.size()});
  }

  void commit() override {
    for (const auto& [bytes, weights] : decoded_) {
      std::copy_n(bytes.get(), weights.size(), weights.begin());
    }
  }

  std::vector<Decoded> decoded_;
};

}  // namespace

std::unique_ptr<Method> make_pulse_anchor() { return std::make_unique<PulseAnchor>(); }
std::unique_ptr<Method> make_zstd_anchor() { return std::make_unique<ZstdAnchor>(); }

}  // namespace pulse::bench
