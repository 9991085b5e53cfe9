#include "store/doctor.h"

#include "command.h"
#include "stream_arguments.h"

namespace pulse::cli {
namespace {

JsonObject finding_json(const Finding& finding) {
  return JsonObject()
      .add("check", finding.check)
      .add("status", status_name(finding.status))
      .add("detail", finding.detail)
      .add_or_null("remedy", finding.remedy)
      .add("megabits_per_second", finding.megabits_per_second)
      .add("latency_seconds", finding.latency);
}

class DoctorCommand : public Command {
  Usage usage() override {
    return {.name = "doctor",
            .summary = "Check a store's access, conditional writes and speed, and say what to fix",
            .parameters = {
                stream_.location(),
                option("--public-url", "URL",
                       "Also check the address at which workers read, such as a CDN's",
                       text_into(options_.public_url)),
            }};
  }

  void run(Console& console, const RunOptions& run) override {
    options_.cancel = run.cancel;
    std::vector<JsonObject> checks;
    std::vector<std::string> lines;
    std::vector<std::string> failed;
    for (const Finding& finding : doctor(stream_.given(), options_)) {
      checks.push_back(finding_json(finding));
      lines.push_back(
          fmt::format("{:9}{:20}{}", status_name(finding.status), finding.check, finding.detail));
      if (!finding.remedy.empty()) lines.push_back(fmt::format("{:29}fix: {}", "", finding.remedy));
      if (finding.status == Finding::Status::kFailed) failed.push_back(finding.check);
    }
    console.result(JsonObject().add("ok", failed.empty()).add("checks", checks), lines);
    if (!failed.empty()) throw Error(Code::kUnavailable, "these checks failed: " + joined(failed));
  }

  StreamArguments stream_;
  DoctorOptions options_;
};

}  // namespace

std::unique_ptr<Command> make_doctor() { return std::make_unique<DoctorCommand>(); }

}  // namespace pulse::cli
