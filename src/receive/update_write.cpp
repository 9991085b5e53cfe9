// Writing an update into a model in memory.
#include <algorithm>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/crc64.h"
#include "receive/update.h"

namespace pulse {
namespace {

using Change = Update::Change;
using Source = Update::Impl::Source;

struct Writes {
  std::vector<size_t> tensors;     // All that the target has.
  std::vector<Destination> first;  // One place for each, unless it is tied to another.
  // Further places, for aliases that the target does not tie, each with its first place.
  std::vector<std::pair<MutableByteView, const uint8_t*>> copies;
};

Writes plan_writes(const Update& update, const Layout& layout,
                   std::span<const MutableTensorView> target) {
  std::vector<const TensorInfo*> infos;
  for (const MutableTensorView& view : target) {
    check_tensor_size(view.info, view.data.size());
    infos.push_back(&view.info);
  }
  const std::vector<size_t> tensors = match_target(layout, infos);
  std::vector<Destination> all;
  std::map<size_t, const uint8_t*> own_address;
  for (size_t i = 0; i < target.size(); ++i) {
    all.push_back({tensors[i], target[i].data});
    if (!own_address.contains(tensors[i]) || !layout.aliases().contains(infos[i]->name)) {
      own_address[tensors[i]] = target[i].data.data();
    }
  }
  all = without_ties(std::move(all), layout,
                     [&](size_t one, size_t other) { return update.same_bytes(one, other); });
  std::stable_partition(all.begin(), all.end(), [&](const Destination& destination) {
    return own_address[destination.tensor] == destination.data.data();
  });
  Writes writes{tensors};
  std::map<size_t, const uint8_t*> first_address;
  for (const Destination& destination : all) {
    const auto [first, is_first] =
        first_address.emplace(destination.tensor, destination.data.data());
    if (is_first) {
      writes.first.push_back(destination);
    } else {
      writes.copies.emplace_back(destination.data, first->second);
    }
  }
  return writes;
}

// Of a few places in a tensor: enough to catch an engine that has reloaded or lost it.
uint64_t sample_crc(ByteView data) {
  constexpr uint64_t kSampleBytes = 64;
  constexpr uint64_t kLeastSamples = 4;
  const uint64_t stride =
      std::clamp<uint64_t>(data.size() / kLeastSamples, kSampleBytes, kWindowBytes);
  uint64_t crc = 0;
  for (uint64_t at = 0; at < data.size(); at += stride) {
    crc = codec::crc64(data.subspan(at, std::min(kSampleBytes, data.size() - at)), crc);
  }
  return crc;
}

class Writer {
 public:
  Writer(const Update& update, Update::Impl& impl, const Writes& writes)
      : update_(update), impl_(impl), source_(*impl.source), writes_(writes) {}

  // Throws if a write would build on bytes that are not known to be the old weights.
  void check() const {
    for (const Destination& destination : writes_.first) {
      if (!impl_.builds_on_engine(destination.tensor)) continue;
      const std::string& name = impl_.layout->tensors()[destination.tensor].name;
      if (impl_.written[destination.tensor] || impl_.committed) {
        fail(Code::kInvalidArgument,
             "tensor {} has been written already, and with no mirror an update "
             "can be applied only once",
             quote(name));
      }
      if (!holds_base(destination)) {
        source_.engine->holds.reset();
        fail(Code::kWrongBase,
             "tensor {} is not in the memory, or at the version, that the update builds on; with "
             "no mirror, "
             "stage again to load the target in full",
             quote(name));
      }
    }
  }

