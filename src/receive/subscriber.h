#pragma once

#include "holder/mirror.h"
#include "monitor/follower_monitor.h"
#include "receive/update.h"
#include "stream/retrier.h"
#include "stream/watcher.h"

namespace pulse {

struct Subscriber::Impl {
  // What the stream says of a version, apart from its weights.
  struct Preview {
    ManifestPtr manifest;
    LayoutPtr layout;
    // Each tensor's CRC, checked against the digest. Empty if the version has no usable list.
    std::optional<std::vector<uint64_t>> crcs;
  };

  Impl(const Stream& stream, SubscriberOptions options)
      : options_(std::move(options)),
        retrier_(stream, options_.reader.observer),
        watcher_(options_.reader),
        monitor_(stream, options_.reader, {}, [engine = engine_] { return engine->version(); }) {}

  // As Subscriber::stage, but for a model on any device, and without Update::Impl::prepare. `base`
  // is the model under Base::kTarget, and otherwise null. Throws Retrier::OutOfTime if an outage
  // outlasts `timeout`.
  std::optional<Update> stage(const Selector& selector, std::optional<Seconds> timeout,
                              const LiveModelPtr& base, const Cancel& cancel);
  // Waits until the selected version exists, with the checks and retries of `stage`. Unlike
  // `stage`, it gives the newest version at once even if that is committed already. It downloads no
  // weights, and the last update stays usable. Only `with_layout` fills `layout` and `crcs`.
  std::optional<Preview> preview(const Selector& selector, std::optional<Seconds> timeout,
                                 bool with_layout, const Cancel& cancel);
  void invalidate();
  // Frees the contents of the last update, which can then no longer be used.
  void end_last_update();

  // From the next `stage`, the mirror holds only the tensors with these names, or with nullopt all.
  // Reading any other from an update throws, and `Update::Impl::write` must not be used. If the
  // mirror lacks one of them, that `stage` rebuilds it, even at the same version. A version that
  // has no usable list of CRCs, or has a SHA-256, can only be verified whole, and is held whole.
  void keep_only(std::optional<std::set<std::string>> names);
  // Gives each of the mirror's slots a file that other processes can map. Call it before `stage`.
  void share_mirror();
  void check_stream_next_time() { watcher_.check_next_time(); }
  // Null until a call under Base::kMirror has opened it. Only `stage` changes its slots.
  [[nodiscard]] const Mirror* mirror() const { return mirror_ ? &*mirror_ : nullptr; }

  // Under Base::kNone: makes `stage` fill Update::Impl::listed_crcs.
  void want_listed_crcs() { wants_listed_crcs_ = true; }
  // Under Base::kNone: the next `stage` builds on the position and layout of an earlier update, as
  // if that had been the last commit. With nullopt it gives every tensor whole. It also does that
  // if an anchor is cheaper than the patches. Do not commit the last update after this call.
  void assume_held(std::optional<Holding> held);

  // Under Base::kTarget: `stage` decodes into a holder from `make`, and ignores its `base`.
  using MakeHolder = std::function<std::unique_ptr<Holder>(Engine&)>;
  void stage_into(MakeHolder make) { make_holder_ = std::move(make); }

  [[nodiscard]] const SubscriberOptions& options() const { return options_; }
  [[nodiscard]] const std::shared_ptr<Engine>& engine() const { return engine_; }
  [[nodiscard]] bool is_forked() const { return fork_.in_child(); }

 private:
  // Returns whether the version is the one that the caller was waiting for.
  using Visit = std::function<bool(History&, const ManifestPtr&)>;

  void open_mirror(const Cancel& cancel);
  [[nodiscard]] Holding last_staged() const;
  LayoutPtr layout_of(History& history, const Manifest& manifest);
  SubsetPtr subset_for(History& history, const Manifest& manifest);
  [[nodiscard]] std::unique_ptr<Holder> make_holder(const LiveModelPtr& base,
                                                    const SubsetPtr& subset);
  void stage_version(History& history, const ManifestPtr& manifest, const LiveModelPtr& base);
  bool poll(const Stream& stream, const Selector& selector, const Cancel& cancel,
            const Visit& visit);
  // Polls until `visit` returns true. False if the timeout comes first.
  bool await_version(const Selector& selector, std::optional<Seconds> timeout, const Cancel& cancel,
                     const Visit& visit);

  SubscriberOptions options_;
  Retrier retrier_;
  Watcher watcher_;
  std::shared_ptr<FetchedObjects> fetched_;  // Objects that failed tries have already downloaded.
  std::shared_ptr<Engine> engine_ = std::make_shared<Engine>();
  FollowerMonitor monitor_;
  std::optional<Mirror> mirror_;
  std::optional<Position> reached_;  // The last version staged. Only a selector moves it back.
  std::shared_ptr<Update::Impl> last_;
  MakeHolder make_holder_;
  std::optional<TensorNames> kept_;
  LayoutPtr fetched_layout_;  // The last result of `layout_of`.
  Mirror::Sharing sharing_ = Mirror::Sharing::kPrivate;
  bool mirror_lacks_kept_ = false;
  bool said_why_all_is_held_ = false;
  bool wants_listed_crcs_ = false;
  ForkGuard fork_;
};

}  // namespace pulse
