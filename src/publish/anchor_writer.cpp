#include "publish/anchor_writer.h"

namespace pulse {

AnchorWriter::AnchorWriter(const PublisherContext& context, CommitLog* log,
                           const CommitQueue& queue)
    : context_(context),
      log_(log),
      queue_(queue),
      uploads_(context.access().workers(1)),
      compressions_(context.access().workers(1)),
      transfers_(context.access().workers((context.access().transfers + 1) / 2)) {}

void AnchorWriter::start(const PendingVersion& version, const Mirror& mirror) {
  const auto upload = std::make_shared<Upload>(
      context_, version.upload->folder() + std::string(keys::kAnchorSuffix),
      context_.access().object_bytes);
  const auto anchor = std::make_shared<Anchor>(Anchor{upload, version.base_model});
  for (const auto& entry : mirror.slots()) anchor->names.push_back(entry.first);
  compression_ =
      compressions_.submit([this, anchor, slots = mirror.slots()] { compress(slots, *anchor); });
  upload_ = uploads_.submit([this, anchor, compression = compression_, receipt = version.receipt,
                             commit = version.receipt->commit, layout = version.layout] {
    if (commit.outcome(context_.stop)) return anchor->upload->cancel();
    try {
      with_context(fmt::format("the anchor of version {} failed", receipt->info.version),
                   [&] { send(*anchor, compression, *receipt->manifest, layout); });
    } catch (const Error& error) {
      if (error.code() != Code::kCancelled) {
        context_.options.observer.warn(
            fmt::format("{}; the next version will have one", error.what()));
      }
      throw;
    }
  });
}

void AnchorWriter::compress(const Mirror::Slots& slots, Anchor& anchor) const {
  const PublisherOptions& options = context_.options;
  try {
    anchor.read_from_base = encode_full_copy(slots, anchor.base.get(), options.codec,
                                             *anchor.upload, {options.threads, context_.stop});
  } catch (const Error&) {
    // The base may be the cause, and the next anchor must not fail in the same way.
    if (anchor.base) anchor.base->has_failed = true;
    throw;
  }
}

void AnchorWriter::send(const Anchor& anchor, const Task& compression, const Manifest& manifest,
                        const LayoutPtr& layout) {
  const Cancel& stop = context_.stop;
  Upload& upload = *anchor.upload;
  const auto report = [&] {
    upload.start(transfers_, [this] { yield_to_patches(); });
    if (const std::exception_ptr failure = compression.outcome(stop)) {
      upload.cancel();
      std::rethrow_exception(failure);
    }
    ByteWriter out;
    out.sized(upload.finish(anchor.names));
    out.sized(anchor.read_from_base);
    return out.take();
  };
  context_.ranks.agree(Ranks::Channel::kAnchor, report, [&](const std::vector<Bytes>& messages) {
    std::vector<Bytes> objects;
    std::vector<Bytes> reads;
    for (const Bytes& message : messages) {
      ByteReader in(message, "a rank's anchor");
      objects.push_back(bytes_of(in.sized()));
      reads.push_back(bytes_of(in.sized()));
    }
    std::optional<uint64_t> changed;
    if (anchor.base) {
      changed = check_base_was_read(*anchor.base, reads).changed;
      store_base_table(context_.store, *anchor.base, stop);
    }
    const Payload data = upload.store_index(manifest, nullptr, *layout, objects, changed, stop);
    log_->record_anchor(manifest, data, stop);
    context_.metrics.anchored(manifest.version, data.bytes);
    return Bytes();
  });
}

// Workers wait for patches and not for anchors, so patches get the link first. The wait has a
// limit, or the anchor of a trainer that is always publishing would never upload.
void AnchorWriter::yield_to_patches() const {
  constexpr Seconds kLongest{2};
  constexpr Seconds kPoll{0.01};
  const auto began = std::chrono::steady_clock::now();
  while (queue_.is_busy() && !context_.access().deferred &&
         std::chrono::steady_clock::now() - began < kLongest) {
    context_.stop.sleep(kPoll);
  }
}

std::exception_ptr AnchorWriter::finish(const Cancel& cancel) {
  std::exception_ptr failure = upload_.outcome(cancel);
  upload_ = {};
  return failure;
}

void AnchorWriter::join() {
  transfers_.stop();
  compressions_.stop();
  uploads_.stop();
}

}  // namespace pulse
