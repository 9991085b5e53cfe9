#include "stream/timed_stream.h"
#include "topics.h"

namespace pulse::python {
namespace {

// Calls `work(Stream, RunOptions)` interruptibly, as a one-shot command.
template <typename Work>
auto run_patiently(const Stream& stream, const Work& work) {
  return run(0, [&](const RunOptions& options) {
    return work(PatientStream(stream, options.observer).stream(), options);
  });
}

// Each version, and the size of its anchor.
using LogPair = std::pair<Record, std::optional<uint64_t>>;

std::vector<LogPair> list_versions(const Stream& stream, const std::vector<Path>& trust,
                                   std::optional<uint64_t> last) {
  std::vector<LogEntry> entries;
  run_patiently(stream, [&](const Stream& patient, const RunOptions& options) {
    const auto keep = [&](const LogEntry& entry) { entries.push_back(entry); };
    read_log(patient, to_trust(trust), last, keep, options);
  });
  std::vector<LogPair> pairs;
  pairs.reserve(entries.size());
  for (const LogEntry& entry : entries)
    pairs.emplace_back(to_python(entry.info), entry.anchor_bytes);
  return pairs;
}

Record collect(const Stream& stream, const std::optional<RetentionPair>& retention, bool dry_run) {
  GcOptions gc{.dry_run = dry_run};
  if (retention) {
    gc.keep_versions = retention->first;
    gc.keep_all_versions = !retention->first;
    gc.keep_anchors = retention->second;
  }
  const GcReport report =
      run_patiently(stream, [&](const Stream& patient, const RunOptions& options) {
        return collect_garbage(patient, gc, options);
      });
  nb::dict record;
  record["newest_version"] = report.newest_version;
  record["patches"] = report.patches;
  record["anchors"] = report.anchors;
  record["objects"] = report.objects;
  record["bytes"] = report.bytes;
  record["damaged_anchors"] = report.damaged_anchors;
  return nb::borrow<Record>(record);
}

void pin_version(const Stream& stream, uint64_t version, const std::string& name,
                 const std::optional<Path>& key, bool move) {
  run_patiently(stream, [&](const Stream& patient, const RunOptions& options) {
    if (move) {
      move_pin(patient, version, name, to_key(key), options.cancel);
    } else {
      pin(patient, version, name, to_key(key), options.cancel);
    }
  });
}

void unpin_name(const Stream& stream, const std::string& name) {
  run_patiently(stream, [&](const Stream& patient, const RunOptions& options) {
    unpin(patient, name, options.cancel);
  });
}

}  // namespace

void bind_streams(nb::module_& module) {
  nb::class_<Stream>(module, "Stream")
      .def(nb::init<const std::string&, unsigned>(), "location"_a, "transfers"_a = 8)
      .def_static(
          "of_replicas",
          [](const std::vector<Stream>& places) {
            return Stream::of_replicas(places, logging_observer());
          },
          "places"_a);
  module.def(
      "keygen", [](const Path& file) { SigningKey::generate().save(file); }, "file"_a,
      WithoutGil());
  module.def("read_log", list_versions, "stream"_a, "trust"_a, "last"_a.none());
  module.def("collect_garbage", collect, "stream"_a, "retention"_a.none(), "dry_run"_a);
  module.def("pin", pin_version, "stream"_a, "version"_a, "name"_a, "key"_a.none(), "move"_a);
  module.def("unpin", unpin_name, "stream"_a, "name"_a);
}

}  // namespace pulse::python