  void write() const {
    std::vector<uint8_t*> sparse(impl_.layout->tensors().size());
    std::vector<Destination> patched;
    std::vector<Destination> whole;
    for (const Destination& destination : writes_.first) {
      const Engine::Write last = last_write(destination);
      const bool in_step = !source_.mirror || (last.address == destination.data.data() &&
                                               last.manifest == source_.from);
      const bool is_whole = !in_step || source_.changes[destination.tensor] == Change::kWhole;
      (is_whole ? whole : patched).push_back(destination);
      if (!is_whole) sparse[destination.tensor] = destination.data.data();
    }
    for (const size_t tensor : writes_.tensors) impl_.written[tensor] = true;
    if (!patch(sparse, patched)) {
      if (!source_.mirror) fail_changed();
      whole = writes_.first;
    }
    copy_tensors(source_.weights(), whole, source_.threads);
    if (source_.target) check_crcs(whole);
    for (const auto& [copy, first] : writes_.copies) std::memcpy(copy.data(), first, copy.size());
    for (const Destination& destination : writes_.first) {
      source_.engine->writes[name_of(destination)] = {
          destination.data.data(), impl_.position.manifest,
          source_.base == SubscriberOptions::Base::kNone ? sample_crc(destination.data) : 0};
    }
  }

 private:
  [[nodiscard]] const std::string& name_of(const Destination& destination) const {
    return impl_.layout->tensors()[destination.tensor].name;
  }

  [[nodiscard]] Engine::Write last_write(const Destination& destination) const {
    const auto found = source_.engine->writes.find(name_of(destination));
    return found == source_.engine->writes.end() ? Engine::Write{} : found->second;
  }

  // As far as can be told before writing. Where nothing is known, the caller is believed.
  [[nodiscard]] bool holds_base(const Destination& destination) const {
    if (source_.target) {
      const uint8_t* staged =
          source_.target->address(*source_.download->replay().chain().ancestor(destination.tensor));
      return staged == nullptr || staged == destination.data.data();
    }
    const Engine::Write last = last_write(destination);
    return last.address == nullptr ||
           (last.address == destination.data.data() && last.manifest == source_.from &&
            last.sample == sample_crc(destination.data));
  }

  [[noreturn]] static void fail_changed() {
    fail(Code::kWrongBase,
         "the target changed after the update was staged; stage again to load it in full");
  }

  // Returns false if the target proved not to be as the last update left it.
  [[nodiscard]] bool patch(std::span<uint8_t* const> sparse,
                           const std::vector<Destination>& patched) const {
    if (source_.staged) {
      if (!source_.staged->scatter(sparse, source_.threads)) return false;
    } else if (!source_.mirror) {
      patch_blind(patched);
    }
    return !source_.mirror ||
           std::all_of(patched.begin(), patched.end(), [&](const Destination& destination) {
             // A mirror lies in memory, so reading it copies nothing.
             return sample_crc(source_.mirror->read(destination.tensor, 0, destination.data)) ==
                    sample_crc(destination.data);
           });
  }

  void patch_blind(const std::vector<Destination>& patched) const {
    std::vector<Range> ranges;
    for (const Destination& destination : patched) {
      const bool changed = update_.change(destination.tensor) == Change::kSparse;
      ranges.push_back({ranges.size(), 0, changed ? destination.data.size() : 0});
    }
    const RunOptions run{source_.threads};
    std::vector<Replay::Cursor> cursors = source_.download->replay().cursors(run);
    for_each_window(ranges, kCellBytes, run, "", [&](unsigned worker, const Range& cell) {
      const Destination& destination = patched[cell.tensor];
      const codec::Changes changes =
          cursors[worker].blind_delta({destination.tensor, cell.begin, cell.end});
      codec::scatter(lane_format(impl_.layout->tensors()[destination.tensor].dtype).bytes,
                     changes.lanes, changes.values, &destination.data[cell.begin]);
    });
  }

  void check_crcs(const std::vector<Destination>& whole) const {
    parallel_for(whole.size(), thread_count(source_.threads), [&](unsigned, size_t item) {
      if (codec::crc64_from_memory(whole[item].data) != source_.crcs[whole[item].tensor])
        fail_changed();
    });
  }

  const Update& update_;
  Update::Impl& impl_;
  const Source& source_;
  const Writes& writes_;
};

}  // namespace

void Update::apply_to(std::span<const MutableTensorView> target) {
  const Source& source = impl_->live();
  const Writes writes = plan_writes(*this, *impl_->layout, target);
  const Writer writer(*this, *impl_, writes);
  writer.check();
  // From the first write to the commit, the engine holds no version.
  source.engine->holds.reset();
  writer.write();
  commit();
}

}  // namespace pulse
