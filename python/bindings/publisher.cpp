#include "pulse/publisher.h"

#include <unistd.h>

#include <cstdlib>

#include "base/fork_guard.h"
#include "checkpoint/cast.h"
#include "models.h"
#include "publish/draft.h"
#include "topics.h"

namespace pulse::python {
namespace {

using ShardTuple = std::tuple<InfoTuple, uint64_t, uint64_t>;
// An offset and a size, and those bytes on the host or on a GPU.
using PieceTuple =
    std::tuple<ShardTuple, uint64_t, uint64_t, std::optional<ReadBuffer>, std::optional<GpuMemory>>;

Shard to_shard(const ShardTuple& fields) {
  return {to_info(std::get<0>(fields)), std::get<1>(fields), std::get<2>(fields)};
}

Cast to_cast(const std::optional<std::string>& dtype, const std::vector<std::string>& keep) {
  Cast cast{dtype ? parse_cast_dtype(*dtype) : std::nullopt, keep};
  if (dtype && !cast.dtype) {
    throw Error(Code::kInvalidArgument,
                "a checkpoint can be cast to bfloat16, float16 or float32, not " + *dtype);
  }
  return cast;
}

// Forwards to a Python object with `rank`, `size`, `gather` and `broadcast`: see pulse_rl._ranks.
class PythonCollective final : public Collective {
 public:
  explicit PythonCollective(const nb::object& object)
      : object_(share(object)),
        rank_(nb::cast<unsigned>(object.attr("rank"))),
        size_(nb::cast<unsigned>(object.attr("size"))) {}

  [[nodiscard]] unsigned rank() const override { return rank_; }
  [[nodiscard]] unsigned size() const override { return size_; }

  std::vector<Bytes> gather(Channel channel, Bytes message) override {
    std::vector<Bytes> messages;
    call_python([&] {
      for (const nb::handle received : call("gather", channel, message)) {
        messages.push_back(to_bytes(nb::cast<nb::bytes>(received)));
      }
    });
    return messages;
  }

  Bytes broadcast(Channel channel, Bytes message) override {
    call_python(
        [&] { message = to_bytes(nb::cast<nb::bytes>(call("broadcast", channel, message))); });
    return message;
  }

 private:
  [[nodiscard]] nb::object call(const char* method, Channel channel, ByteView message) const {
    return object_->attr(method)(static_cast<int>(channel), to_python(message));
  }

  std::shared_ptr<nb::object> object_;
  unsigned rank_;
  unsigned size_;
};

Record wait_for_commit(const Receipt& receipt, std::optional<double> timeout) {
  Token token;
  if (timeout) token.cancel_after(*timeout);
  try {
    return to_python(interruptible(token, [&] { return receipt.wait(token.get()); }).info);
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled || !token.get().cancelled()) throw;
    throw Error(Code::kTimeout,
                "version " + std::to_string(receipt.info().version) + " is not committed yet");
  }
}

// Ends with `finish` or `abandon`, however long a traceback keeps the Python object.
class OpenDraft {
 public:
  OpenDraft(Draft draft, Token token)
      : draft_(make_owned<Draft>(std::move(draft))), token_(std::move(token)) {}

  [[nodiscard]] bool wants_shards() const {
    check_open();
    return draft_->impl().wants_shards();
  }

  void add(const std::vector<PieceTuple>& tuples) {
    std::deque<Shard> shards;
    std::vector<Draft::Impl::Input> inputs;
    inputs.reserve(tuples.size());
    for (const auto& [shard, offset, bytes, host, gpu] : tuples) {
      inputs.push_back({&shards.emplace_back(to_shard(shard)), offset, bytes,
                        host ? reader_of(view_of(*host), offset) : nullptr,
                        gpu ? gpu->pointer() : GpuPointer()});
    }
    check_open();
    interruptible(token_, [&] { draft_->impl().add(inputs); });
  }

  Receipt finish(const Aliases& aliases, const std::map<std::string, nb::bytes>& files,
                 const std::string& stem) {
    Packaging packaging{.aliases = aliases, .stem = stem};
    for (const auto& [name, content] : files) packaging.side_files[name] = to_bytes(content);
    check_open();
    const Owned<Draft> draft = std::move(draft_);
    return interruptible(token_, [&] { return draft->finish(packaging); });
  }

