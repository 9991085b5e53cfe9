#include "checkpoint/cast.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/scan.h"
#include "checkpoint/step.h"
#include "command.h"
#include "publish/archive.h"
#include "publish/state_cache.h"
#include "pulse/publisher.h"
#include "reports.h"
#include "stopwatch.h"
#include "store/key.h"
#include "stream/access.h"
#include "stream/timed_stream.h"
#include "tensor/file_names.h"

namespace pulse::cli {
namespace {

void add_pair(Metadata& metadata, const std::string& pair) {
  const size_t equals = pair.find('=');
  if (equals == 0 || equals == std::string::npos) {
    throw CLI::ValidationError(fmt::format("expected KEY=VALUE, got '{}'", pair));
  }
  const std::string key = pair.substr(0, equals);
  if (!metadata.emplace(key, pair.substr(equals + 1)).second) {
    throw CLI::ValidationError(fmt::format("the key '{}' is given twice", key));
  }
}

// The part of the policy that is not given stays as the stream has it: falling back to the default
// could let garbage collection delete what the user has asked to keep.
std::optional<Retention> retention_with(const GcOptions& given, const Stream& stream,
                                        const Cancel& cancel) {
  const bool versions_given = given.keep_all_versions || given.keep_versions;
  if (!versions_given && !given.keep_anchors) return std::nullopt;
  Retention policy;
  if (!versions_given || !given.keep_anchors) {
    try {
      const auto take_policy = [&](const LogEntry& head) { policy = head.info.retention; };
      read_log(stream, {}, 1, take_policy, {.cancel = cancel});
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;
    }
  }
  if (versions_given) policy.versions = given.keep_versions;
  policy.anchors = given.keep_anchors.value_or(policy.anchors);
  return policy;
}

std::string describe(const VersionInfo& info, bool anchor, Seconds elapsed) {
  return fmt::format("published version {} (step {}): {}{}, in {}", info.version, info.step,
                     change_text(info), anchor && !info.full ? ", and an anchor" : "",
                     time_text(elapsed));
}

void print_published(Console& console, const Receipt& receipt,
                     const std::filesystem::path& checkpoint, Seconds closing, Seconds elapsed) {
  const Receipt::Commit commit = receipt.wait();
  console.result(merged(json_of(commit.info), {{"checkpoint", checkpoint.string()},
                                               {"skipped", false},
                                               {"starts_anchor", receipt.starts_anchor()},
                                               {"encode_seconds", receipt.encode_time()},
                                               {"upload_seconds", commit.upload},
                                               {"close_seconds", closing},
                                               {"seconds", elapsed}}),
                 {describe(commit.info, receipt.starts_anchor(), elapsed)});
}

// If the stream is left out after a pattern, the last checkpoint would be taken for it. That one
// may have no weights yet.
void refuse_checkpoint_as_stream(const std::vector<std::filesystem::path>& checkpoints,
                                 const std::string& location) {
  std::error_code absent;
  if (is_stream(location) || !std::filesystem::is_directory(location, absent)) return;
  const bool is_next_save = checkpoints.size() > 1 && checkpoint_step(location) &&
                            !fs::exists(fs::path(location) / kProbeKey, absent);
  if (!is_next_save && std::ranges::none_of(names_in(location), is_safetensors)) return;
  wrong_usage(
      fmt::format("{} is a checkpoint, and the last argument must be the stream", quote(location)));
}

class PublishCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "publish", "Add checkpoints to a stream, each as a patch against the version before");
    // CLI11 gives every word to the list, so the last is handed on.
    const auto take_words = [this, &app](std::vector<std::string> words) {
      if (words.size() > 1) {
        app.get_option("STREAM")->add_result(words.back());
        words.pop_back();
      }
      checkpoints_.assign(words.begin(), words.end());
    };
    app.add_option_function<std::vector<std::string>>(
           "CHECKPOINT", take_words, "A safetensors file or a folder; several go in step order")
        ->required();
    stream_.add_location(app, StreamArguments::kWritable);
    app.add_option("--base", options_.base,
                   "Build on hf://ORG/NAME, a checkpoint or STREAM@VERSION")
        ->type_name("MODEL");
    app.add_option("--dtype", "Cast the weights to bfloat16, float16 or float32")
        ->type_name("NAME")
        ->each([this](const std::string& name) {
          cast_.dtype = parse_cast_dtype(name);
          if (!cast_.dtype)
            throw CLI::ValidationError(
                fmt::format("expected bfloat16, float16 or float32, got '{}'", name));
        });
    app.add_option("--keep-dtype", cast_.keep,
                   "Do not cast the tensors with such names; repeatable")
        ->type_name("PATTERN")
        ->allow_extra_args(false)
        ->needs("--dtype");
    app.add_option("--step", version_.step,
                   "The trainer's step (default: the checkpoint's own, or the next)")
        ->type_name("N")
        ->transform(whole_number());
    app.add_option("--metadata", "Store this with the version; repeatable")
        ->type_name("KEY=VALUE")
        ->take_all()
        ->each([this](const std::string& text) { add_pair(version_.metadata, text); });
    add_codec_option(app, options_.codec);
    key_.add_to(app);
    add_sha256_flag(app, options_.sha256);
    app.add_option("--anchor-every", options_.anchor_every,
                   "Upload a full copy every K versions (default: by size)")
        ->type_name("K")
        ->transform(whole_number(1));
    app.add_flag("--anchor", version_.anchor,
                 "Upload a full copy of this version beside its patch");
    app.add_flag("--full", version_.full, "Upload a full copy that needs no base, and no patch");
    add_retention_options(app, retention_);
    app.add_flag("--gc", options_.collect_garbage,
                 "Delete what the retention policy no longer keeps");
    app.add_option("--state", options_.state,
                   "Keeps the mirror and writer id (default: the user's cache)")
        ->type_name("DIR");
    app.add_option("--spool", options_.spool, "Holds uploads that wait (default: the state folder)")
        ->type_name("DIR");
    app.add_flag("--takeover", options_.takeover,
                 "Replace another writer, even one that is running");
    app.add_flag("--single-writer", options_.single_writer,
                 "Accept a store that ignores conditional writes");
    add_metrics_option(app, options_.metrics);
    stream_.add_transfers(app);
    add_threads_option(app);
    app.footer(examples({
        {"Publish a checkpoint as the next version",
         "pulse publish run/checkpoint-2 s3://my-bucket/run"},
        {"Sign it, and delete the versions that are no longer kept",
         "pulse publish run/checkpoint-3 s3://my-bucket/run --key trainer.key --keep-versions 20 "
         "--gc"},
        {"Archive checkpoints (or run/checkpoint-*) in BF16, skipping those already there",
         "pulse publish run/checkpoint-1 run/checkpoint-2 s3://my-bucket/run-archive --dtype "
         "bfloat16"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    const Stopwatch watch;
    refuse_checkpoint_as_stream(checkpoints_, stream_.location());
    if (!cast_.keep.empty())
      check_kept_names(*Checkpoint::open(in_step_order(checkpoints_)[0].path, {})->layout(), cast_);
    const Stream stream = stream_.open();
    options_.key = key_.load();
    options_.retention =
        retention_with(retention_, PatientStream(stream, run.observer).stream(), run.cancel);
    const bool uses_cache = options_.state.empty();
    if (uses_cache) options_.state = default_state_folder(stream);
    options_.threads = run.threads;
    options_.observer = run.observer;

    version_.last = true;

    Publisher publisher(stream, options_);
    if (uses_cache) clear_old_states(stream);
    try {
      if (checkpoints_.size() > 1) return publish_several(publisher, console, run);
      const Receipt receipt =
          publisher.publish_checkpoint(checkpoints_[0], version_, run.cancel, cast_);
      const Stopwatch closing;
      close(publisher, receipt.info().version, run);
      print_published(console, receipt, checkpoints_[0], closing.elapsed(), watch.elapsed());
    } catch (const Error& error) {
      // Left to its destructor, the publisher would wait for its uploads.
      if (error.code() == Code::kCancelled) publisher.close(run.cancel);
      throw;
    }
  }

  void publish_several(Publisher& publisher, Console& console, const RunOptions& run) const {
    Stopwatch watch;
    uint64_t newest = 0;
    const auto print = [&](const ArchivedCheckpoint& done) {
      newest = std::max(newest, done.info.version);
      if (done.receipt) {
        print_published(console, *done.receipt, done.checkpoint, {}, watch.elapsed());
      } else {
        console.result(merged(json_of(done.info),
                              {{"checkpoint", done.checkpoint.string()}, {"skipped", true}}),
                       {fmt::format("skipped {}, which is version {} (step {})",
                                    done.checkpoint.string(), done.info.version, done.info.step)});
      }
      watch = {};
    };
    publisher.publish_checkpoints(checkpoints_, print, version_, run.cancel, cast_);
    close(publisher, newest, run);
  }

  // If closing fails, a script must be able to tell that the version was still published.
  static void close(Publisher& publisher, uint64_t version, const RunOptions& run) {
    try {
      publisher.close(run.cancel);
    } catch (const Error&) {
      run.observer.warn(
          fmt::format("version {} is published, but the work after it did not finish", version));
      throw;
    }
  }

  std::vector<std::filesystem::path> checkpoints_;
  Cast cast_;
  StreamArguments stream_;
  KeyArgument key_;
  GcOptions retention_;
  PublisherOptions options_;
  VersionOptions version_;
};

}  // namespace

std::unique_ptr<Command> make_publish() { return std::make_unique<PublishCommand>(); }

}  // namespace pulse::cli
