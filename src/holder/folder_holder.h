#pragma once

#include "checkpoint/checkpoint.h"
#include "folder/target_folder.h"
#include "holder/holder.h"

namespace pulse {

// A checkpoint folder. A version is staged beside it, and the commit swaps that in.
class FolderHolder final : public Holder {
 public:
  // `held` is the version that the folder's record names.
  FolderHolder(TargetFolder& folder, std::optional<Position> held);

  // Whether an earlier pull wrote this folder.
  [[nodiscard]] bool was_pulled() const { return pulled_; }
  // Whether files of that pull are missing, or have other headers.
  [[nodiscard]] bool is_damaged() const { return held_ ? !as_held_ : pulled_ && !recorded_; }

  std::optional<Holding> holding(const std::function<LayoutPtr()>& wanted_layout) override;
  void matched_version(const Layout& layout) override;
  void keep_base(const Observer& observer) override;
  [[nodiscard]] std::shared_ptr<const Weights> kept_base() const override;
  [[nodiscard]] bool starts_from_seed() const override { return true; }
  std::unique_ptr<Staged> stage(Download& download, const Manifest& version,
                                const RunOptions& run) override;

 private:
  [[nodiscard]] bool already_holds(const Replay& replay, const Manifest& version) const;

  void refuse_if_original_base(const Manifest& version) const;

  TargetFolder& folder_;
  std::optional<Position> held_;
  std::shared_ptr<const Checkpoint> present_;
  bool pulled_ = false;
  bool recorded_ = false;  // The pull's record can be read.
  bool as_held_ = false;   // The headers and side files are those of the held version.
};

}  // namespace pulse
