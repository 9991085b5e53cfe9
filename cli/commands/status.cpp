#include "command.h"
#include "status_report.h"
#include "stream/access.h"
#include "stream/timed_stream.h"

namespace pulse::cli {
namespace {

class StatusCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app =
        *program.add_subcommand("status", "Show the state of a stream and of its followers");
    stream_.add_location(app, "A stream, or a folder or bucket prefix that holds several");
    app.add_option("--reports", options_.reports,
                   "The followers' --report-to (default: the stream itself)")
        ->type_name("PLACE");
    app.add_flag("--watch", watching_, "Keep showing it until SIGINT or SIGTERM");
    app.add_option("--poll", "With --watch: the pause between looks (default 2)")
        ->type_name("SECONDS")
        ->needs("--watch")
        ->each([this](const std::string& text) { poll_ = parse_seconds(text); });
    trust_.add_to(app);
    stream_.add_transfers(app);
    app.footer(examples({
        {"Show a stream", "pulse status s3://my-bucket/run"},
        {"Watch it, with the followers that report to another bucket",
         "pulse status s3://my-bucket/run --reports s3://my-bucket/reports --watch"},
        {"List the streams in a bucket", "pulse status s3://my-bucket"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    options_.trust = trust_.load();
    options_.observer = run.observer;
    if (!watching_) return print(console, look(run));
    try {
      for (std::string last_error;; run.cancel.sleep(poll_)) {
        try {
          const std::vector<LocatedStatus> streams = look(run);
          console.start_screen();
          print(console, streams);
          last_error.clear();
        } catch (const Error& error) {
          if (!follower_retries(error.code(), !last_.empty())) throw;
          if (std::exchange(last_error, error.what()) != error.what())
            run.observer.warn(fmt::format("{}; still watching", error.what()));
        }
      }
    } catch (const Error& error) {
      if (error.code() != Code::kCancelled) throw;
    }
  }

  // Listing a stream or a prefix takes many requests, so --watch does that only now and then.
  std::vector<LocatedStatus> look(const RunOptions& run) {
    const auto now = std::chrono::steady_clock::now();
    options_.storage = last_.empty() || now - listed_ >= std::chrono::minutes(1);
    if (options_.storage) {
      last_ = list(run);
      listed_ = now;
      return last_;
    }
    try {
      for (LocatedStatus& stream : last_) {
        const std::optional<StreamStatus::Storage> storage = stream.status.storage;
        stream = read(stream.name, run);
        stream.status.storage = storage;
      }
    } catch (const Error&) {
      listed_ -= std::chrono::minutes(1);
      throw;
    }
    return last_;
  }

  std::vector<LocatedStatus> list(const RunOptions& run) const {
    try {
      return {read("", run)};
    } catch (const Error& absent) {
      if (absent.code() != Code::kNotFound) throw;
      std::vector<LocatedStatus> streams;
      for (const std::string& name : find_streams(stream_.open(), run.cancel)) {
        try {
          streams.push_back(read(name, run));
        } catch (const Error& error) {
          const Code code = error.code();
          if (!is_damage(error) && code != Code::kUntrusted && code != Code::kInvalidArgument)
            throw;
          run.observer.warn(fmt::format("{} is left out: {}", name, error.what()));
        }
      }
      if (streams.empty()) throw;
      return streams;
    }
  }

  [[nodiscard]] LocatedStatus read(const std::string& name, const RunOptions& run) const {
    std::string location = stream_.location();
    if (!name.empty()) location += (location.ends_with('/') ? "" : "/") + name;
    const Stream stream(location, stream_.transfers());
    return {stream.describe(), name,
            read_status(PatientStream(stream, run.observer).stream(), options_, run.cancel)};
  }

  static void print(Console& console, const std::vector<LocatedStatus>& streams) {
    if (streams[0].name.empty())
      return console.result(json_of(streams[0]), status_lines(streams[0]));
    const std::vector<std::string> table = streams_table(streams);
    for (size_t row = 0; row < streams.size(); ++row) {
      console.result(json_of(streams[row]),
                     row == 0 ? std::vector{table[0], table[1]} : std::vector{table[row + 1]});
    }
  }

  StreamArguments stream_;
  TrustArguments trust_;
  StatusOptions options_;
  bool watching_ = false;
  Seconds poll_{2};
  std::vector<LocatedStatus> last_;
  std::chrono::steady_clock::time_point listed_;
};

}  // namespace

std::unique_ptr<Command> make_status() { return std::make_unique<StatusCommand>(); }

}  // namespace pulse::cli
