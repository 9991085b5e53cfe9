#include "models.h"
#include "sites/site.h"
#include "topics.h"

namespace pulse::python {
namespace {

// The fields of SiteState.
using SiteStateTuple =
    std::tuple<nb::bytes, std::string, double, nb::bytes, std::vector<nb::bytes>>;

class OpenSite {
 public:
  OpenSite(LocoReplica& replica, const std::string& location, const Path& key,
           std::vector<Path> trust, std::map<std::string, std::string> terms, unsigned quorum,
           double deadline, double timeout)
      : site_(make_owned<sites::Site>(replica,
                                      sites::SiteOptions{.access = {open_store(location)},
                                                         .key = SigningKey::load(key),
                                                         .trust = sites::keys_in(std::move(trust)),
                                                         .terms = std::move(terms),
                                                         .quorum = quorum,
                                                         .deadline = Seconds(deadline),
                                                         .timeout = Seconds(timeout),
                                                         .observer = logging_observer()})) {}

  void join(const std::optional<SiteStateTuple>& saved) {
    std::optional<sites::SiteState> state;
    if (saved) {
      const auto& [result, checksum, move, message, parts] = *saved;
      state = {to_bytes(result), checksum, move, to_bytes(message)};
      for (const nb::bytes& part : parts) state->parts.push_back(to_bytes(part));
    }
    call([&](const Cancel& cancel) { site_->join(state, cancel); });
  }

  void announce() {
    call([&](const Cancel& cancel) { site_->announce(cancel); });
  }

  uint64_t newest_round() {
    return call([&](const Cancel& cancel) { return site_->newest_round(cancel); });
  }

  void catch_up(uint64_t round, const Model& weights) {
    call([&](const Cancel& cancel) { site_->catch_up(round, *weights.live, cancel); });
  }

  bool send(uint64_t round, bool flush, const Model& weights) {
    const nb::gil_scoped_release release;
    return site_->send(round, flush ? LocoContent::kFlush : LocoContent::kMove, *weights.live);
  }

  // The outcome, the sites merged, and the entries and bytes of the message.
  std::tuple<std::string, uint64_t, uint64_t, uint64_t> finish(const Model& weights) {
    constexpr std::array kOutcomes{"merged", "kept", "diverged", "discarded"};
    const sites::RoundReport report =
        call([&](const Cancel& cancel) { return site_->finish(*weights.live, cancel); });
    return {kOutcomes.at(static_cast<size_t>(report.outcome)), report.sites, report.entries,
            report.message_bytes};
  }

  void wait_for_upkeep() {
    call([&](const Cancel& cancel) { site_->wait_for_upkeep(cancel); });
  }

  [[nodiscard]] SiteStateTuple state() const {
    const sites::SiteState state = site_->state();
    std::vector<nb::bytes> parts;
    for (const Bytes& part : state.parts) parts.push_back(to_python(part));
    return {to_python(state.result), state.checksum, state.unmerged_move, to_python(state.message),
            parts};
  }

  [[nodiscard]] const sites::Site& site() const { return *site_; }

  // Stops its threads now, and not when the last traceback lets go of it.
  void close() { site_.reset(); }

 private:
  template <typename Work>
  static std::invoke_result_t<Work, Cancel> call(const Work& work) {
    const Token token;
    return interruptible(token, [&] { return work(token.get()); });
  }

  Owned<sites::Site> site_;
};

}  // namespace

void bind_loco_site(nb::module_& module) {
  nb::class_<OpenSite>(module, "LocoSite")
      .def(nb::init<LocoReplica&, const std::string&, const Path&, std::vector<Path>,
                    std::map<std::string, std::string>, unsigned, double, double>(),
           "replica"_a, "location"_a, "key"_a, "trust"_a, "terms"_a, "quorum"_a, "deadline"_a,
           "timeout"_a, nb::keep_alive<1, 2>())
      .def("join", &OpenSite::join, "saved"_a.none())
      .def("announce", &OpenSite::announce)
      .def("newest_round", &OpenSite::newest_round)
      .def("catch_up", &OpenSite::catch_up, "round"_a, "weights"_a)
      .def("send", &OpenSite::send, "round"_a, "flush"_a, "weights"_a)
      .def("finish", &OpenSite::finish, "weights"_a)
      .def("wait_for_upkeep", &OpenSite::wait_for_upkeep)
      .def("state", &OpenSite::state)
      .def("close", &OpenSite::close)
      .def("round", [](const OpenSite& open) { return open.site().round(); })
      .def("is_sending", [](const OpenSite& open) { return open.site().is_sending(); })
      .def("traffic", [](const OpenSite& open) {
        const sites::Traffic traffic = open.site().traffic();
        return std::pair(traffic.sent, traffic.received);
      });
}

}  // namespace pulse::python
