#include "command.h"
#include "follow/follow.h"
#include "receive/seed.h"

namespace pulse::cli {
namespace {

Json delivery_json(const Delivery& delivery) {
  const Arrival& arrival = delivery.arrival;
  const VersionInfo& info = arrival.info;
  return {{"version", info.version},
          {"step", info.step},
          {"downloaded_bytes", arrival.downloaded_bytes},
          {"dense_bytes", info.counts.dense_bytes},
          {"changed", info.counts.changed},
          {"share_changed", info.counts.share_changed()},
          {"anchor", arrival.anchor},
          {"patches", arrival.patches},
          {"from_seed", arrival.from_seed},
          {"repaired", arrival.repaired},
          {"plan_seconds", arrival.plan},
          {"download_seconds", arrival.download},
          {"apply_seconds", arrival.apply},
          {"commit_seconds", arrival.commit},
          {"exec_seconds", delivery.command},
          {"lag_seconds", arrival.lag},
          {"stream_id", info.stream_id},
          {"digest", info.digest},
          {"metadata", info.metadata}};
}

std::string route_text(const Arrival& arrival) {
  std::vector<std::string> parts;
  if (arrival.repaired) parts.emplace_back("repaired");
  if (arrival.from_seed) parts.emplace_back("from the seed");
  if (arrival.anchor) parts.push_back(fmt::format("from anchor {}", *arrival.anchor));
  if (arrival.patches > 0) parts.push_back(count_text(arrival.patches, "patch"));
  return parts.empty() ? "already there" : joined(parts);
}

std::string describe(const Delivery& delivery, bool following) {
  const Arrival& arrival = delivery.arrival;
  const Seconds elapsed = arrival.plan + std::max(arrival.download, arrival.apply) + arrival.commit;
  std::string line = fmt::format("version {} (step {}): {}, {} downloaded, in {}",
                                 arrival.info.version, arrival.info.step, route_text(arrival),
                                 size_text(arrival.downloaded_bytes), time_text(elapsed));
  if (following) line += ", lag " + time_text(arrival.lag);
  return line;
}

class PullCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "pull", "Bring a folder to a version of a stream, once or for ever");
    stream_.add_location(app, StreamArguments::kReadable);
    app.add_option("DIR", folder_, "The folder to write; other files in it are kept")->required();
    Selector& selector = delivery_.selector;
    CLI::Option* version =
        app.add_option("--version", selector.version, "This version (default: the newest)")
            ->type_name("N")
            ->transform(whole_number());
    CLI::Option* step = app.add_option("--step", selector.step, "The newest version with this step")
                            ->type_name("N")
                            ->transform(whole_number())
                            ->excludes(version);
    app.add_option("--pin", selector.pin, "The version pinned under this name, wherever it moves")
        ->type_name("NAME")
        ->excludes(version, step);
    app.add_flag("--skip-non-finite", delivery_.reader.skip_non_finite,
                 "Pass over versions that have NaN or infinite weights");
    stream_.add_fallbacks(app);
    trust_.add_to(app);
    app.add_option("--seed", delivery_.reader.seed,
                   "The base model or some version: a checkpoint or hf://ORG/NAME")
        ->type_name("CHECKPOINT");
    app.add_flag("--accept-new-stream", delivery_.reader.accept_new_stream,
                 "Start again if the stream was recreated or rolled back");
    add_follow_options(app, following_, follow_.poll, "Keep pulling until SIGINT or SIGTERM");
    app.add_option("--until", follow_.until, "With --follow: exit at version N or later")
        ->type_name("N")
        ->needs("--follow")
        ->transform(whole_number());
    app.add_option("--exec", delivery_.command,
                   "Run after each version, with $PULSE_VERSION, $PULSE_STEP, $PULSE_PATH")
        ->type_name("COMMAND");
    app.add_option("--exec-timeout", "End a command that takes longer, as a failure (default 600)")
        ->type_name("SECONDS")
        ->needs("--exec")
        ->each(
            [this](const std::string& text) { delivery_.command_timeout = parse_seconds(text); });
    app.add_option("--status-file", delivery_.status_file, "Keep JSON for a readiness probe here")
        ->type_name("FILE");
    add_reporting_options(app, delivery_.reader.reporting);
    stream_.add_transfers(app);
    add_threads_option(app);
    app.footer(examples({
        {"Get the newest version", "pulse pull s3://my-bucket/run model"},
        {"Get version 1, and only if the trainer signed it",
         "pulse pull s3://my-bucket/run model --version 1 --trust trainer.key.pub"},
        {"Stay at the newest version, and run a script after each one",
         "pulse pull s3://my-bucket/run model --follow --exec ./reload.sh"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    check_arguments();
    delivery_.reader.trust = trust_.load();
    delivery_.reader.threads = run.threads;
    delivery_.reader.observer = run.observer;
    try {
      pull(console, run.cancel);
    } catch (const Error& error) {
      if (error.code() != Code::kStreamReplaced) throw;
      throw Error(error.code(),
                  fmt::format("{}; if that is intended, add --accept-new-stream", error.what()));
    }
  }

  void pull(Console& console, const Cancel& cancel) const {
    const auto print = [&](const Delivery& delivery) {
      console.result(delivery_json(delivery), {describe(delivery, following_)});
    };
    const Stream stream = stream_.open(delivery_.reader.observer);
    if (!following_) return print(deliver(stream, folder_, delivery_, cancel));

    FollowOptions options = follow_;
    options.on_delivery = print;
    follow(stream, folder_, delivery_, options, cancel);
  }

  void check_arguments() const {
    const std::optional<uint64_t>& version = delivery_.selector.version;
    if (version && follow_.until > version) wrong_usage("--until can never pass --version");
    // Checked here, because --follow would wait for ever for a mistyped seed to appear.
    check_seed_exists(delivery_.reader.seed);
  }

  StreamArguments stream_;
  std::filesystem::path folder_;
  TrustArguments trust_;
  DeliveryOptions delivery_;
  bool following_ = false;
  FollowOptions follow_;
};

}  // namespace

std::unique_ptr<Command> make_pull() { return std::make_unique<PullCommand>(); }

}  // namespace pulse::cli
