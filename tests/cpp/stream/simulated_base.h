#pragma once

#include "simulated_job.h"

namespace pulse::testing {

// A model on disk that the simulated stream builds on: a checkpoint, or a version of another
// stream.
class SimulatedBase {
 public:
  SimulatedBase(const Model& model, bool is_stream) {
    if (!is_stream) {
      save_model(model, seed_);
      name_ = seed_.string();
      return;
    }
    parent_.emplace(seed_.string());
    Publisher publisher(*parent_, {.threads = 1});
    publisher.publish(views(model));
    publisher.publish(views(stepped(model, 1)), {}, {.full = true});
    publisher.close();
    name_ = seed_.string() + "@0";
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const fs::path& seed() const { return seed_; }

  // The parent keeps only its newest version, so the fork has nothing but its pin.
  void collect_parent() const {
    if (parent_) collect_garbage(*parent_, {.keep_versions = 1, .keep_anchors = 0}, {1});
  }

  void remove() const { fs::remove_all(seed_); }

 private:
  TempFolder folder_;
  fs::path seed_ = folder_ / "base";
  std::string name_;
  std::optional<Stream> parent_;
};

}  // namespace pulse::testing
