#include "publish/archive.h"

#include <algorithm>
#include <utility>

#include "checkpoint/cast.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/step.h"
#include "stream/history.h"
#include "stream/neighbours.h"
#include "stream/timed_stream.h"

namespace pulse {
namespace {

// A path with its numbers taken out, and those numbers.
struct NumberedPath {
  std::string text;
  std::vector<std::pair<size_t, std::string>> numbers;  // Length first, so that 9 is below 10.

  explicit NumberedPath(const SavedStep& save) {
    constexpr const char* kDigits = "0123456789";
    const std::string path = (save.path / "").lexically_normal();
    for (size_t at = 0; at < path.size();) {
      const size_t end = path.find_first_not_of(kDigits, at);
      if (end == at) {
        text += path[at++];
        continue;
      }
      at = path.find_first_not_of('0', at);
      numbers.emplace_back(end - at, path.substr(at, end - at));
      text += '0';
      at = end;
    }
  }
};

// A shell sorts numbers as text, and Python's glob does not sort at all.
void order_by_names(std::vector<SavedStep>& saves) {
  const std::string text = NumberedPath(saves[0]).text;
  if (std::ranges::all_of(saves, [&](const auto& save) { return NumberedPath(save).text == text; }))
    std::ranges::stable_sort(saves, {},
                             [](const auto& save) { return NumberedPath(save).numbers; });
  std::map<std::string, const SavedStep*> last_of_kind;
  for (const SavedStep& save : saves) {
    const NumberedPath path(save);
    const SavedStep* before = std::exchange(last_of_kind[path.text], &save);
    if (before == nullptr || NumberedPath(*before).numbers <= path.numbers) continue;
    fail(Code::kInvalidArgument,
         "the checkpoints do not state their steps, and {} is given before {}; list them in order, "
         "or name them as in checkpoint-500",
         quote(before->path.string()), quote(save.path.string()));
  }
}

// A pattern such as model/*.safetensors gives the parts of one model, and workers would serve the
// last part alone.
void refuse_parts_of_a_model(const std::vector<SavedStep>& saves) {
  LayoutPtr before;
  for (size_t number = 0; number < saves.size(); ++number) {
    LayoutPtr layout;
    try {
      layout = Checkpoint::open(saves[number].path, {.similar = before})->layout();
    } catch (const Error&) {
      return;  // It may still be being written. Publishing stops there, and says why.
    }
    const auto is_shared = [&](const TensorInfo& info) {
      return before->find(info.name).has_value();
    };
    if (before && std::ranges::none_of(layout->tensors(), is_shared)) {
      fail(Code::kInvalidArgument,
           "{} and {} share no tensor, so they are not two steps of one model; for a model in "
           "several files, give its folder",
           quote(saves[number - 1].path.string()), quote(saves[number].path.string()));
    }
    before = std::move(layout);
  }
}

// A pattern also matches a link such as checkpoint-last.
std::vector<SavedStep> distinct_saves(const std::vector<fs::path>& checkpoints) {
  std::vector<SavedStep> saves;
  std::map<fs::path, size_t> by_target;
  for (const fs::path& path : checkpoints) {
    std::error_code absent;
    const fs::path target = fs::canonical(path, absent);
    if (absent) {
      refuse_url(path);
      fail(Code::kNotFound, "the checkpoint {} does not exist", quote(path.string()));
    }
    const auto [found, is_new] = by_target.try_emplace(target, saves.size());
    if (is_new) {
      saves.push_back({path, checkpoint_step(path)});
    } else if (own_name(path) == target.filename()) {
      saves[found->second] = {path, checkpoint_step(path)};
    }
  }
  return saves;
}

}  // namespace

std::vector<SavedStep> in_step_order(const std::vector<fs::path>& checkpoints) {
  if (checkpoints.empty()) fail(Code::kInvalidArgument, "no checkpoint was given");
  std::vector<SavedStep> saves = distinct_saves(checkpoints);
  std::ranges::stable_sort(saves, {}, &SavedStep::step);
  if (!saves.back().step) {
    order_by_names(saves);
    refuse_parts_of_a_model(saves);
  } else if (!saves.front().step) {
    fail(Code::kInvalidArgument,
         "{} does not state its step, so it has no place among the others; publish it by itself",
         quote(saves.front().path.string()));
  } else if (const auto pair = std::ranges::adjacent_find(saves, {}, &SavedStep::step);
             pair != saves.end()) {
    fail(Code::kInvalidArgument, "{} and {} both have step {}; give the checkpoints of one run",
         quote(pair[0].path.string()), quote(pair[1].path.string()), *pair->step);
  }
  return saves;
}

ArchiveIndex::ArchiveIndex(const Stream& stream, const std::optional<SigningKey>& key,
                           RunOptions run)
    : run_(std::move(run)) {
  const PatientStream patient(stream, run_.observer);
  Trust trust;
  if (key) trust.keys = {key->public_key()};
  History history(patient.stream(), trust, run_.cancel);
  const std::optional<uint64_t> newest = history.newest();
  if (!newest) return;
  floor_ = read_number(history.store(), keys::kFloor, run_.cancel).value_or(0);
  for (uint64_t version = 0; version <= *newest; ++version) {
    history.read_ahead_up(version, 0, *newest);
    try {
      versions_.push_back(history.manifest(version));
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
    }
  }
  std::ranges::reverse(versions_);
  // A revert that was itself undone no longer counts.
  uint64_t stands_at = *newest;
  for (const ManifestPtr& next : versions_) {
    const Manifest& version = *next;
    if (version.version > stands_at) {
      undone_[version.version] = version.step;
    } else if (version.reverts_to) {
      stands_at = *version.reverts_to;
    }
  }
}

std::optional<VersionInfo> ArchiveIndex::find(const SavedStep& save, const Cast& cast) const {
  std::shared_ptr<const Weights> weights;
  std::optional<Hash> digest;
  for (const ManifestPtr& next : versions_) {
    const Manifest& version = *next;
    if (save.step && version.step != save.step) continue;
    if (!weights) weights = cast_checkpoint(Checkpoint::open(save.path, {}), cast);
    if (weights->layout()->files_digest() != version.target.files) continue;
    if (!digest) digest = read_digest(*weights, run_);
    if (digest != version.target.weights) continue;
    if (version.version < floor_) {
      run_.observer.warn(fmt::format(
          "{} was published as version {}, which garbage collection no longer keeps unless it is "
          "pinned or an anchor",
          quote(save.path.string()), version.version));
    }
    return version.info();
  }
  return std::nullopt;
}

bool ArchiveIndex::was_undone(const SavedStep& save, const Cast& cast) const {
  const auto may_be_it = [&](const auto& undone) {
    return !save.step || undone.second == save.step;
  };
  if (std::ranges::none_of(undone_, may_be_it)) return false;
  const std::optional<VersionInfo> found = find(save, cast);
  return found && undone_.contains(found->version);
}

void ArchiveIndex::warn_if_behind(const SavedStep& save) const {
  if (versions_.empty() || !save.step || *save.step >= versions_.front()->step) return;
  run_.observer.warn(fmt::format("the stream's newest version goes back from step {} to step {}",
                                 versions_.front()->step, *save.step));
}

}  // namespace pulse
