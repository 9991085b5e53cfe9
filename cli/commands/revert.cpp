#include "base/text.h"
#include "base_arguments.h"
#include "command.h"
#include "pulse/publisher.h"
#include "reports.h"
#include "stopwatch.h"

namespace pulse::cli {
namespace {

class RevertCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "revert", "Publish an earlier version's weights again, as the newest");
    stream_.add_location(app, StreamArguments::kWritable);
    app.add_option("VERSION", version_, "The version to go back to: its number, or a pin's name")
        ->required();
    key_.add_to(app);
    trust_.add_to(app);
    app.add_flag("--takeover", options_.takeover,
                 "Revert beside a running trainer, which then stops");
    app.add_flag("--single-writer", options_.single_writer,
                 "Accept a store that ignores conditional writes");
    add_base_seed_option(app, options_.seed);
    app.add_option("--spool", options_.spool, "Holds the weights meanwhile (default: $TMPDIR)")
        ->type_name("DIR");
    stream_.add_transfers(app);
    add_threads_option(app);
    app.footer(examples({
        {"Take every worker back to the weights of version 1",
         "pulse revert s3://my-bucket/run 1 --key trainer.key"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    const Stopwatch watch;
    Selector selector{parse_decimal(version_)};
    if (!selector.version) selector.pin = version_;
    options_.key = key_.load();
    options_.trust = trust_.load();
    const VersionInfo info = revert(stream_.open(), selector, options_, run);
    console.result(
        merged(json_of(info), {{"seconds", watch.elapsed()}}),
        {fmt::format("published version {} with the weights of version {} (step {}): {}, in {}",
                     info.version, info.reverts_to.value(), info.step, change_text(info),
                     time_text(watch.elapsed()))});
  }

  StreamArguments stream_;
  std::string version_;
  KeyArgument key_;
  TrustArguments trust_;
  RevertOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_revert() { return std::make_unique<RevertCommand>(); }

}  // namespace pulse::cli
