#include "publish/checkpoints.h"
#include "receive/seed.h"
#include "stream/replica_record.h"
#include "stream/timed_stream.h"
#include "stream/watcher.h"

namespace pulse {
namespace {

// The stream goes on as its trainer set it up: a reader with no mirror needs the same codec.
PublisherOptions options_after(const Manifest& head, const RevertOptions& given,
                               const RunOptions& run) {
  PublisherOptions options;
  if (head.codec != Codec::kDense) options.codec = head.codec;
  if (head.codec == Codec::kDense && head.values_follow) options.codec = Codec::kValues;
  options.sha256 = head.sha256.has_value();
  options.key = given.key;
  options.spool = given.spool;
  options.takeover = given.takeover;
  options.single_writer = given.single_writer;
  options.threads = run.threads;
  options.observer = run.observer;
  return options;
}

// Takes the lease before anything large is downloaded for the earlier version.
void take_stream(Publisher::Impl& publisher, const VersionOptions& version, const Cancel& cancel) {
  try {
    publisher.begin(Publisher::Impl::WeightsFrom::kCheckpoint, version, std::nullopt, cancel);
  } catch (const Error& error) {
    if (error.code() != Code::kFenced) throw;
    fail(Code::kFenced,
         "a trainer is running on the stream at {}, and its next step would undo the revert; stop "
         "it first, revert with takeover to make it stop, or move the workers' pin to the earlier "
         "version",
         publisher.stream().describe());
  }
}

}  // namespace

VersionInfo revert(const Stream& stream, const Selector& version, const RevertOptions& options,
                   const RunOptions& run) {
  require_writable(*stream.access().store, "revert");
  check_seed_exists(options.seed);
  // Whoever can write to the store must not get weights of their own signed.
  Trust trust = options.trust;
  if (trust.keys.empty() && options.key) trust.keys = {options.key->public_key()};
  const PatientStream patient(stream, run.observer);
  ManifestPtr earlier;
  std::optional<Position> held;
  Watcher({trust}).with_selected_version(
      patient.stream(), version, held, run.cancel,
      [&](History&, const ManifestPtr& found) { earlier = found; });

  const ManifestPtr head = History(patient.stream(), {}, run.cancel).head();
  const auto publisher = std::make_shared<Publisher::Impl>(
      stream, options_after(*head, options, run), Mirror::Backing::kTemporaryFiles);
  publisher->base_model().look_in(absolute_seed(options.seed));
  publisher->mark_as_revert(earlier->version);
  const VersionOptions labels{.step = earlier->step, .metadata = earlier->metadata, .last = true};
  VersionInfo published;
  try {
    // Before a running trainer is stopped, it must be known that the version can be restored.
    History history(patient.stream(), trust, run.cancel);
    if (!options.takeover) {
      require_original(history.store(), false, run.cancel);
      take_stream(*publisher, labels, run.cancel);
    }
    const OpenVersion weights =
        open_version(history, earlier,
                     {{publisher->options().spool, {}, false, run.observer}, run, options.seed});
    published = publish_weights(publisher, *weights.weights, labels, nullptr, run.cancel).info();
  } catch (...) {
    try {
      publisher->close(run.cancel);
    } catch (const Error&) {
      // The first failure is the one to report.
    }
    throw;
  }
  with_context(fmt::format("version {} is published, but the work after it did not finish",
                           published.version),
               [&] { publisher->close(run.cancel); });
  return published;
}

}  // namespace pulse
