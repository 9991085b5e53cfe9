#include "command.h"
#include "pulse/fleet.h"
#include "stream/timed_stream.h"

namespace pulse::cli {
namespace {

Json copy_json(const CopyReport& report) {
  return {{"version", report.newest.version},
          {"step", report.newest.step},
          {"stream_id", report.newest.stream_id},
          {"versions", report.versions},
          {"anchors", report.anchors},
          {"pins", report.pins},
          {"repaired", report.repaired},
          {"deleted_objects", report.deleted_objects},
          {"bytes", report.bytes},
          {"lag_seconds", report.versions > 0 ? Json(report.lag) : Json()}};
}

std::string describe(const CopyReport& report, bool following) {
  std::vector<std::string> parts;
  if (report.versions > 0) parts.push_back(count_text(report.versions, "version"));
  if (report.anchors > 0) parts.push_back(count_text(report.anchors, "anchor"));
  for (const std::string& name : report.pins) parts.push_back("pin " + name);
  if (report.repaired > 0) parts.push_back(fmt::format("{} repaired", report.repaired));
  if (report.bytes > 0) parts.push_back(size_text(report.bytes) + " copied");
  if (report.deleted_objects > 0)
    parts.push_back(count_text(report.deleted_objects, "object") + " deleted");
  if (following && report.versions > 0) parts.push_back("lag " + time_text(report.lag));
  return fmt::format("the replica is at version {} (step {}): {}", report.newest.version,
                     report.newest.step, parts.empty() ? "nothing to copy" : joined(parts));
}

class CopyCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app =
        *program.add_subcommand("copy", "Keep an exact replica of a stream, once or for ever");
    source_.add_location(app, StreamArguments::kReadable, "FROM");
    replica_.add_location(app, StreamArguments::kWritable, "TO");
    add_follow_options(app, following_, poll_, "Keep copying until SIGINT or SIGTERM");
    source_.add_fallbacks(app);
    trust_.add_to(app);
    app.add_option("--pin", options_.pins, "A pin to copy, if FROM cannot be listed; repeatable")
        ->type_name("NAME")
        ->allow_extra_args(false);
    app.add_flag("--repair", options_.repair, "Read the replica back, and replace what is damaged");
    app.add_flag("--takeover", options_.takeover,
                 "Make TO a replica, although it holds the stream as an original");
    add_reporting_options(app, options_.reporting);
    source_.add_transfers(app);
    add_threads_option(app);
    app.footer(examples({
        {"Copy a stream to a folder", "pulse copy s3://my-bucket/run replica"},
        {"Keep a relay that a web server gives to the cluster",
         "pulse copy s3://my-bucket/run www/run --follow"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    options_.trust = trust_.load();
    options_.threads = run.threads;
    options_.observer = run.observer;
    const Stream source = source_.open(run.observer);
    const auto print = [&](const CopyReport& report) {
      console.result(copy_json(report), {describe(report, following_)});
    };
    if (following_)
      return keep_copying(source, replica_.open(), options_, poll_, print, run.cancel);
    print(copy_stream(PatientStream(source, run.observer).stream(),
                      PatientStream(replica_.open(), run.observer).stream(), options_, run.cancel));
  }

  StreamArguments source_;
  StreamArguments replica_;
  TrustArguments trust_;
  CopyOptions options_;
  bool following_ = false;
  Seconds poll_{0.25};
};

}  // namespace

std::unique_ptr<Command> make_copy() { return std::make_unique<CopyCommand>(); }

}  // namespace pulse::cli
