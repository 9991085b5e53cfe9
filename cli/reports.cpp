#include "reports.h"

#include "text.h"

namespace pulse::cli {
namespace {

Json size_json(uint64_t bytes, const ChangeCounts& counts) {
  return {{"bytes", bytes},
          {"dense_bytes", counts.dense_bytes},
          {"ratio", ratio(counts.dense_bytes, bytes)},
          {"tensors", counts.tensors},
          {"elements", counts.elements},
          {"changed", counts.changed},
          {"share_changed", counts.share_changed()}};
}

}  // namespace

Json json_of(const PatchInfo& patch) {
  Json json = {{"format", patch.format}, {"codec", codec_name(patch.codec)}};
  json.update(size_json(patch.bytes, patch.counts));
  return merged(std::move(json), {{"base_digest", null_if_empty(patch.base_digest)},
                                  {"digest", patch.digest},
                                  {"sha256", null_if_empty(patch.sha256)},
                                  {"files_written", patch.files_written},
                                  {"files_removed", patch.files_removed}});
}

Json json_of(const CheckpointInfo& checkpoint) {
  return {{"tensors", checkpoint.tensors},
          {"dense_bytes", checkpoint.dense_bytes},
          {"digest", checkpoint.digest},
          {"files", checkpoint.files}};
}

Json json_of(const VersionInfo& version) {
  Json json = {{"version", version.version},
               {"step", version.step},
               {"full", version.full},
               {"codec", codec_name(version.codec)}};
  json.update(size_json(version.bytes, version.counts));
  Json non_finite;
  if (const std::optional<NonFinite>& counts = version.non_finite) {
    non_finite = {{"turned", counts->turned}, {"held", counts->held}, {"initial", counts->initial}};
  }
  return merged(std::move(json), {{"time", Seconds(version.time.time_since_epoch()).count()},
                                  {"stream_id", version.stream_id},
                                  {"writer", version.writer},
                                  {"digest", version.digest},
                                  {"sha256", null_if_empty(version.sha256)},
                                  {"signer", null_if_empty(version.signer)},
                                  {"metadata", version.metadata},
                                  {"non_finite", non_finite},
                                  {"reverts_to", version.reverts_to},
                                  {"base", null_if_empty(version.base)},
                                  {"on_base", version.on_base}});
}

std::string change_text(const VersionInfo& info) {
  const std::string share = percent_text(info.counts.share_changed());
  const std::string change = info.on_base ? share + " differs from the base"
                             : info.full  ? "full copy"
                                          : share + " changed";
  return fmt::format("{}, {}", change, saving_text(info.bytes, info.counts.dense_bytes));
}

double ratio(uint64_t part, uint64_t whole) {
  return whole == 0 ? 0 : static_cast<double>(part) / static_cast<double>(whole);
}

std::string saving_text(uint64_t bytes, uint64_t dense_bytes) {
  const double times = ratio(dense_bytes, bytes);
  const std::string comparison =
      times >= 2   ? fmt::format("{:.{}f}x smaller than", times, times < 10 ? 1 : 0)
      : times >= 1 ? percent_text(1 / times) + " of"
                   : "against";
  return fmt::format("{}, {} {} dense", size_text(bytes), comparison, size_text(dense_bytes));
}

std::string summary_text(const CheckpointInfo& checkpoint) {
  return fmt::format("{}, {}, digest {}", count_text(checkpoint.tensors, "tensor"),
                     size_text(checkpoint.dense_bytes), checkpoint.digest);
}

}  // namespace pulse::cli
