#include "publish/draft.h"

#include "patch/live_model.h"
#include "publish/shards.h"
#include "stream/wire.h"

namespace pulse {
namespace {

uint64_t total_bytes(const std::optional<std::vector<Shard>>& shards) {
  uint64_t total = 0;
  if (!shards) return total;
  for (const Shard& shard : *shards) total += shard.end - shard.begin;
  return total;
}

void merge_aliases(Aliases& all, const Aliases& more) {
  for (const auto& [name, target] : more) {
    if (all.try_emplace(name, target).first->second == target) continue;
    fail(Code::kInvalidArgument, "the ranks disagree on what {} is tied to", quote(name));
  }
}

}  // namespace

Draft::Impl::Impl(std::shared_ptr<Publisher::Impl> owner, Plan agreed, VersionOptions given,
                  std::optional<std::vector<Shard>> declared, const Cancel& token)
    : publisher_(std::move(owner)),
      plan_(std::move(agreed)),
      version_(std::move(given)),
      shards_(std::move(declared)),
      cancel_(token),
      full_(plan_.action == Action::kFull),
      encodes_twice_(full_ && plan_.base_model),
      base_layout_(full_ ? nullptr : publisher_->mirror({}).label()->layout),
      encoder_(full_ ? Codec::kDense : publisher_->options().codec,
               {publisher_->options().threads, token, publisher_->options().observer},
               total_bytes(shards_),
               [this](EncodedGroup group) {
                 if (!encodes_twice_) upload_->add(std::move(group));
               }),
      upload_(publisher_->start_draft(plan_)) {}

RunOptions Draft::Impl::run() const {
  return {publisher_->options().threads, cancel_, publisher_->options().observer};
}

void Draft::Impl::check_open() const {
  if (ended_ || publisher_->is_closed() || publisher_->is_forked()) {
    fail(Code::kInvalidArgument,
         "this version has ended, or its publisher is closed or another process's");
  }
}

void Draft::Impl::take_mirror() {
  if (mirror_ != nullptr) return;
  mirror_ = &publisher_->take_mirror(cancel_);
  slots_before_ = mirror_->slots().size();
  if (shards_) mirror_->keep_only(*shards_, !publisher_->mirror_is_on_gpu());
}

size_t Draft::Impl::check_input(const Input& input) {
  const Shard& shard = *input.shard;
  check_shard(shard);
  const auto [found, is_new] = numbers_.try_emplace(shard.info.name, tensors_.size());
  if (is_new) tensors_.push_back({shard, shard.begin});
  ShardProgress& progress = tensors_[found->second];
  if (progress.shard.info != shard.info || progress.shard.begin != shard.begin ||
      progress.shard.end != shard.end || (!is_new && input.offset < progress.next)) {
    fail(Code::kInvalidArgument, "tensor {} is given twice", quote(shard.info.name));
  }
  if (input.offset != progress.next || input.bytes > shard.end - progress.next ||
      input.bytes % element_bytes(shard.info.dtype) != 0) {
    fail(Code::kInvalidArgument,
         "a piece of tensor {} has {} bytes from offset {}, where whole elements from {} up to {} "
         "are due",
         quote(shard.info.name), input.bytes, input.offset, progress.next, shard.end);
  }
  progress.next += input.bytes;
  return found->second;
}

Segment Draft::Impl::segment_for(const Input& input, size_t number) {
  Mirror& mirror = *mirror_;
  ShardProgress& progress = tensors_[number];
  const auto& [info, begin, end] = progress.shard;
  if (progress.slot == nullptr) {
    cuda::Gpu* const wanted = publisher_->mirror_is_on_gpu() ? input.gpu.gpu : nullptr;
    progress.has_base = !full_ && mirror.find(info, begin, end) != nullptr;
    progress.slot = &mirror.slot_for(info, begin, end, wanted);
    if (wanted != nullptr && !progress.slot->bytes().empty())
      publisher_->warn_once_that_gpu_is_full(wanted->device().ordinal());
  }

  const Mirror::Slot& slot = *progress.slot;
  Segment segment{{number, input.offset, input.offset + input.bytes}, info.dtype, input.read};
  segment.after_on_gpu = input.gpu;
  if (slot.on_gpu()) {
    if (slot.on_gpu().gpu != input.gpu.gpu) {
      fail(Code::kInvalidArgument, "the pieces of tensor {} are on different devices",
           quote(info.name));
    }
    segment.advance_on_gpu = slot.on_gpu() + (input.offset - begin);
    if (progress.has_base) segment.before_on_gpu = segment.advance_on_gpu;
  } else {
    segment.advance = slot.bytes().data() + (input.offset - begin);
    if (progress.has_base) segment.before = reader_of(slot.bytes(), begin);
    segment.before_is_pinned = input.gpu && mirror.pin_pages(slot, input.gpu.gpu->device());
  }
  return segment;
}

void Draft::Impl::add(std::span<const Input> inputs) {
  check_open();
  if (failure_) std::rethrow_exception(failure_);
  try {
    std::vector<size_t> numbers;
    for (const Input& input : inputs) numbers.push_back(check_input(input));
    take_mirror();
    std::vector<Segment> segments;
    for (size_t i = 0; i < inputs.size(); ++i)
      segments.push_back(segment_for(inputs[i], numbers[i]));
    encoder_.add(segments);
  } catch (...) {
    failure_ = std::current_exception();
    throw;
  }
}

Bytes Draft::Impl::report(const Packaging& packaging) {
  if (failure_) std::rethrow_exception(failure_);
  if (tensors_.empty() && publisher_->ranks().alone() && mirror_ == nullptr && !shards_) {
    fail(Code::kInvalidArgument, "there are no tensors to publish");
  }
  take_mirror();
  const PatchEncoder::Totals totals = encoder_.finish();
  upload_->close_object();
  const std::vector<uint64_t> before = range_crcs(totals.before, tensors_.size());
  const std::vector<uint64_t> after = range_crcs(totals.after, tensors_.size());
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const ShardProgress& progress = tensors_[i];
    const std::string& name = progress.shard.info.name;
    if (progress.next != progress.shard.end) {
      fail(Code::kInvalidArgument, "byte {} of tensor {} was never given", progress.next,
           quote(name));
    }
    if (progress.has_base && before[i] != progress.slot->crc) {
      fail(Code::kCorrupt,
           "the mirror's copy of tensor {} has changed, or the tensor did while it was last "
           "read; the next version will be full",
           quote(name));
    }
    progress.slot->crc = after[i];
  }
  Mirror& mirror = *mirror_;
  mirror.drop_unless([&](const Mirror::Slot& slot) { return numbers_.contains(slot.info.name); });

