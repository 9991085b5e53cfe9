#include <nanobind/stl/shared_ptr.h>

#include "models.h"
#include "receive/puller.h"
#include "receive/subscriber.h"
#include "sliced/sliced_holder.h"
#include "sliced/sliced_update.h"
#include "topics.h"

namespace pulse::python {
namespace {

using SelectorTuple =
    std::tuple<std::optional<uint64_t>, std::optional<uint64_t>, std::optional<std::string>>;
using ReportingTuple = std::tuple<std::string, std::string, std::string>;
// The number of a whole tensor, the shape in which a box of it is given, and that box.
using PartTuple = std::tuple<size_t, std::vector<uint64_t>, Slice::Box>;
// The number of a version's tensor, a slice's first byte and size, and its share of the CRC.
using ShareTuple = std::tuple<size_t, uint64_t, uint64_t, uint64_t>;
template <typename T>
using NumpyVector = nb::ndarray<nb::numpy, T, nb::ndim<1>>;

Selector to_selector(const SelectorTuple& fields) {
  return {std::get<0>(fields), std::get<1>(fields), std::get<2>(fields)};
}

template <typename T>
NumpyVector<T> to_numpy(std::vector<T> values) {
  auto owned = std::make_unique<std::vector<T>>(std::move(values));
  const nb::capsule owner(
      owned.get(), [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); });
  std::vector<T>& kept = *owned.release();
  return NumpyVector<T>(kept.data(), {kept.size()}, owner);
}

void init_reader_options(ReaderOptions* options, const std::vector<Path>& trust,
                         const std::string& stream_id, bool accept_new_stream,
                         const std::optional<Path>& seed, unsigned threads,
                         const std::string& channel, bool skip_non_finite,
                         const ReportingTuple& reporting) {
  if (!channel.empty()) keys::check_name(channel, "a pin");
  const auto& [place, name, metrics] = reporting;
  new (options) ReaderOptions{.trust = {to_trust(trust).keys, stream_id},
                              .accept_new_stream = accept_new_stream,
                              .seed = seed.value_or(Path()),
                              .threads = threads,
                              .observer = logging_observer(),
                              .channel = channel,
                              .skip_non_finite = skip_non_finite,
                              .reporting = {place, name, metrics}};
}

void init_sliced_model(SlicedModel* model, const Model& whole, const std::vector<PartTuple>& tuples,
                       const Model& memory) {
  std::vector<SlicedModel::Part> parts;
  for (const auto& [tensor, shape, box] : tuples) parts.push_back({tensor, shape, box});
  new (model) SlicedModel(whole.live, std::move(parts), memory.live);
}

class OpenPuller {
 public:
  OpenPuller(const Stream& stream, const Path& folder, const ReaderOptions& options)
      : stream_(stream), puller_(make_owned<Puller>(stream, folder, options)) {}

  std::optional<Record> pull(const SelectorTuple& selector, std::optional<double> timeout,
                             const Token& token) {
    const Deadline deadline{std::optional<Seconds>(timeout)};
    return record_of(
        token, [&] { return puller_->impl().pull(to_selector(selector), deadline, token.get()); });
  }

  std::optional<Record> try_pull(const SelectorTuple& selector, double timeout,
                                 const Token& token) {
    const Deadline deadline{Seconds(timeout)};
    return record_of(token, [&] {
      return puller_->impl().try_pull(to_selector(selector), deadline, token.get());
    });
  }

  std::optional<Record> pull_patiently(const SelectorTuple& selector, const Token& token) {
    return record_of(token, [&] {
      const PatientStream patient(stream_, logging_observer());
      return puller_->impl().pull_through(patient.stream(), to_selector(selector), token.get());
    });
  }

  [[nodiscard]] std::optional<uint64_t> newest_version() const { return puller_->newest_version(); }
  void free() { puller_.reset(); }

 private:
  static std::optional<Record> record_of(const Token& token,
                                         const std::function<std::optional<Arrival>()>& work) {
    const std::optional<Arrival> arrival = interruptible(token, work);
    if (!arrival) return std::nullopt;
    return to_python(*arrival);
  }

  Stream stream_;
  Owned<Puller> puller_;
};

// Follows a stream's manifests, for a caller that has others download the weights.
class OpenWatcher {
 public:
  OpenWatcher(const Stream& stream, const ReaderOptions& options)
      : retrier_(stream, options.observer), watcher_(options) {}

  Record try_find(const SelectorTuple& selector, double timeout, const Token& token) {
    VersionInfo found;
    const auto see = [&](History& /*history*/, const ManifestPtr& manifest) {
      seen_ = Position::of(*manifest);
      found = manifest->info();
    };
    interruptible(token, [&] {
      retrier_.try_once(Deadline(Seconds(timeout)), [&](const Stream& stream) {
        watcher_.with_selected_version(stream, to_selector(selector), seen_, token.get(), see);
      });
    });
    return to_python(found);
  }

