#include "receive/catch_up.h"
#include "stream/crc_list.h"

namespace pulse {
namespace {

// Holds no weights, and leaves a version in its download.
class ReplayHolder final : public Holder {
 public:
  explicit ReplayHolder(bool verifies) : verifies_(verifies) {}

  std::optional<Holding> holding(const std::function<LayoutPtr()>& /*wanted_layout*/) override {
    return std::nullopt;
  }
  [[nodiscard]] bool starts_from_seed() const override { return true; }
  std::unique_ptr<Staged> stage(Download& download, const Manifest& /*version*/,
                                const RunOptions& run) override {
    auto staged = std::make_unique<Staged>();
    staged->decoded = {&download.replay(), &download.replay()};
    if (verifies_) staged->decoded.crcs = replay_all(download.replay(), run, nullptr).crcs;
    return staged;
  }

 private:
  bool verifies_;
};

// Null if the version can only be verified whole.
SubsetPtr subset_of(History& history, const Manifest& version, const TensorNames& names) {
  if (version.sha256 || !version.has_crc_list) return nullptr;
  try {
    const LayoutPtr layout = fetch_layout(history, version, {});
    return std::make_shared<const Subset>(Subset{
        names, fetch_crc_list(history.stream().access(), version, *layout, history.cancel())});
  } catch (const Error& error) {
    if (!is_unusable(error)) throw;
    return nullptr;
  }
}

}  // namespace

OpenVersion open_version(History& history, const ManifestPtr& version, CatchUpOptions options,
                         const std::optional<TensorNames>& only) {
  // The caller's own download may be using the cache and the fetched objects.
  const DownloadOptions given = options.download;
  options.download = {given.spool, {}, given.on_demand, given.observer};
  if (only && !given.on_demand) options.download.subset = subset_of(history, *version, *only);
  ReplayHolder holder(!given.on_demand);
  const auto result = std::make_shared<const CaughtUp>(catch_up(holder, history, version, options));
  return {{result, result->staged->decoded.weights}, result->arrival.downloaded_bytes};
}

}  // namespace pulse