  ByteWriter out;
  write_slots(out, mirror.slots());
  write_texts(out, packaging.aliases);
  out.varint(totals.changed);
  out.varint(upload_->bytes());
  const bool same_tensors =
      slots_before_ == tensors_.size() && std::ranges::all_of(tensors_, &ShardProgress::has_base);
  out.fixed(NonFiniteEvidence{totals.non_finite, full_, same_tensors});
  return out.take();
}

Bytes Draft::Impl::decide(const std::vector<Bytes>& messages, const Packaging& packaging,
                          PendingVersion& pending) {
  ShardTable table;
  Aliases aliases;
  VersionSummary read;
  for (const Bytes& message : messages) {
    ByteReader in(message, "a rank's shards");
    table.read(in);
    merge_aliases(aliases, read_texts(in));
    read.counts.changed += in.varint();
    read.bytes += in.varint();
    const auto found = in.fixed<NonFiniteEvidence>();
    non_finite_.change += found.change;
    non_finite_.full = found.full;
    non_finite_.same_tensors = non_finite_.same_tensors && found.same_tensors;
  }
  const std::optional<NonFinite> non_finite = non_finite_after(publisher_->newest(), non_finite_);
  read.non_finite = non_finite.value_or(NonFinite());
  read.must_count_non_finite = !non_finite;
  if (!pending.layout) pending.layout = publisher_->layout_for(table.tensors(), aliases, packaging);
  const Layout& layout = *pending.layout;
  pending.crcs = table.crcs(layout);
  read.state = {weights_digest(layout, pending.crcs), layout.files_digest()};
  read.counts = count_changes(layout, read.counts.changed);

  if (publisher_->options().sha256) {
    pending.sha256 = weights_sha256(*mirror_->weights(pending.layout),
                                    {1, cancel_, publisher_->options().observer});
  }
  ByteWriter out;
  out.fixed(read);
  return out.take();
}