  void abandon(const std::string& reason) {
    const Owned<Draft> draft = std::move(draft_);
    if (draft) interruptible(token_, [&] { draft->abandon(reason); });
  }

 private:
  void check_open() const {
    if (!draft_) throw Error(Code::kInvalidArgument, "the draft has ended");
  }

  Owned<Draft> draft_;
  Token token_;
};

class OpenPublisher {
 public:
  OpenPublisher(const Stream& stream, const std::string& codec, bool sha256,
                const std::optional<Path>& key, uint64_t anchor_every,
                const std::optional<RetentionPair>& retention, bool collect_garbage,
                const std::optional<Path>& state, const std::optional<Path>& spool, bool takeover,
                bool single_writer, unsigned max_pending, bool skip_when_behind,
                bool skip_in_outage, const nb::object& collective, bool mirror_on_gpu,
                unsigned threads, const std::optional<Path>& base, const std::string& metrics) {
    PublisherOptions options{.codec = to_codec(codec),
                             .sha256 = sha256,
                             .key = to_key(key),
                             .anchor_every = anchor_every,
                             .collect_garbage = collect_garbage,
                             .state = state.value_or(Path()),
                             .spool = spool.value_or(Path()),
                             .takeover = takeover,
                             .single_writer = single_writer,
                             .max_pending = max_pending,
                             .skip_when_behind = skip_when_behind,
                             .threads = threads,
                             .observer = logging_observer(),
                             .skip_in_outage = skip_in_outage,
                             .metrics = metrics};
    if (base) options.base = base->string();
    if (retention) options.retention = Retention{retention->first, retention->second};
    if (!collective.is_none()) options.collective = std::make_shared<PythonCollective>(collective);
    const nb::gil_scoped_release release;
    publisher_ = make_owned<Publisher>(stream, std::move(options));
    publisher_->impl().keep_mirror_on_gpu(mirror_on_gpu);
  }

  std::optional<OpenDraft> begin(const VersionOptions& version,
                                 const std::optional<std::vector<ShardTuple>>& tuples,
                                 const Token& token) {
    std::optional<std::vector<Shard>> shards;
    if (tuples) {
      shards.emplace();
      for (const ShardTuple& fields : *tuples) shards->push_back(to_shard(fields));
    }
    // Kept here, so that a draft which an interruption leaves behind is dropped without the GIL.
    const Owned<std::optional<Draft>> draft = make_owned<std::optional<Draft>>();
    interruptible(token, [&] { *draft = publisher_->begin(version, shards, token.get()); });
    if (!*draft) return std::nullopt;
    return OpenDraft(std::move(**draft), token);
  }

  Receipt publish_checkpoint(const Path& checkpoint, const VersionOptions& version,
                             const std::optional<std::string>& dtype,
                             const std::vector<std::string>& keep, const Token& token) {
    const Cast cast = to_cast(dtype, keep);
    return interruptible(token, [&] {
      return publisher_->publish_checkpoint(checkpoint, version, token.get(), cast);
    });
  }

  std::vector<Receipt> publish_checkpoints(const std::vector<Path>& checkpoints,
                                           const VersionOptions& version,
                                           const std::optional<std::string>& dtype,
                                           const std::vector<std::string>& keep,
                                           const Token& token) {
    const Cast cast = to_cast(dtype, keep);
    std::vector<Receipt> receipts;
    const auto collect = [&](const ArchivedCheckpoint& done) {
      if (done.receipt) receipts.push_back(*done.receipt);
    };
    interruptible(token, [&] {
      publisher_->publish_checkpoints(checkpoints, collect, version, token.get(), cast);
    });
    return receipts;
  }

  [[nodiscard]] Path spool() const { return publisher_->impl().options().spool; }

  void flush(const Token& token) {
    interruptible(token, [&] { publisher_->flush(token.get()); });
  }

  void close(const Token& token, bool crashed) {
    if (crashed) publisher_->impl().mark_as_crashed();
    interruptible(token, [&] { publisher_->close(token.get()); });
  }

