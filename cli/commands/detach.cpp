#include "base_arguments.h"
#include "command.h"
#include "pulse/publisher.h"

namespace pulse::cli {
namespace {

class DetachCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand(
        "detach", "Copy a stream's base model into it, so that it stands alone");
    stream_.add_location(app, StreamArguments::kWritable);
    add_base_seed_option(app, seed_);
    stream_.add_transfers(app);
    add_threads_option(app);
    app.footer(examples({
        {"Make every version restorable from the stream alone", "pulse detach s3://my-bucket/run"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    const Detached done = detach(stream_.open(), seed_, run);
    console.result({{"base", null_if_empty(done.base)}, {"uploaded_bytes", done.uploaded_bytes}},
                   {done.uploaded_bytes == 0
                        ? "the stream already stands alone"
                        : fmt::format("the stream now stands alone, with a copy of {} in {}",
                                      done.base, size_text(done.uploaded_bytes))});
  }

  StreamArguments stream_;
  std::filesystem::path seed_;
};

}  // namespace

std::unique_ptr<Command> make_detach() { return std::make_unique<DetachCommand>(); }

}  // namespace pulse::cli