void Draft::Impl::settle_non_finite(VersionSummary& read) const {
  const auto count = [&] {
    ByteWriter out;
    out.fixed(count_non_finite(mirror_->slots(), run()));
    return out.take();
  };
  const Bytes answer = publisher_->ranks().agree(
      Ranks::Channel::kForeground, count, [&](const std::vector<Bytes>& messages) {
        NonFiniteTally all;
        for (const Bytes& message : messages) {
          const auto tally = ByteReader(message, "a rank's count").fixed<NonFiniteTally>();
          all = {all.held + tally.held, all.infinite + tally.infinite};
        }
        ByteWriter out;
        out.fixed(non_finite_after(publisher_->newest(), non_finite_, all));
        return out.take();
      });
  read.non_finite = ByteReader(answer, "the leading rank's count").fixed<NonFinite>();
}

void Draft::Impl::encode_again(VersionSummary& read, PendingVersion& pending) {
  const OpenBase* base = pending.base_model.get();
  pending.names.clear();
  for (const auto& entry : mirror_->slots()) pending.names.push_back(entry.first);
  const auto encode = [&] {
    ByteWriter out;
    out.sized(
        encode_full_copy(mirror_->slots(), base, publisher_->options().codec, *upload_, run()));
    out.varint(upload_->bytes());
    return out.take();
  };
  const Bytes answer = publisher_->ranks().agree(
      Ranks::Channel::kForeground, encode, [&](const std::vector<Bytes>& messages) {
        std::vector<Bytes> reads;
        for (const Bytes& message : messages) {
          ByteReader in(message, "a rank's full copy");
          reads.push_back(bytes_of(in.sized()));
          read.bytes += in.varint();
        }
        if (base != nullptr) {
          const BaseDifference difference = check_base_was_read(*base, reads);
          read.counts.changed = difference.changed;
          if (publisher_->newest() == nullptr)
            read.non_finite = first_on_base(read.non_finite, difference.turned_non_finite);
        }
        ByteWriter out;
        out.fixed(read);
        return out.take();
      });
  read = ByteReader(answer, "the leading rank's answer").fixed<VersionSummary>();
}

Receipt Draft::Impl::finish(const Packaging& packaging, const LayoutPtr& layout) {
  check_open();
  ended_ = true;
  PendingVersion pending{std::make_shared<Receipt::Impl>(), upload_, {}, {}, base_layout_, layout};
  for (const ShardProgress& progress : tensors_) pending.names.push_back(progress.shard.info.name);
  VersionSummary read;
  try {
    const Bytes answer = publisher_->ranks().agree(
        Ranks::Channel::kForeground, [&] { return report(packaging); },
        [&](const std::vector<Bytes>& messages) { return decide(messages, packaging, pending); });
    read = ByteReader(answer, "the leading rank's answer").fixed<VersionSummary>();
    if (read.must_count_non_finite) settle_non_finite(read);
    if (plan_.base_model) {
      pending.base_model = publisher_->base_model().agree_on_use(
          *plan_.base_model, mirror_->slots(), pending.layout.get(), cancel_);
    }
    if (encodes_twice_) encode_again(read, pending);
  } catch (...) {
    publisher_->end_draft();
    upload_->cancel();
    throw;
  }
  upload_.reset();
  pending.receipt->encode_time = std::chrono::steady_clock::now() - began_;
  return publisher_->send(plan_, version_, read, std::move(pending));
}

void Draft::Impl::abandon(const std::string& reason) noexcept {
  if (ended_ || publisher_->is_forked()) return;
  ended_ = true;
  publisher_->end_draft();
  upload_->cancel();
  try {
    const auto refuse = [&]() -> Bytes {
      if (failure_) std::rethrow_exception(failure_);
      fail(Code::kCancelled, "{}", reason);
    };
    publisher_->ranks().agree(Ranks::Channel::kForeground, refuse, nullptr);
  } catch (...) {
    // `agree` always throws here. That is how the other ranks learn of the failure.
  }
}

Draft::Draft(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Draft::Draft(Draft&&) noexcept = default;

Draft& Draft::operator=(Draft&& other) noexcept {
  std::swap(impl_, other.impl_);
  return *this;
}

Draft::~Draft() { abandon("the version was abandoned"); }

void Draft::abandon(const std::string& reason) noexcept {
  if (impl_) impl_->abandon(reason);
}

void Draft::add(std::span<const Piece> pieces) {
  std::vector<Impl::Input> inputs;
  for (const Piece& piece : pieces) {
    inputs.push_back(
        {&piece.shard, piece.offset, piece.data.size(), reader_of(piece.data, piece.offset)});
  }
  impl_->add(inputs);
}

Receipt Draft::finish(const Packaging& packaging) { return impl_->finish(packaging, nullptr); }

}  // namespace pulse
