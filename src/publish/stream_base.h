#pragma once

#include "publish/base_name.h"
#include "publish/commit_log.h"
#include "publish/full_copy.h"
#include "receive/catch_up.h"

namespace pulse {

// A publisher's dealings with its stream's base model: choosing it for a new stream, finding it
// again, and deciding whether a full copy builds on it. Once one does not, no later one does, so
// garbage collection never gives up a copy that stands alone for one that needs the base.
//
// The publisher's own thread calls it, or else a preparation that that thread waits for.
class StreamBase {
 public:
  // `context` outlives this.
  explicit StreamBase(const PublisherContext& context);

  // Where this publisher was told to look for the base, now or by an earlier run with its state.
  [[nodiscard]] fs::path seed() const;
  void look_in(fs::path seed) { seed_ = std::move(seed); }

  // On the leading rank, each time that the stream has been opened.
  void follow(const CommitLog::View& stream, const Cancel& cancel);
  // On the leading rank: what the next manifest names, and what each kind of full copy may build
  // on.
  [[nodiscard]] const std::optional<BaseModel>& named() const { return named_; }
  [[nodiscard]] std::optional<BaseModel> for_anchor() const;
  [[nodiscard]] std::optional<BaseModel> for_full_version() const;
  // On the leading rank, before a version with a full copy is sent. Never throws.
  void note_full_copy(bool on_base);

  // If a parent was pinned for a first version that was never sent, removes that pin. Never throws.
  void release_if_unused(const Cancel& cancel);

  // Every rank calls this, with the model that the leading rank chose, once the mirrors hold a
  // version that needs a full copy. Null if that copy should be dense. Only the leading rank has
  // `layout`.
  OpenBasePtr agree_on_use(const BaseModel& model, const Mirror::Slots& slots, const Layout* layout,
                           const Cancel& cancel);

 private:
  void open_for_new_stream(BaseModel model, const Layout* layout, const RunOptions& run);
  [[nodiscard]] std::shared_ptr<const Weights> open_by_name(const BaseModel& model,
                                                            const RunOptions& run) const;
  void find_again(const BaseModel& model, const RunOptions& run);
  [[nodiscard]] CatchUpOptions search_options(const RunOptions& run, bool verifies) const;
  void remember_seed() const;

  const PublisherContext& context_;
  std::optional<BaseName> given_;
  fs::path seed_;
  OpenBasePtr open_;
  // The rest are used only on the leading rank.
  std::optional<BaseModel> named_;
  bool stream_is_new_ = false;  // No version has been sent since the stream was found empty.
  bool has_left_ = false;
};

}  // namespace pulse
