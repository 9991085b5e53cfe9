#include "reports.h"

#include "text.h"

namespace pulse::cli {
namespace {

JsonObject& add_size(JsonObject& json, uint64_t bytes, const ChangeCounts& counts) {
  return json.add("bytes", bytes)
      .add("dense_bytes", counts.dense_bytes)
      .add("ratio", ratio(counts.dense_bytes, bytes))
      .add("tensors", counts.tensors)
      .add("elements", counts.elements)
      .add("changed", counts.changed)
      .add("share_changed", counts.share_changed());
}

}  // namespace

JsonObject json_of(const PatchInfo& patch) {
  JsonObject json;
  json.add("format", patch.format).add("codec", codec_name(patch.codec));
  return add_size(json, patch.bytes, patch.counts)
      .add_or_null("base_digest", patch.base_digest)
      .add("digest", patch.digest)
      .add_or_null("sha256", patch.sha256)
      .add("files_written", patch.files_written)
      .add("files_removed", patch.files_removed);
}

JsonObject json_of(const CheckpointInfo& checkpoint) {
  return JsonObject()
      .add("tensors", checkpoint.tensors)
      .add("dense_bytes", checkpoint.dense_bytes)
      .add("digest", checkpoint.digest)
      .add("files", checkpoint.files);
}

JsonObject json_of(const VersionInfo& version) {
  JsonObject json;
  json.add("version", version.version)
      .add("step", version.step)
      .add("full", version.full)
      .add("codec", codec_name(version.codec));
  return add_size(json, version.bytes, version.counts)
      .add("time", Seconds(version.time.time_since_epoch()).count())
      .add("stream_id", version.stream_id)
      .add("writer", version.writer)
      .add("digest", version.digest)
      .add_or_null("sha256", version.sha256)
      .add_or_null("signer", version.signer)
      .add("metadata", version.metadata);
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
