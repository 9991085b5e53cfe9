#include "publish/archive.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/cast.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/step.h"
#include "stream/history.h"
#include "stream/timed_stream.h"

namespace pulse {
namespace {

// Whether a name with a lower number follows one with a higher, as run-9 does run-10.
bool numbers_descend(const SavedStep& first, const SavedStep& second) {
  return ::strverscmp(first.path.c_str(), second.path.c_str()) > 0 &&
         first.path.string() < second.path.string();
}

}  // namespace

std::vector<SavedStep> in_step_order(const std::vector<fs::path>& checkpoints) {
  if (checkpoints.empty()) fail(Code::kInvalidArgument, "no checkpoint was given");
  std::vector<SavedStep> saves;
  for (const fs::path& path : checkpoints) {
    std::error_code absent;
    if (!fs::exists(path, absent)) {
      refuse_url(path);
      fail(Code::kNotFound, "the checkpoint {} does not exist", quote(path.string()));
    }
    saves.push_back({path, checkpoint_step(path)});
  }
  std::ranges::stable_sort(saves, {}, &SavedStep::step);
  if (!saves.back().step) {
    if (const auto pair = std::ranges::adjacent_find(saves, numbers_descend); pair != saves.end()) {
      fail(Code::kInvalidArgument,
           "the checkpoints do not state their steps, and {} is given before {}; list them in "
           "order, "
           "or name them as in checkpoint-500",
           quote(pair[0].path.string()), quote(pair[1].path.string()));
    }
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
}

std::optional<VersionInfo> ArchiveIndex::find(const SavedStep& save, const Cast& cast) const {
  std::shared_ptr<const Weights> weights;
  std::optional<Hash> digest;
  for (auto next = versions_.rbegin(); next != versions_.rend(); ++next) {
    const Manifest& version = **next;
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

void ArchiveIndex::warn_if_behind(const SavedStep& save) const {
  if (versions_.empty() || !save.step || *save.step >= versions_.back()->step) return;
  run_.observer.warn(fmt::format("the stream's newest version goes back from step {} to step {}",
                                 versions_.back()->step, *save.step));
}

}  // namespace pulse
