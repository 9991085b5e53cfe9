#include <algorithm>

#include "patch/live_model.h"
#include "publish/draft.h"

namespace pulse {

Publisher::Publisher(const Stream& stream, PublisherOptions options)
    : impl_(std::make_shared<Impl>(stream, std::move(options))) {}

Publisher::~Publisher() {
  if (impl_->is_forked()) {
    leak(std::move(impl_));
    return;
  }
  if (std::uncaught_exceptions() > 0) impl_->mark_as_crashed();
  try {
    close();
  } catch (const std::exception& error) {
    impl_->options().observer.warn(error.what());
  }
}

std::optional<Draft> Publisher::begin(const VersionOptions& version,
                                      const std::optional<std::vector<Shard>>& shards,
                                      const Cancel& cancel) {
  impl_->check_usable();
  std::optional<Plan> plan = impl_->begin(Impl::WeightsFrom::kMemory, version, shards, cancel);
  if (!plan) return std::nullopt;
  return Draft(std::make_unique<Draft::Impl>(impl_, *std::move(plan), version, shards, cancel));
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
  if (impl_->ranks().alone()) {
    // Bad input is refused before the mirror moves, so that it does not cost a full version.
    std::vector<TensorInfo> infos;
    for (const Piece& piece : pieces) {
      check_tensor_size(piece.shard.info, piece.data.size());
      infos.push_back(piece.shard.info);
    }
    impl_->layout_for(std::move(infos), packaging.aliases, packaging);
  }
  std::optional<Draft> draft = begin(version, shards, cancel);
  if (!draft) return std::nullopt;
  draft->add(pieces);
  return draft->finish(packaging);
}

void Publisher::flush(const Cancel& cancel) {
  if (impl_->is_closed()) return;
  if (impl_->is_forked()) impl_->check_usable();
  impl_->flush(cancel);
}

void Publisher::close(const Cancel& cancel) {
  if (!impl_->is_closed() && !impl_->is_forked()) impl_->close(cancel);
}

const VersionInfo& Receipt::info() const {
  return done() && impl_->committed ? impl_->committed->info : impl_->info;
}

Seconds Receipt::encode_time() const { return impl_->encode_time; }
bool Receipt::starts_anchor() const { return impl_->starts_anchor; }
bool Receipt::done() const { return !impl_->fork.in_child() && impl_->commit.done(); }

Receipt::Commit Receipt::wait(const Cancel& cancel) const {
  if (impl_->fork.in_child())
    fail(Code::kInvalidArgument, "a forked child cannot wait for its parent's version");
  if (const std::exception_ptr failure = impl_->commit.outcome(cancel)) {
    impl_->failure_was_thrown = true;
    std::rethrow_exception(failure);
  }
  return *impl_->committed;
}

}  // namespace pulse