  [[nodiscard]] std::optional<uint64_t> newest_version() const { return watcher_.newest_seen(); }

 private:
  Retrier retrier_;
  Watcher watcher_;
  std::optional<Position> seen_;
};

class OpenUpdate {
 public:
  explicit OpenUpdate(Update update) : update_(make_owned<Update>(std::move(update))) {}

  [[nodiscard]] Update& get() const { return *update_; }

  [[nodiscard]] std::vector<InfoTuple> layout() const {
    std::vector<InfoTuple> tuples;
    for (const TensorInfo& info : update_->layout()) {
      tuples.emplace_back(info.name, dtype_name(info.dtype), info.shape);
    }
    return tuples;
  }

  [[nodiscard]] std::map<std::string, nb::bytes> side_files() const {
    std::map<std::string, nb::bytes> files;
    for (const auto& [name, content] : interruptible({}, [&] { return update_->side_files(); })) {
      files.emplace(name, to_python(content));
    }
    return files;
  }

  [[nodiscard]] std::string_view change(size_t tensor) const {
    const Update::Change kind = update_->change(tensor);
    if (kind == Update::Change::kNone) return "none";
    return kind == Update::Change::kSparse ? "sparse" : "whole";
  }

  [[nodiscard]] std::pair<NumpyVector<int64_t>, NumpyVector<uint8_t>> changes(size_t tensor,
                                                                              uint64_t begin,
                                                                              uint64_t end) const {
    SparseChanges sparse;
    {
      const nb::gil_scoped_release release;
      sparse = update_->changes(tensor, begin, end);
    }
    return {to_numpy(std::move(sparse.indices)), to_numpy(std::move(sparse.values))};
  }

  void read(size_t tensor, uint64_t offset, const WriteBuffer& out) const {
    update_->read(tensor, offset, view_of(out));
  }

  void prepare(const Model& model, const Token& token) const {
    interruptible(token, [&] { update_->impl().prepare(model.live, token.get()); });
  }

  void write(const Model& model, bool check_again) const {
    const auto work = [&] { update_->impl().write(model.live, check_again); };
    // Callbacks into Python must run on another thread. On this one, Ctrl-C would be raised inside
    // a callback, and be lost.
    if (model.calls_python) return interruptible({}, work);
    const nb::gil_scoped_release release;
    work();
  }

 private:
  Owned<Update> update_;
};

class OpenSlicedUpdate {
 public:
  OpenSlicedUpdate(const OpenUpdate& update, const SlicedModel& model, const Token& token)
      : update_(make_owned<SlicedUpdate>(update.get())) {
    interruptible(token, [&] { update_->stage(model, token.get()); });
  }

  [[nodiscard]] bool fits(const SlicedModel& model) const { return update_->fits(model); }

  [[nodiscard]] std::vector<ShareTuple> shares() const {
    std::vector<ShareTuple> tuples;
    for (const auto& [slice, share] : update_->shares()) {
      tuples.emplace_back(slice.tensor, slice.offset, slice.bytes(), share);
    }
    return tuples;
  }

  void prepare(const SlicedModel& model) const {
    interruptible({}, [&] { update_->prepare(model); });
  }

  void write() const {
    interruptible({}, [&] { update_->write(); });
  }

 private:
  Owned<SlicedUpdate> update_;
};

class OpenSubscriber {
 public:
  OpenSubscriber(const Stream& stream, const ReaderOptions& reader, const std::string& base,
                 const std::optional<Path>& mirror, const std::optional<Path>& spool, double poll,
                 uint64_t stage_bytes) {
    using Base = SubscriberOptions::Base;
    const std::map<std::string, Base> bases{
        {"mirror", Base::kMirror}, {"target", Base::kTarget}, {"none", Base::kNone}};
    subscriber_ =
        make_owned<Subscriber>(stream, SubscriberOptions{.reader = reader,
                                                         .base = bases.at(base),
                                                         .mirror = mirror.value_or(Path()),
                                                         .spool = spool.value_or(Path()),
                                                         .poll = Seconds(poll),
                                                         .stage_bytes = stage_bytes});
  }

  [[nodiscard]] Subscriber& get() const { return *subscriber_; }
  void free() { subscriber_.reset(); }

  std::optional<OpenUpdate> stage(const SelectorTuple& selector, std::optional<double> timeout,
                                  const std::optional<Model>& base, const Token& token) {
    std::optional<Update> update = interruptible(token, [&] {
      return subscriber_->impl().stage(to_selector(selector), std::optional<Seconds>(timeout),
                                       base ? base->live : nullptr, token.get());
    });
    if (!update) return std::nullopt;
    return OpenUpdate(*std::move(update));
  }

