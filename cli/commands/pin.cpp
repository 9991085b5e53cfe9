#include "command.h"
#include "stream/timed_stream.h"

namespace pulse::cli {
namespace {

class PinCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand("pin", "Name a version, and keep it restorable");
    stream_.add_location(app, StreamArguments::kWritable);
    app.add_option("VERSION", version_, "The version to keep")
        ->required()
        ->transform(whole_number());
    app.add_option("NAME", name_, "Letters, digits, dots, dashes and underscores")->required();
    app.add_flag("--move", moves_, "If the name is in use, move it to this version in one step");
    key_.add_to(app);
    app.footer(examples({
        {"Keep version 1", "pulse pin s3://my-bucket/run 1 baseline"},
        {"Get it back by its name", "pulse pull s3://my-bucket/run model --pin baseline"},
        {"Send the followers of prod to version 1", "pulse pin s3://my-bucket/run 1 prod --move"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    const std::optional<SigningKey> key = key_.load();
    const PatientStream patient(stream_.open(), run.observer);
    Json json{{"name", name_}, {"version", version_}, {"signed", key.has_value()}};
    std::string line = fmt::format("pinned version {} as {}", version_, name_);
    if (moves_) {
      const std::optional<uint64_t> from =
          move_pin(patient.stream(), version_, name_, key, run.cancel);
      json["moved_from"] = from;
      if (from) line = fmt::format("moved {} from version {} to {}", name_, *from, version_);
    } else {
      pin(patient.stream(), version_, name_, key, run.cancel);
    }
    console.result(json, {line});
  }

  StreamArguments stream_;
  uint64_t version_ = 0;
  std::string name_;
  bool moves_ = false;
  KeyArgument key_;
};

}  // namespace

std::unique_ptr<Command> make_pin() { return std::make_unique<PinCommand>(); }

}  // namespace pulse::cli
