#include "host/service.h"

#include <poll.h>
#include <sys/socket.h>

#include <fstream>
#include <thread>

#include "base/fail.h"
#include "host/connection.h"
#include "host/shared_version.h"

namespace pulse::host {
namespace {

using Kind = Update::Change;
using StagedVersion = SharedVersion::Staged;

// Answers one rank, on a thread of its own.
class RankSession {
 public:
  RankSession(File socket, SharedVersion& shared, unsigned threads)
      : connection_(std::move(socket)),
        shared_(shared),
        rank_(shared.join()),
        run_{threads},
        thread_([this] { answer_all(); }) {}
  RankSession(const RankSession&) = delete;
  RankSession& operator=(const RankSession&) = delete;
  ~RankSession() {
    stop();
    thread_.join();
  }

  void stop() const {
    run_.cancel.cancel();
    connection_.close();
  }
  [[nodiscard]] bool is_connected() const { return connection_.is_open(); }
  [[nodiscard]] bool has_ended() const { return ended_; }
  [[nodiscard]] bool may_come_back() const { return may_come_back_; }

 private:
  void answer_all() {
    try {
      while (true) answer_or_report(connection_.receive());
    } catch (const std::exception&) {
      // The rank has gone, or will see that this has.
      connection_.close();
    }
    shared_.leave(rank_);
    ended_ = true;
  }

  void answer_or_report(const Bytes& request) {
    try {
      ByteReader in(request, "a rank's request");
      answer(in.fixed<Call>(), in);
    } catch (const Error& error) {
      shared_.release(rank_);
      const bool is_outage = dynamic_cast<const Retrier::OutOfTime*>(&error) != nullptr;
      connection_.send_error(is_outage ? Error(Code::kUnavailable, error.what()) : error);
    }
  }

  void answer(Call call, ByteReader& in) {
    switch (call) {
      case Call::kDescribe: {
        const std::optional<Description> found =
            shared_.describe(in.fixed<uint64_t>(), run_.cancel);
        return connection_.send(found ? found->encode() : Bytes());
      }
      case Call::kWant:
        wish_ = Wish::decode(in);
        shared_.want(rank_, std::move(wish_.names));
        return connection_.send({});
      case Call::kStage:
        return stage(in.fixed<StageRequest>());
      case Call::kChanges:
        return send_changes(read_all<size_t>(in));
      case Call::kRead:
        return send_bytes(in.fixed<Range>());
      case Call::kRenew: {
        const bool is_there = shared_.hold(rank_) != nullptr;
        if (is_there) shared_.let_expire(rank_);
        return send_flag(is_there);
      }
      case Call::kHold:
        return send_flag(shared_.hold(rank_) != nullptr);
      case Call::kRelease:
        return send_flag(shared_.release(rank_));
      case Call::kLeave:
        may_come_back_ = false;
        return connection_.send({});
    }
    fail(Code::kUnsupported, "a rank made a call that this service does not know");
  }

  void send_flag(bool flag) const { connection_.send(Bytes{static_cast<uint8_t>(flag)}); }

  const StagedVersion& hold() {
    const StagedVersion* staged = shared_.hold(rank_);
    if (staged == nullptr || staged->tensors_digest != wish_.tensors_digest) {
      fail(Code::kIo, "the host has moved on to another version");
    }
    return *staged;
  }

  void stage(const StageRequest& request) {
    const StagedVersion* staged = shared_.stage(rank_, request, run_.cancel);
    if (staged == nullptr) return connection_.send({});
    Grant grant;
    grant.facts = {.version = staged->id(),
                   .fits = staged->tensors_digest == wish_.tensors_digest,
                   .is_whole = request.held != staged->id() && !staged->builds_on(request.held),
                   .has_mirror = staged->mirror != nullptr};
    grant.arrival = staged->update.arrival();
    grant.warnings = staged->warnings;
    std::vector<const File*> files;
    if (grant.facts.fits) {
      for (const Slice& slice : wish_.slices) {
        grant.kinds.push_back(grant.facts.is_whole           ? Kind::kWhole
                              : request.held == staged->id() ? Kind::kNone
                                                             : staged->changes->kind(slice.tensor));
      }
      if (staged->mirror != nullptr) files = describe_mirror(*staged, grant);
      if (const auto& listed = staged->update.impl().listed_crcs) grant.crcs = *listed;
    }
    grant.facts.files = files.size();
    connection_.send(grant.encode());
    for (const File* file : files) connection_.send({}, file);
    shared_.let_expire(rank_);
  }

