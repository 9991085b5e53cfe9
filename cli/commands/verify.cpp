#include "base_arguments.h"
#include "command.h"
#include "reports.h"
#include "stream/access.h"
#include "stream/timed_stream.h"

namespace pulse::cli {
namespace {

void report(Console& console, const StreamCheck& check) {
  const bool sound = check.problems.empty();
  std::vector<std::string> lines;
  for (const std::string& problem : check.problems) lines.push_back("problem: " + problem);
  lines.push_back(fmt::format(
      "stream {} is {}: {}, {} restored, {} retired, {}, {} read", check.stream_id,
      sound ? "sound" : "damaged", count_text(check.versions, "version"), check.restored,
      check.retired, count_text(check.anchors, "good anchor"), size_text(check.downloaded_bytes)));
  console.result({{"kind", "stream"},
                  {"ok", sound},
                  {"stream_id", check.stream_id},
                  {"versions", check.versions},
                  {"restored", check.restored},
                  {"retired", check.retired},
                  {"anchors", check.anchors},
                  {"downloaded_bytes", check.downloaded_bytes},
                  {"problems", check.problems}},
                 lines);
  if (sound) return;
  throw Error(Code::kCorrupt,
              fmt::format("the stream has {}; the first: {}",
                          count_text(check.problems.size(), "problem"), check.problems[0]));
}

void report(Console& console, const CheckpointCheck& check) {
  const std::string verdict = check.version ? fmt::format("version {} is intact", *check.version)
                                            : "well-formed checkpoint";
  console.result(merged(json_of(check.info),
                        {{"kind", "checkpoint"}, {"ok", true}, {"version", check.version}}),
                 {fmt::format("{}: {}", verdict, summary_text(check.info))});
}

class VerifyCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app =
        *program.add_subcommand("verify", "Check every byte of a stream or a checkpoint");
    target_.add_location(app, "A stream, a pulled folder or any checkpoint", "TARGET");
    trust_.add_to(app);
    add_base_seed_option(app, seed_);
    target_.add_transfers(app);
    add_threads_option(app);
    app.footer(examples({
        {"Check that every version can be restored, and that the trainer signed it",
         "pulse verify s3://my-bucket/run --trust trainer.key.pub"},
        {"Check that a pulled folder is unchanged", "pulse verify model"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    if (is_stream(target_.location())) {
      const PatientStream patient(target_.open(), run.observer);
      return report(console, verify_stream(patient.stream(), trust_.load(), run, seed_));
    }
    if (trust_.given() && std::filesystem::exists(target_.location())) {
      wrong_usage(fmt::format("--trust and --stream-id check a stream, and '{}' is not one",
                              target_.location()));
    }
    report(console, verify_checkpoint(target_.location(), run));
  }

  StreamArguments target_;
  TrustArguments trust_;
  std::filesystem::path seed_;
};

}  // namespace

std::unique_ptr<Command> make_verify() { return std::make_unique<VerifyCommand>(); }

}  // namespace pulse::cli
