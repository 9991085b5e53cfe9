#include "command.h"
#include "reports.h"

namespace pulse::cli {
namespace {

class ApplyCommand : public Command {
  Usage usage() override {
    return {.name = "apply",
            .summary = "Rebuild a checkpoint from an older one and patches",
            .computes = true,
            .parameters = {
                operand("OLD", "A safetensors file or a checkpoint folder", text_into(before_)),
                operands("PATCH", "One or more patches, oldest first", texts_into(patches_)),
                required(option("-o,--output", "NEW",
                                "The checkpoint to write, which may be OLD (required)",
                                text_into(after_))),
            }};
  }

  void run(Console& console, const RunOptions& run) override {
    const Stopwatch watch;
    const CheckpointInfo info = apply_files(before_, patches_, after_, run);
    console.result(json_of(info).add("patches", patches_.size()).add("seconds", watch.elapsed()),
                   {fmt::format("wrote {}: {}", after_, summary_text(info))});
  }

  std::string before_;
  std::vector<std::filesystem::path> patches_;
  std::string after_;
};

}  // namespace

std::unique_ptr<Command> make_apply() { return std::make_unique<ApplyCommand>(); }

}  // namespace pulse::cli