  // Fills in the slices' places and CRCs, and returns the files that the places refer to.
  std::vector<const File*> describe_mirror(const StagedVersion& staged, Grant& grant) const {
    std::vector<const File*> files;
    std::vector<Range> parts;  // Of tensors. A whole one has its CRC already.
    const Layout& layout = staged.decoded().layout();
    for (const Slice& slice : wish_.slices) {
      const Mirror::Slot& slot = staged.mirror->slots().at(layout.tensors()[slice.tensor].name);
      const size_t file = std::ranges::find(files, slot.file()) - files.begin();
      if (file == files.size()) files.push_back(slot.file());
      grant.places.push_back({file, slot.offset});
      if (slice.bytes() < slot.size()) parts.push_back({grant.crcs.size(), 0, slice.bytes()});
      grant.crcs.push_back(slot.crc);
    }
    const SlicedTensors sliced(*staged.decoded().weights, wish_.slices);
    const std::vector<uint64_t> crcs = read_range_crcs(sliced, parts, grant.crcs.size(), run_);
    for (const Range& part : parts) grant.crcs[part.tensor] = crcs[part.tensor];
    return files;
  }

  void send_changes(const std::vector<size_t>& slices) {
    const StagedVersion& staged = hold();
    const PackedChanges& changes = staged.changes.value();
    std::vector<Range> ranges;
    for (const size_t slice : slices) {
      const Slice& found = wish_.slices.at(slice);
      const bool is_sparse = changes.kind(found.tensor) == Kind::kSparse;
      ranges.push_back({ranges.size(), 0, is_sparse ? found.bytes() : 0});
    }
    std::mutex sending;
    for_each_piece(ranges, kBatchBytes, run_, "", [&](unsigned, const Range& part) {
      const Slice& slice = wish_.slices[slices[part.tensor]];
      const Dtype dtype = staged.decoded().layout().tensors()[slice.tensor].dtype;
      Scratch scratch;
      const auto unpack = [&](const Range& cell) { return changes.unpack(cell, scratch); };
      ByteWriter out;
      auto cell = static_cast<uint32_t>(part.begin / kCellBytes);
      for (const Bytes& list : changes_in_slice(unpack, dtype, slice, part)) {
        const CellHeader header{static_cast<uint32_t>(part.tensor), cell++,
                                static_cast<uint32_t>(list.size())};
        if (list.empty()) continue;
        out.fixed(header);
        out.raw(list);
      }
      const std::scoped_lock lock(sending);
      if (out.size() != 0) connection_.send(out.view());
    });
    connection_.send({});
    shared_.let_expire(rank_);
  }

  void send_bytes(const Range& range) {
    if (range.begin >= range.end || range.end > wish_.slices.at(range.tensor).bytes()) {
      fail(Code::kInvalidArgument, "a rank asked for bytes outside its slice");
    }
    Scratch scratch;
    const SlicedTensors sliced(*hold().decoded().weights, wish_.slices);
    connection_.send(sliced.read(range.tensor, range.begin, scratch.take(range.size())));
  }

  Connection connection_;
  SharedVersion& shared_;
  SharedVersion::Rank& rank_;
  RunOptions run_;
  Wish wish_;
  std::atomic<bool> may_come_back_ = true;
  std::atomic<bool> ended_ = false;
  std::thread thread_;
};

// While it lives, the kernel ends this process before any other if memory runs out. That way an
// unused mirror cannot be the death of the next job.
class FirstToBeKilled {
 public:
  FirstToBeKilled() {
    std::ifstream(kSetting) >> before_;
    std::ofstream(kSetting) << 1000;
  }
  FirstToBeKilled(const FirstToBeKilled&) = delete;
  FirstToBeKilled& operator=(const FirstToBeKilled&) = delete;
  ~FirstToBeKilled() { std::ofstream(kSetting) << before_; }

 private:
  static constexpr const char* kSetting = "/proc/self/oom_score_adj";
  int before_ = 0;
};

bool has_caller(const File& listener, int milliseconds) {
  pollfd state{listener.descriptor(), POLLIN, 0};
  return ::poll(&state, 1, milliseconds) > 0;
}

bool wait_for_caller(const File& listener, Seconds time, const Cancel& cancel) {
  const FirstToBeKilled expendable;
  const Deadline deadline(time);
  while (!deadline.passed() && !cancel.cancelled()) {
    if (has_caller(listener, 100)) return true;
  }
  return false;
}

}  // namespace

void serve(const File& listener, const Stream& stream, const ServiceOptions& options,
           const Cancel& cancel) {
  SharedVersion shared(stream, options.subscriber, options.lease);
  std::list<RankSession> sessions;
  bool lingers = false;
  while (!cancel.cancelled()) {
    if (has_caller(listener, 100)) {
      File socket(::accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC), "a rank");
      try {
        sessions.emplace_back(std::move(socket), shared, options.subscriber.reader.threads);
      } catch (const Error&) {
        // It was another user's process, or has gone already.
      }
      continue;
    }
    // A download goes on while any rank is left that may want it.
    if (std::ranges::none_of(sessions, &RankSession::is_connected)) {
      std::ranges::for_each(sessions, &RankSession::stop);
    }
    sessions.remove_if([&](const RankSession& session) {
      if (!session.has_ended()) return false;
      lingers = session.may_come_back();
      return true;
    });
    if (!sessions.empty()) continue;
    if (!lingers || !shared.is_worth_keeping() ||
        !wait_for_caller(listener, options.linger, cancel))
      break;
  }
  std::ranges::for_each(sessions, &RankSession::stop);
}

}  // namespace pulse::host
