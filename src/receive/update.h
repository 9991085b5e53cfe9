#pragma once

#include "patch/memory_weights.h"
#include "patch/staged_changes.h"
#include "pulse/subscriber.h"
#include "stream/download.h"

namespace pulse {

// What a subscriber believes of the engine that it serves.
struct Engine {
  struct Write {
    const uint8_t* address = nullptr;
    Hash manifest{};
    uint64_t sample = 0;  // With no base, all that shows whether the tensor was reloaded since.
  };

  std::optional<Position> holds;
  std::map<std::string, Write> writes;  // Where apply_to last put each tensor, and which version.
};

// A target's tensors as the weights of a layout.
class TargetWeights final : public Weights {
 public:
  // Throws kInvalidArgument unless the target has the layout's tensors.
  TargetWeights(LayoutPtr layout, const std::vector<TargetTensor>& target);

  [[nodiscard]] const LayoutPtr& layout() const override { return layout_; }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override;
  // Null for a tensor that is read through a function.
  [[nodiscard]] const uint8_t* address(size_t tensor) const { return tensors_[tensor].data.data(); }

 private:
  LayoutPtr layout_;
  std::vector<TargetTensor> tensors_;
};

// For each of `infos`, the layout's tensor that it is, or is an alias of. Throws kInvalidArgument
// if one is unknown or of another type, or if a tensor is missing.
std::vector<size_t> match_target(const Layout& layout, const std::vector<const TensorInfo*>& infos);

struct Update::Impl {
  // What goes when the subscriber stages again.
  struct Source {
    SubscriberOptions::Base base = SubscriberOptions::Base::kMirror;
    std::unique_ptr<Weights> mirror;
    std::unique_ptr<TargetWeights> target;  // If the replay builds on it.
    std::unique_ptr<Download> download;     // Unless there is a mirror.
    std::unique_ptr<StagedChanges> staged;  // Unless every tensor is whole, or there is no base.
    std::vector<uint64_t> crcs;             // Empty if they cannot be known.
    std::vector<Change> changes;
    std::optional<Hash> from;  // The manifest of the version that `changes` start from.
    std::shared_ptr<Engine> engine;
    unsigned threads = 0;

    [[nodiscard]] const Weights& weights() const;
  };

  Arrival arrival;
  Position position;
  LayoutPtr layout;
  std::optional<Source> source;
  std::vector<bool> written;  // By tensor.
  bool committed = false;
  pid_t process = 0;

  // Throws if the update has lapsed, or there is no such tensor.
  [[nodiscard]] const Source& live(std::optional<size_t> tensor = {}) const;
  // Whether the tensor's new bytes are made from old ones that may be gone.
  [[nodiscard]] bool builds_on_engine(size_t tensor) const;
};

}  // namespace pulse
