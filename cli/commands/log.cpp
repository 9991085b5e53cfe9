#include "command.h"
#include "reports.h"
#include "stream/timed_stream.h"

namespace pulse::cli {
namespace {

constexpr const char* kRow = "{:>7} {:>8}  {:20}  {:>7}  {:>7}  {:12}  {}";
constexpr size_t kShortHex = 12;

std::string notes_on(const LogEntry& entry) {
  const VersionInfo& info = entry.info;
  std::vector<std::string> notes;
  if (info.full) notes.emplace_back(info.on_base ? "on base" : "full");
  if (entry.anchor_bytes && !info.full)
    notes.push_back("anchor " + size_text(*entry.anchor_bytes) +
                    (entry.anchor_on_base ? " on base" : ""));
  if (info.reverts_to) notes.push_back(fmt::format("reverts to {}", *info.reverts_to));
  if (const auto& counts = info.non_finite;
      counts && (counts->turned != 0 || counts->has_diverged()))
    notes.push_back(fmt::format("NaN or infinite: {} ({} new)", counts->held, counts->turned));
  if (entry.retired) notes.emplace_back("retired");
  if (!info.signer.empty()) notes.push_back("key " + info.signer.substr(0, kShortHex));
  for (const std::string& name : entry.pins) notes.push_back("pin " + name);
  for (const auto& [key, value] : info.metadata) notes.push_back(key + "=" + value);
  return joined(notes);
}

std::vector<std::string> describe(const LogEntry& entry, bool first) {
  const VersionInfo& info = entry.info;
  std::vector<std::string> lines;
  if (first) {
    lines.push_back("stream " + info.stream_id +
                    (info.base.empty() ? "" : ", built on " + info.base));
    lines.push_back(
        fmt::format(kRow, "VERSION", "STEP", "TIME", "CHANGED", "SIZE", "DIGEST", "NOTES"));
  }
  lines.push_back(
      fmt::format(kRow, info.version, info.step, utc_text(info.time.time_since_epoch().count()),
                  info.full && !info.on_base ? "-" : percent_text(info.counts.share_changed()),
                  size_text(info.bytes), info.digest.substr(0, kShortHex), notes_on(entry)));
  return lines;
}

class LogCommand : public Command {
  CLI::App& declare(CLI::App& program) override {
    CLI::App& app = *program.add_subcommand("log", "List a stream's versions, oldest first");
    stream_.add_location(app, StreamArguments::kReadable);
    app.add_option("-n,--last", last_, "Only the newest N")
        ->type_name("N")
        ->transform(whole_number(1));
    trust_.add_to(app);
    stream_.add_transfers(app);
    app.footer(examples({
        {"List the ten newest versions", "pulse log s3://my-bucket/run -n 10"},
        {"Print every version as a line of JSON", "pulse log s3://my-bucket/run --json"},
    }));
    return app;
  }

  void run(Console& console, const RunOptions& run) override {
    bool first = true;
    const auto print = [&](const LogEntry& entry) {
      console.result(merged(json_of(entry.info), {{"anchor_bytes", entry.anchor_bytes},
                                                  {"anchor_on_base", entry.anchor_on_base},
                                                  {"pins", entry.pins},
                                                  {"retired", entry.retired}}),
                     describe(entry, first));
      first = false;
    };
    read_log(PatientStream(stream_.open(), run.observer).stream(), trust_.load(), last_, print,
             run);
  }

  StreamArguments stream_;
  TrustArguments trust_;
  std::optional<uint64_t> last_;
};

}  // namespace

std::unique_ptr<Command> make_log() { return std::make_unique<LogCommand>(); }

}  // namespace pulse::cli
