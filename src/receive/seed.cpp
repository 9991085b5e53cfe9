#include "receive/seed.h"

#include "hub/hub.h"
#include "stream/access.h"

namespace pulse {
namespace {

bool is_remote_seed(const fs::path& seed) {
  if (HubModel::parse(seed.string())) return true;
  if (seed.string().find("://") == std::string::npos) return false;
  // This refuses an address with a password, before any message can show it.
  static_cast<void>(open_store(seed.string()));
  return true;
}

class GatheredWeights final : public Weights {
 public:
  GatheredWeights(LayoutPtr layout, BaseTensorsPtr tensors)
      : layout_(std::move(layout)), tensors_(std::move(tensors)) {
    for (const TensorInfo& info : layout_->tensors())
      entries_.push_back(&tensors_->entries.at(info.name));
  }

  [[nodiscard]] const LayoutPtr& layout() const override { return layout_; }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override {
    return entries_[tensor]->read(offset, scratch);
  }

 private:
  LayoutPtr layout_;
  BaseTensorsPtr tensors_;
  std::vector<const BaseTensors::Entry*> entries_;
};

}  // namespace

fs::path absolute_seed(const fs::path& seed) {
  return seed.empty() || is_remote_seed(seed) ? seed : fs::absolute(seed);
}

void check_seed_exists(const fs::path& seed) {
  std::error_code absent;
  if (seed.empty() || is_remote_seed(seed) || fs::exists(seed, absent)) return;
  const bool may_mean_hub = seed.has_parent_path() && is_repository_name(seed.string());
  fail(Code::kNotFound, "the seed {} does not exist{}", quote(seed.string()),
       may_mean_hub ? "; for a model on the Hub, write hf://" + seed.string() : "");
}

bool is_stream_seed(const fs::path& seed) {
  return !seed.empty() && !HubModel::parse(seed.string()) && is_stream(seed.string());
}

std::shared_ptr<const Weights> open_seed(const fs::path& seed, const RunOptions& run) {
  const std::optional<HubModel> model = HubModel::parse(seed.string());
  if (!model) return Checkpoint::open(seed, {});
  Hub hub;
  return hub.open(hub.at_commit(*model, run.cancel), run);
}

std::shared_ptr<const Weights> gathered_weights(LayoutPtr layout, BaseTensorsPtr tensors) {
  return std::make_shared<const GatheredWeights>(std::move(layout), std::move(tensors));
}

}  // namespace pulse
