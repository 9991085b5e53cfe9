#include "store/doctor.h"

#include "command.h"

namespace pulse::cli {
namespace {

Json finding_json(const Finding& finding) {
  return {{"check", finding.check},
          {"status", status_name(finding.status)},
          {"detail", finding.detail},
          {"remedy", null_if_empty(finding.remedy)},
          {"megabits_per_second", finding.megabits_per_second},
          {"latency_seconds", finding.latency}};
}

class DoctorCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "doctor", "Check a store's access, conditional writes and speed, and say what to fix");
    stream_.add_location(app, StreamArguments::kReadable);
    app.add_option("--public-url", options_.public_url,
                   "Also check the address at which workers read, such as a CDN's")
        ->type_name("URL");
    app.add_flag("--conformance", options_.conformance,
                 "Also test every rule of a store, with about 1,200 objects and 130 MiB");
    app.footer(examples({
        {"Check a bucket before a run", "pulse doctor s3://my-bucket/run"},
        {"Also check the CDN that workers read from",
         "pulse doctor s3://my-bucket/run --public-url https://cdn.example.com/run"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    options_.cancel = run.cancel;
    std::vector<Json> checks;
    std::vector<std::string> lines;
    std::vector<std::string> failed;
    for (const Finding& finding : doctor(stream_.location(), options_)) {
      checks.push_back(finding_json(finding));
      lines.push_back(
          fmt::format("{:9}{:20}{}", status_name(finding.status), finding.check, finding.detail));
      if (!finding.remedy.empty()) lines.push_back(fmt::format("{:29}fix: {}", "", finding.remedy));
      if (finding.status == Finding::Status::kFailed) failed.push_back(finding.check);
    }
    console.result({{"ok", failed.empty()}, {"checks", checks}}, lines);
    if (!failed.empty()) throw Error(Code::kUnavailable, "these checks failed: " + joined(failed));
  }

  StreamArguments stream_;
  DoctorOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_doctor() { return std::make_unique<DoctorCommand>(); }

}  // namespace pulse::cli