 private:
  Owned<Publisher> publisher_;
};

Record revert_to(const Stream& stream, std::optional<uint64_t> version,
                 std::optional<uint64_t> step, const std::optional<std::string>& pin,
                 const std::optional<Path>& key, const std::vector<Path>& trust, bool takeover,
                 bool single_writer, const std::optional<Path>& seed,
                 const std::optional<Path>& spool) {
  const RevertOptions options{to_key(key),   to_trust(trust),       takeover,
                              single_writer, seed.value_or(Path()), spool.value_or(Path())};
  return to_python(run(0, [&](const RunOptions& how) {
    return revert(stream, {version, step, pin}, options, how);
  }));
}

uint64_t detach_stream(const Stream& stream, const std::optional<Path>& seed) {
  return run(0, [&](const RunOptions& how) { return detach(stream, seed.value_or(Path()), how); })
      .uploaded_bytes;
}

// Python cannot change the exit status once the script has ended, and leaving from an atexit hook
// would skip the other hooks. A C handler runs after them all.
void fail_at_exit() {
  static std::optional<ForkGuard> failed_process;
  if (std::exchange(failed_process, ForkGuard())) return;
  ::on_exit(
      [](int status, void* /*argument*/) {
        if (status != 0 || failed_process->in_child()) return;
        std::fflush(nullptr);
        ::_exit(EXIT_FAILURE);
      },
      nullptr);
}

}  // namespace

void bind_publisher(nb::module_& module) {
  module.def("fail_at_exit", fail_at_exit);
  module.def("revert", revert_to, "stream"_a, "version"_a.none(), "step"_a.none(), "pin"_a.none(),
             nb::kw_only(), "key"_a.none(), "trust"_a, "takeover"_a, "single_writer"_a,
             "seed"_a.none(), "spool"_a.none());
  module.def("detach", detach_stream, "stream"_a, "seed"_a.none());

  nb::class_<VersionOptions>(module, "VersionOptions")
      .def(nb::init<std::optional<uint64_t>, Metadata, bool, bool, bool>(), "step"_a.none(),
           "metadata"_a, "anchor"_a, "full"_a, "last"_a);

  nb::class_<Receipt>(module, "Receipt")
      .def("info", [](const Receipt& receipt) { return to_python(receipt.info()); })
      .def("encode_seconds", [](const Receipt& receipt) { return receipt.encode_time().count(); })
      .def("starts_anchor", &Receipt::starts_anchor)
      .def("done", &Receipt::done, WithoutGil())
      .def("wait", wait_for_commit, "timeout"_a.none());

  nb::class_<OpenDraft>(module, "Draft")
      .def("wants_shards", &OpenDraft::wants_shards)
      .def("add", &OpenDraft::add, "pieces"_a)
      .def("finish", &OpenDraft::finish, "aliases"_a, "files"_a, "stem"_a)
      .def("abandon", &OpenDraft::abandon, "reason"_a);

  nb::class_<OpenPublisher>(module, "Publisher")
      .def(nb::init<const Stream&, const std::string&, bool, const std::optional<Path>&, uint64_t,
                    const std::optional<RetentionPair>&, bool, const std::optional<Path>&,
                    const std::optional<Path>&, bool, bool, unsigned, bool, bool, const nb::object&,
                    bool, unsigned, const std::optional<Path>&, const std::string&>(),
           "stream"_a, nb::kw_only(), "codec"_a, "sha256"_a, "key"_a.none(), "anchor_every"_a,
           "retention"_a.none(), "collect_garbage"_a, "state"_a.none(), "spool"_a.none(),
           "takeover"_a, "single_writer"_a, "max_pending"_a, "skip_when_behind"_a,
           "skip_in_outage"_a, "collective"_a.none(), "mirror_on_gpu"_a, "threads"_a,
           "base"_a.none(), "metrics"_a)
      .def("begin", &OpenPublisher::begin, "version"_a, "shards"_a.none(), "cancel"_a,
           nb::keep_alive<0, 1>())
      .def("publish_checkpoint", &OpenPublisher::publish_checkpoint, "checkpoint"_a, "version"_a,
           "dtype"_a.none(), "keep"_a, "cancel"_a)
      .def("publish_checkpoints", &OpenPublisher::publish_checkpoints, "checkpoints"_a, "version"_a,
           "dtype"_a.none(), "keep"_a, "cancel"_a)
      .def("spool", &OpenPublisher::spool)
      .def("flush", &OpenPublisher::flush, "cancel"_a)
      .def("close", &OpenPublisher::close, "cancel"_a, "crashed"_a = false);
}

}  // namespace pulse::python
