#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "patch/checkpoint_notes.h"
#include "patch/live_model.h"
#include "publish/state.h"
#include "stream/locations.h"

namespace pulse {
namespace {

[[noreturn]] void fail_forked() {
  fail(Code::kInvalidArgument, "a publisher cannot be used in a forked child; make a new one");
}

PublisherOptions checked(PublisherOptions options, const Stream& stream) {
  check_options(options);
  require_writable(*stream.access().store, "publish to");
  if (!options.state.empty()) options.state = fs::absolute(options.state);
  options.spool = spool_folder(options.spool, options.state);
  return options;
}

std::unique_ptr<Draft::Impl> begin_draft(const std::shared_ptr<Publisher::Impl>& publisher,
                                         const VersionOptions& version,
                                         const std::optional<std::vector<Shard>>& shards,
                                         const Cancel& cancel) {
  Plan plan = publisher->agree_on_plan(version, shards, cancel);
  if (plan.action == Plan::Action::kSkip) return nullptr;
  return std::make_unique<Draft::Impl>(publisher, std::move(plan), version, shards, cancel);
}

Receipt send_checkpoint(const std::shared_ptr<Publisher::Impl>& publisher,
                        const Checkpoint& checkpoint, const VersionOptions& version,
                        const Cancel& cancel) {
  const LayoutPtr& layout = checkpoint.layout();
  std::vector<Shard> shards;
  for (const TensorInfo& info : layout->tensors()) shards.push_back({info, 0, info.bytes()});
  std::vector<Draft::Impl::Input> inputs;
  for (const Shard& shard : shards)
    inputs.push_back({&shard, 0, shard.end, reader_of(checkpoint, inputs.size())});

  while (publisher->outbox.waiting() > 0 && !publisher->outbox.has_failure()) {
    publisher->outbox.wait_for_oldest(cancel);
  }
  std::unique_ptr<Draft::Impl> begun = begin_draft(publisher, version, shards, cancel);
  Draft::Impl& draft = *begun;
  const Draft abandons_on_failure(std::move(begun));
  draft.add(inputs);
  checkpoint.check_unchanged();
  return draft.finish({}, layout);
}

// A checkpoint can be read twice, so a mirror from an earlier process needs no pass of its own: the
// encoder finds any damage.
Receipt send_or_rebuild(const std::shared_ptr<Publisher::Impl>& publisher,
                        const Checkpoint& checkpoint, const VersionOptions& version,
                        const Cancel& cancel) {
  Mirror& mirror = *publisher->mirror;
  const bool unchecked = mirror.needs_check();
  try {
    return send_checkpoint(publisher, checkpoint, version, cancel);
  } catch (const Error& error) {
    if (!unchecked || mirror.label() || error.code() != Code::kCorrupt) throw;
  }
  mirror.forget_damaged("its weights have changed", publisher->options.observer);
  publisher->may_restore = true;
  return send_checkpoint(publisher, checkpoint, version, cancel);
}

}  // namespace

Publisher::Impl::Impl(Stream location, PublisherOptions given)
    : stream(std::move(location)),
      options(checked(std::move(given), stream)),
      ranks(options.collective),
      outbox(stream, options, ranks, open_state()),
      process(::getpid()) {}

Ledger* Publisher::Impl::open_state() {
  const bool lasting = !options.state.empty();
  const fs::path folder =
      ranks.alone() ? options.state : options.state / fmt::format("rank-{}", ranks.rank());
  const RunOptions run{options.threads, {}, options.observer};
  mirror.emplace(lasting ? Mirror::Backing::kLastingFiles : Mirror::Backing::kMemory, folder, run);
  // Later, a rank that was cancelled in the check would leave the others waiting.
  if (!ranks.alone()) mirror->check(run);
  if (!ranks.leads()) return nullptr;
  return &ledger.emplace(stream, options, lasting ? options.state / "publisher.json" : fs::path());
}

void Publisher::Impl::check_usable() const {
  if (::getpid() != process) fail_forked();
  if (closed) fail(Code::kInvalidArgument, "the publisher is closed");
  if (drafting) fail(Code::kInvalidArgument, "the publisher is in the middle of a version");
}

LayoutPtr Publisher::Impl::standard_layout(std::vector<TensorInfo> tensors, const Aliases& aliases,
                                           const Packaging& packaging) {
  if (tensors.empty()) fail(Code::kInvalidArgument, "there are no tensors to publish");
  if (!last_layout_ || last_layout_->layout->tensors() != tensors ||
      last_layout_->packaging.aliases != aliases ||
      last_layout_->packaging.side_files != packaging.side_files ||
      last_layout_->packaging.stem != packaging.stem) {
    LayoutPtr layout =
        Layout::standard(std::move(tensors), aliases, packaging.side_files, packaging.stem);
    last_layout_ = {{aliases, packaging.side_files, packaging.stem}, std::move(layout)};
  }
  return last_layout_->layout;
}

Publisher::Publisher(const Stream& stream, PublisherOptions options)
    : impl_(std::make_shared<Impl>(stream, std::move(options))) {}

Publisher::~Publisher() {
  if (::getpid() != impl_->process) {
    // Its threads are the parent's, and could never be joined here.
    static_cast<void>(new std::shared_ptr<Impl>(std::move(impl_)));
    return;
  }
  try {
    close();
  } catch (const std::exception& error) {
    impl_->options.observer.warn(error.what());
  }
}

std::optional<Draft> Publisher::begin(const VersionOptions& version,
                                      const std::optional<std::vector<Shard>>& shards,
                                      const Cancel& cancel) {
  impl_->check_usable();
  impl_->mirror->check({impl_->options.threads, cancel, impl_->options.observer});
  std::unique_ptr<Draft::Impl> draft = begin_draft(impl_, version, shards, cancel);
  return draft ? std::optional<Draft>(std::move(draft)) : std::nullopt;
}

std::optional<Receipt> Publisher::publish(std::span<const TensorView> tensors,
                                          const Packaging& packaging, const VersionOptions& version,
                                          const Cancel& cancel) {
  impl_->check_usable();
  std::vector<Piece> pieces;
  for (const TensorView& tensor : tensors)
    pieces.push_back({{tensor.info, 0, tensor.info.bytes()}, 0, tensor.data});
  std::sort(pieces.begin(), pieces.end(), [](const Piece& left, const Piece& right) {
    return left.shard.info.name < right.shard.info.name;
  });
  std::vector<Shard> shards;
  for (const Piece& piece : pieces) shards.push_back(piece.shard);
  if (impl_->ranks.alone()) {
    // Bad input is refused before the mirror moves, so that it does not cost a full version.
    std::vector<TensorInfo> infos;
    for (const Piece& piece : pieces) {
      check_tensor_size(piece.shard.info, piece.data.size());
      infos.push_back(piece.shard.info);
    }
    impl_->standard_layout(std::move(infos), packaging.aliases, packaging);
  }
  std::optional<Draft> draft = begin(version, shards, cancel);
  if (!draft) return std::nullopt;
  draft->add(pieces);
  return draft->finish(packaging);
}

Receipt Publisher::publish_checkpoint(const fs::path& checkpoint, const VersionOptions& version,
                                      const Cancel& cancel) {
  impl_->check_usable();
  if (!impl_->ranks.alone())
    fail(Code::kInvalidArgument, "a checkpoint is published by one process, not by ranks");
  const std::optional<Mirror::Label>& last = impl_->mirror->label();
  const std::unique_ptr<Checkpoint> source =
      Checkpoint::open(checkpoint, {.similar = last ? last->layout : nullptr});
  note_left_out(*source, impl_->options.observer);
  Receipt receipt = send_or_rebuild(impl_, *source, version, cancel);
  try {
    receipt.wait(cancel);
    return receipt;
  } catch (const Error& error) {
    // After a commit of unknown outcome, a second try could publish the checkpoint twice.
    const Ledger::View view = impl_->ledger->view();
    const bool patch_failed = !receipt.info().full && !view.unsettled &&
                              (error.code() == Code::kUnavailable || error.code() == Code::kDenied);
    const bool may_build_on_winner =
        view.must_open && (impl_->options.takeover || error.code() == Code::kUnavailable);
    if (error.code() == Code::kCancelled || (!patch_failed && !may_build_on_winner)) throw;
    impl_->options.observer.warn(fmt::format("{}; trying again{}", error.what(),
                                             may_build_on_winner ? "" : " with a full version"));
  }
  receipt = send_checkpoint(impl_, *source, version, cancel);
  receipt.wait(cancel);
  return receipt;
}

void Publisher::flush(const Cancel& cancel) {
  if (impl_->closed) return;
  if (::getpid() != impl_->process) {
    if (impl_->drafting) return;
    fail_forked();
  }
  const std::exception_ptr version_failure = impl_->outbox.drain(cancel);
  const std::exception_ptr anchor_failure = impl_->outbox.finish_upkeep(cancel);
  if (version_failure) std::rethrow_exception(version_failure);
  if (anchor_failure) std::rethrow_exception(anchor_failure);
}

void Publisher::close(const Cancel& cancel) {
  if (impl_->closed || ::getpid() != impl_->process) return;
  std::exception_ptr failure;
  try {
    flush(cancel);
  } catch (...) {
    failure = std::current_exception();
  }
  impl_->closed = true;
  impl_->outbox.stop();
  impl_->mirror.reset();
  if (failure) std::rethrow_exception(failure);
}

const VersionInfo& Receipt::info() const {
  // A forked child must not touch a lock that one of its parent's threads may have held.
  if (::getpid() != impl_->process || !impl_->commit.done() || !impl_->committed)
    return impl_->info;
  return impl_->committed->info;
}

Seconds Receipt::encode_time() const { return impl_->encode_time; }
bool Receipt::starts_anchor() const { return impl_->starts_anchor; }
bool Receipt::done() const { return ::getpid() == impl_->process && impl_->commit.done(); }

Receipt::Commit Receipt::wait(const Cancel& cancel) const {
  if (::getpid() != impl_->process)
    fail(Code::kInvalidArgument, "a forked child cannot wait for its parent's version");
  if (const std::exception_ptr failure = impl_->commit.outcome(cancel)) {
    impl_->failure_was_thrown = true;
    std::rethrow_exception(failure);
  }
  return *impl_->committed;
}

fs::path default_state_folder(const Stream& stream) {
  constexpr size_t kNameDigits = 24;
  const fs::path cache = with_context("name a folder for the publisher's state", user_cache_folder);
  return cache / to_hex(sha256(view_of(stream.describe()))).substr(0, kNameDigits);
}

}  // namespace pulse
