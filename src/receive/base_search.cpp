#include "receive/base_search.h"

#include <fmt/ranges.h>

#include "base/parallel.h"
#include "hub/hub.h"
#include "receive/seed.h"

namespace pulse {

Hash tensor_sha256(const Weights& weights, size_t tensor, const Cancel& cancel) {
  Sha256 hash;
  Scratch scratch;
  const uint64_t size = weights.layout()->bytes(tensor);
  for (uint64_t at = 0; at < size; at += kCellBytes) {
    cancel.check();
    hash.update(weights.read(tensor, at, scratch.take(std::min(kCellBytes, size - at))));
  }
  return hash.finish();
}

Stream open_parent(const Stream& fork, const BaseModel& model, const fs::path& seed,
                   const Cancel& cancel) {
  const StreamAccess& access = fork.access();
  std::vector<Stream> places;
  if (is_stream_seed(seed)) places.emplace_back(seed.string(), access.transfers);
  if (!model.name.empty() && access.open_neighbour)
    places.push_back(with_store(fork, access.open_neighbour(model.name)));
  std::vector<std::string> names;
  for (const Stream& place : places) {
    if (History(place, {}, cancel).stored_hash(model.version) == model.manifest) return place;
    names.push_back(place.describe());
  }
  if (names.empty()) fail(Code::kNotFound, "that stream does not lie beside this one");
  fail(Code::kNotFound, "that version is not at {}", fmt::join(names, " or "));
}

bool only_names_base(const fs::path& seed, const std::optional<BaseModel>& model) {
  const std::optional<HubModel> named = HubModel::parse(seed.string());
  return named && model && model->kind == BaseModel::Kind::kHub &&
         named->repository == model->name &&
         (!is_commit(named->revision) || named->revision == model->revision);
}

BaseSearch::BaseSearch(Stream stream, BaseModel model, BaseTable table, CatchUpOptions options)
    : stream_(std::move(stream)),
      model_(std::move(model)),
      table_(std::move(table)),
      options_(std::move(options)),
      found_(table_.rows.size()) {}

std::vector<size_t> BaseSearch::missing_rows() const {
  std::vector<size_t> rows;
  for (size_t row = 0; row < found_.size(); ++row) {
    const TensorInfo& info = table_.rows[row].info;
    if (!found_[row].weights && info.bytes() != 0 && is_wanted(options_.download.subset, info))
      rows.push_back(row);
  }
  return rows;
}

uint64_t BaseSearch::missing_bytes() const {
  uint64_t bytes = 0;
  for (const size_t row : missing_rows()) bytes += table_.rows[row].info.bytes();
  return bytes;
}

size_t BaseSearch::tensors_from(Source source) const {
  return std::ranges::count_if(
      found_, [&](const Found& found) { return found.weights && found.source == source; });
}

BaseTensorsPtr BaseSearch::tensors() const {
  auto tensors = std::make_shared<BaseTensors>();
  for (size_t row = 0; row < found_.size(); ++row) {
    const TensorInfo& info = table_.rows[row].info;
    const Found& found = found_[row];
    tensors->entries[info.name] = {info, found.weights, found.tensor,
                                   found.source == Source::kHeld};
  }
  return tensors;
}

BaseSearch::Comparison BaseSearch::compare(const std::shared_ptr<const Weights>& weights,
                                           Source source, bool stops_early) {
  const RunOptions& run = options_.run;
  const Layout& layout = *weights->layout();
  std::vector<std::pair<size_t, size_t>> pairs;  // A row, and the tensor that may be it.
  std::vector<Range> live;
  uint64_t total = 0;
  for (const size_t row : missing_rows()) {
    const std::optional<size_t> tensor = find_same(layout, table_.rows[row].info);
    if (!tensor) continue;
    pairs.emplace_back(row, *tensor);
    total += layout.bytes(*tensor);
    if (weights->memory(*tensor) != nullptr) live.push_back({*tensor, 0, layout.bytes(*tensor)});
  }
  const std::vector<uint64_t> crcs = read_range_crcs(*weights, live, layout.tensors().size(), run);
  std::atomic<bool> any_differs = false;
  std::atomic<uint64_t> matching = 0;
  parallel_for(pairs.size(), thread_count(run.threads), [&](unsigned, size_t item) {
    if (stops_early && any_differs) return;
    const auto [row, tensor] = pairs[item];
    const bool matches =
        weights->memory(tensor) != nullptr
            ? crcs[tensor] == table_.rows[row].crc
            : options_.download.on_demand ||
                  tensor_sha256(*weights, tensor, run.cancel) == table_.rows[row].sha256;
    if (!matches) return void(any_differs = true);
    found_[row] = {weights, tensor, source};
    run.observer.progress({"verify", matching += layout.bytes(tensor), total});
  });
  return {matching, any_differs};
}

uint64_t BaseSearch::take(const std::shared_ptr<const Weights>& weights, Source source) {
  return compare(weights, source, false).matching_bytes;
}

bool BaseSearch::take_unless_any_differs(const std::shared_ptr<const Weights>& weights,
                                         Source source) {
  const Comparison result = compare(weights, source, true);
  return result.matching_bytes != 0 && !result.any_differs;
}

void BaseSearch::forget_held() {
  for (Found& found : found_) {
    if (found.source == Source::kHeld) found = {};
  }
  searched_this_machine_ = false;
}

void BaseSearch::take_from(const std::shared_ptr<const Weights>& weights, Source source,
                           const std::string& place) {
  if (compare(weights, source, false).any_differs) {
    findings_.push_back(place + " has other weights under the same names");
  } else if (source == Source::kSeed && !missing_rows().empty()) {
    findings_.push_back(place + " has no tensor of that name, dtype and shape");
  }
}

// A place that fails is no reason to leave the next ones untried.
void BaseSearch::try_place(const std::function<void()>& search) {
  if (missing_rows().empty()) return;
  try {
    search();
  } catch (const Error& error) {
    options_.run.cancel.check();
    findings_.emplace_back(error.what());
    if (error.code() == Code::kUnavailable || error.code() == Code::kIo) cause_ = error.code();
  }
}

std::set<std::string> BaseSearch::missing_files() const {
  std::set<std::string> files;
  for (const size_t row : missing_rows()) files.insert(table_.rows[row].file);
  files.erase("");
  return files;
}

void BaseSearch::search_snapshot(const fs::path& folder) {
  for (const std::string& name : missing_files()) {
    const fs::path file = folder / name;
    std::error_code absent;
    if (!fs::exists(file, absent)) continue;
    try_place([&] { take_from(Checkpoint::open(file, {}), Source::kOther, quote(file.string())); });
  }
}

void BaseSearch::search_this_machine() {
  if (std::exchange(searched_this_machine_, true)) return;
  const fs::path& seed = options_.seed;
  if (!seed.empty() && !is_stream_seed(seed) && !only_names_base(seed, model_)) {
    try_place([&] {
      take_from(open_seed(seed, options_.run), Source::kSeed, "the seed " + quote(seed.string()));
    });
  }
  if (model_.kind != BaseModel::Kind::kHub) return;
  const Hub hub;
  const HubModel model{model_.name, model_.revision};
  search_snapshot(hub.snapshot(model));
  if (options_.download.on_demand) return;
  for (const fs::path& folder : hub.other_snapshots(model)) search_snapshot(folder);
}

void BaseSearch::search_copy() {
  const Cancel& cancel = options_.run.cancel;
  const std::optional<VersionPayload> copy = find_base_copy(stream_.access(), model_, cancel);
  if (!copy) return;
  const std::string place = "the stream's own copy";
  with_context(place, [&] {
    // Only the objects that hold missing tensors are fetched.
    auto subset = std::make_shared<Subset>();
    for (const size_t row : missing_rows()) subset->names.insert(table_.rows[row].info.name);
    const DownloadOptions& given = options_.download;
    const auto download = std::make_shared<Download>(
        stream_, std::vector{*copy}, nullptr, nullptr,
        DownloadOptions{given.spool, {}, given.on_demand, given.observer, nullptr, subset}, cancel);
    take_from({download, &download->replay()}, Source::kOther, place);
    downloaded_ += download->bytes();
  });
}

void BaseSearch::search_hub() {
  Hub hub;
  const HubModel model{model_.name, model_.revision};
  hub.download(model, missing_files(), options_.run);
  downloaded_ += hub.downloaded_bytes();
  search_snapshot(hub.snapshot(model));
}

void BaseSearch::search_parent() {
  if (options_.forks_followed == kMostForks) {
    fail(Code::kUnsupported, "it is reached through more than the limit of {} forks", kMostForks);
  }
  const Stream parent = open_parent(stream_, model_, options_.seed, options_.run.cancel);
  // No key is asked for. The fork names the manifest by its hash, and each tensor by its own.
  History history(parent, {}, options_.run.cancel);
  const ManifestPtr manifest = history.manifest(model_.version);
  if (manifest->hash != model_.manifest)
    fail(Code::kNotFound, "{} was replaced", parent.describe());
  TensorNames names;
  for (const size_t row : missing_rows()) names.insert(table_.rows[row].info.name);
  CatchUpOptions options = options_;
  ++options.forks_followed;
  const OpenVersion version = with_context(parent.describe(), [&] {
    return open_version(history, manifest, options,
                        names.size() == found_.size() ? std::nullopt : std::optional(names));
  });
  downloaded_ += version.downloaded_bytes;
  take_from(version.weights, Source::kOther, parent.describe());
}

void BaseSearch::search_everywhere() {
  search_this_machine();
  try_place([&] { search_copy(); });
  if (model_.kind == BaseModel::Kind::kHub) try_place([&] { search_hub(); });
  if (model_.kind == BaseModel::Kind::kStream) try_place([&] { search_parent(); });
  if (!missing_rows().empty()) fail_missing();
}

void BaseSearch::fail_missing() const {
  constexpr size_t kMostFindings = 3;
  const std::vector<size_t> missing = missing_rows();
  const BaseTable::Row& first = table_.rows[missing[0]];
  const std::span findings = std::span(findings_).last(std::min(findings_.size(), kMostFindings));
  throw BaseUnavailable(
      cause_,
      fmt::format(
          "the stream builds on {}, and {} of its {} tensors cannot be found, such as {} with "
          "SHA-256 {}{}{}; give {} as the seed, or run `pulse detach` where there is one",
          model_.describe(), missing.size(), found_.size(), quote(first.info.name),
          to_hex(first.sha256), findings.empty() ? "" : ": ", fmt::join(findings, "; "),
          model_.kind == BaseModel::Kind::kStream ? "that stream or a copy of that version"
                                                  : "a copy of it"));
}

}  // namespace pulse
