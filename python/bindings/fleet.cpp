#include "pulse/fleet.h"

#include "base/bytes.h"
#include "monitor/follower_monitor.h"
#include "stream/timed_stream.h"
#include "topics.h"

namespace pulse::python {
namespace {

std::optional<double> seconds_of(std::optional<Seconds> duration) {
  return duration ? std::optional(duration->count()) : std::nullopt;
}

double seconds_of(UnixTime time) { return Seconds(time.time_since_epoch()).count(); }

Record copy_record(const CopyReport& report) {
  nb::dict record;
  record["newest"] = to_python(report.newest);
  record["versions"] = report.versions;
  record["anchors"] = report.anchors;
  record["pins"] = report.pins;
  record["repaired"] = report.repaired;
  record["deleted_objects"] = report.deleted_objects;
  record["bytes"] = report.bytes;
  record["lag_seconds"] =
      seconds_of(report.versions > 0 ? std::optional(report.lag) : std::nullopt);
  return nb::borrow<Record>(record);
}

nb::dict follower_record(const FollowerReport& follower) {
  const auto& error = follower.last_error;
  nb::dict record;
  record["name"] = follower.name;
  record["state"] = follower.state;
  record["channel"] = follower.channel.empty() ? std::nullopt : std::optional(follower.channel);
  record["version"] = follower.version;
  record["step"] = follower.step;
  record["lag_versions"] = follower.behind;
  record["lag_seconds"] = seconds_of(follower.lag);
  record["last_error"] = error ? std::optional(error->message) : std::nullopt;
  record["last_error_time"] = error ? std::optional(seconds_of(error->time)) : std::nullopt;
  record["time"] = seconds_of(follower.time);
  return record;
}

Record status_record(const Stream& stream, const std::vector<Path>& trust,
                     const std::string& reports) {
  const StreamStatus status = run(0, [&](const RunOptions& options) {
    return read_status(PatientStream(stream, options.observer).stream(),
                       {to_trust(trust), reports, true, options.observer}, options.cancel);
  });
  const auto& storage = status.storage;
  nb::list followers;
  for (const FollowerReport& follower : status.followers)
    followers.append(follower_record(follower));
  nb::dict record;
  record["newest"] = to_python(status.newest);
  record["age_seconds"] = status.age.count();
  record["interval_seconds"] = seconds_of(status.interval);
  record["patch_bytes"] = status.patch_bytes;
  record["share_changed"] = status.share_changed;
  record["anchor_version"] = status.anchor_version;
  record["anchor_bytes"] = status.anchor_bytes;
  record["anchors"] = storage ? std::optional(storage->anchors) : std::nullopt;
  record["stored_bytes"] = storage ? std::optional(storage->bytes) : std::nullopt;
  record["stored_objects"] = storage ? std::optional(storage->objects) : std::nullopt;
  record["oldest_kept"] = status.oldest_kept;
  record["pins"] = status.pins;
  record["writer"] = writer_name(status.writer);
  record["is_replica"] = status.is_replica;
  record["source_version"] = status.source_version;
  record["followers"] = followers;
  return nb::borrow<Record>(record);
}

class OpenCopier {
 public:
  OpenCopier(Stream source, Stream replica, const ReaderOptions& reader,
             std::vector<std::string> pins, bool takeover, bool repair)
      : source_(std::move(source)), replica_(std::move(replica)), options_{reader.trust,
                                                                           std::move(pins),
                                                                           takeover,
                                                                           repair,
                                                                           reader.threads,
                                                                           reader.observer,
                                                                           reader.reporting} {}

  [[nodiscard]] Record copy(const Token& token) const {
    return copy_record(interruptible(token, [&] {
      return copy_stream(PatientStream(source_, options_.observer).stream(),
                         PatientStream(replica_, options_.observer).stream(), options_,
                         token.get());
    }));
  }

  void run(double poll, const nb::typed<nb::callable, void(Record)>& on_change,
           const Token& token) const {
    const auto tell = [&](const CopyReport& report) {
      call_python([&] { on_change(copy_record(report)); });
    };
    interruptible(token, [&] {
      keep_copying(source_, replica_, options_, Seconds(poll), tell, token.get());
    });
  }

 private:
  Stream source_;
  Stream replica_;
  CopyOptions options_;
};

// The identity of a version, as far as reports and metrics show it.
using VersionTuple = std::tuple<std::string, uint64_t, uint64_t, double>;

VersionInfo to_version(const VersionTuple& fields) {
  const auto& [stream_id, version, step, time] = fields;
  return {stream_id, version, step,
          UnixTime(std::chrono::round<UnixTime::duration>(Seconds(time)))};
}

// For a follower whose loop is in Python. Calls after `free` do nothing.
class OpenMonitor {
 public:
  OpenMonitor(const Stream& stream, const ReaderOptions& options, const std::string& job)
      : monitor_(make_owned<FollowerMonitor>(stream, options, job)) {}

  void follows(const std::string& channel) const {
    if (monitor_) monitor_->follows(channel);
  }
  void checked(std::optional<uint64_t> newest) const {
    if (monitor_) monitor_->checked(newest);
  }
  void failed(const std::string& code, const nb::bytes& message) const {
    if (monitor_) monitor_->failed(code, std::string(text_of(view_of(message))));
  }
  void received(const VersionTuple& version, uint64_t bytes, double seconds) const {
    if (!monitor_) return;
    monitor_->received(
        {.info = to_version(version), .downloaded_bytes = bytes, .download = Seconds(seconds)});
  }
  void serves(const std::optional<VersionTuple>& version) const {
    if (monitor_) monitor_->serves(version ? std::optional(to_version(*version)) : std::nullopt);
  }
  void free() { monitor_.reset(); }

 private:
  Owned<FollowerMonitor> monitor_;
};

}  // namespace

void bind_fleet(nb::module_& module) {
  module.def("read_status", status_record, "stream"_a, "trust"_a, "reports"_a);
  nb::class_<OpenCopier>(module, "Copier")
      .def(nb::init<Stream, Stream, const ReaderOptions&, std::vector<std::string>, bool, bool>(),
           "source"_a, "replica"_a, "reader"_a, "pins"_a, "takeover"_a, "repair"_a)
      .def("copy", &OpenCopier::copy, "cancel"_a)
      .def("run", &OpenCopier::run, "poll"_a, "on_change"_a, "cancel"_a);
  nb::class_<OpenMonitor>(module, "FollowerMonitor")
      .def(nb::init<const Stream&, const ReaderOptions&, const std::string&>(), "stream"_a,
           "options"_a, "job"_a, WithoutGil())
      .def("follows", &OpenMonitor::follows, "channel"_a)
      .def("checked", &OpenMonitor::checked, "newest"_a.none())
      .def("failed", &OpenMonitor::failed, "code"_a, "message"_a)
      .def("received", &OpenMonitor::received, "version"_a, "bytes"_a, "seconds"_a)
      .def("serves", &OpenMonitor::serves, "version"_a.none())
      .def("free", &OpenMonitor::free);
}

}  // namespace pulse::python