  void stage_slices_of(const SlicedModel& model) const {
    subscriber_->impl().stage_into([model, memory = memory_](Engine& engine) {
      return std::make_unique<SlicedHolder>(model, *memory, engine, logging_observer());
    });
  }

 private:
  Owned<Subscriber> subscriber_;
  std::shared_ptr<SlicedHolder::Memory> memory_ = std::make_shared<SlicedHolder::Memory>();
};

void bind_update(nb::module_& module) {
  using Self = const OpenUpdate&;
  nb::class_<OpenUpdate>(module, "Update")
      .def("arrival", [](Self self) { return to_python(self.get().arrival()); })
      .def("layout", &OpenUpdate::layout)
      .def("aliases", [](Self self) { return self.get().aliases(); })
      .def("side_files", &OpenUpdate::side_files)
      .def("change", &OpenUpdate::change, "tensor"_a)
      .def("changes", &OpenUpdate::changes, "tensor"_a, "begin"_a, "end"_a)
      .def(
          "readable", [](Self self, size_t tensor) { return self.get().readable(tensor); },
          "tensor"_a)
      .def("read", &OpenUpdate::read, "tensor"_a, "offset"_a, "out"_a, WithoutGil())
      .def("prepare", &OpenUpdate::prepare, "model"_a, "cancel"_a)
      .def("write", &OpenUpdate::write, "model"_a, "check_again"_a)
      .def(
          "commit", [](Self self) { self.get().commit(); }, WithoutGil())
      .def(
          "discard", [](Self self) { self.get().discard(); }, WithoutGil());

  nb::class_<SlicedModel>(module, "SlicedModel")
      .def("__init__", init_sliced_model, "whole"_a, "parts"_a, "memory"_a);
  nb::class_<OpenSlicedUpdate>(module, "SlicedUpdate")
      .def(nb::init<const OpenUpdate&, const SlicedModel&, const Token&>(), "update"_a, "model"_a,
           "cancel"_a)
      .def("fits", &OpenSlicedUpdate::fits, "model"_a)
      .def("shares", &OpenSlicedUpdate::shares)
      .def("prepare", &OpenSlicedUpdate::prepare, "model"_a)
      .def("write", &OpenSlicedUpdate::write);
}

}  // namespace

void bind_readers(nb::module_& module) {
  nb::class_<ReaderOptions>(module, "ReaderOptions")
      .def("__init__", init_reader_options, "trust"_a, "stream_id"_a, "accept_new_stream"_a,
           "seed"_a.none(), "threads"_a, "channel"_a = "", "skip_non_finite"_a = false,
           "reporting"_a = ReportingTuple());

  nb::class_<OpenPuller>(module, "Puller")
      .def(nb::init<const Stream&, const Path&, const ReaderOptions&>(), "stream"_a, "folder"_a,
           "options"_a, WithoutGil())
      .def("pull", &OpenPuller::pull, "selector"_a, "timeout"_a.none(), "cancel"_a)
      .def("try_pull", &OpenPuller::try_pull, "selector"_a, "timeout"_a, "cancel"_a)
      .def("pull_patiently", &OpenPuller::pull_patiently, "selector"_a, "cancel"_a)
      .def("newest_version", &OpenPuller::newest_version)
      .def("free", &OpenPuller::free);

  nb::class_<OpenWatcher>(module, "Watcher")
      .def(nb::init<const Stream&, const ReaderOptions&>(), "stream"_a, "options"_a, WithoutGil())
      .def("try_find", &OpenWatcher::try_find, "selector"_a, "timeout"_a, "cancel"_a)
      .def("newest_version", &OpenWatcher::newest_version);

  bind_update(module);
  nb::class_<Engine>(module, "Engine").def("version", &Engine::version);

  using Self = const OpenSubscriber&;
  nb::class_<OpenSubscriber>(module, "Subscriber")
      .def(nb::init<const Stream&, const ReaderOptions&, const std::string&,
                    const std::optional<Path>&, const std::optional<Path>&, double, uint64_t>(),
           "stream"_a, "reader"_a, nb::kw_only(), "base"_a, "mirror"_a.none(), "spool"_a.none(),
           "poll"_a, "stage_bytes"_a, WithoutGil())
      .def("stage", &OpenSubscriber::stage, "selector"_a, "timeout"_a.none(), "base"_a.none(),
           "cancel"_a)
      .def("stage_slices_of", &OpenSubscriber::stage_slices_of, "model"_a)
      .def("free", &OpenSubscriber::free)
      .def("engine", [](Self self) { return self.get().impl().engine(); })
      .def(
          "invalidate", [](Self self) { self.get().invalidate(); }, WithoutGil());
}

}  // namespace pulse::python
