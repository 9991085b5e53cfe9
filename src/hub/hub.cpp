#include "hub/hub.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/parallel.h"
#include "base/text.h"
#include "checkpoint/scan.h"
#include "store/http/url.h"
#include "tensor/shard_index.h"

namespace pulse {
namespace {

constexpr uint64_t kMaxAnswerBytes = 16 * kMiB;

// Hugging Face's libraries take more words for "true" than PULSE's own settings do.
bool is_switched_on(const std::string& value) {
  const std::string word = lower_case(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

fs::path path_setting(const Environment& environment, std::initializer_list<std::string_view> names,
                      const fs::path& otherwise) {
  const std::string value = environment.first_of(names);
  if (value.empty()) return otherwise;
  return value.starts_with("~/") ? environment.get("HOME") + value.substr(1) : value;
}

std::string first_line_of(const fs::path& file) {
  const Bytes content = read_file(file, 64 * kKiB).value_or(Bytes());
  return std::string(trimmed(text_of(content)));
}

// The files that transformers would load. Some repositories also hold the weights in a second form.
std::vector<std::string> choose_weights(std::vector<std::string> names) {
  std::erase_if(names, [](const std::string& name) { return !is_weights_file_name(name); });
  if (std::ranges::count(names, kSingleFileName) != 0) return {std::string(kSingleFileName)};
  const auto is_other = [](const std::string& name) { return !name.starts_with("model"); };
  if (!std::ranges::all_of(names, is_other)) std::erase_if(names, is_other);
  return names;
}

void hash_start_of(const File& file, uint64_t bytes, Sha256& hash, const Cancel& cancel) {
  Bytes piece(kMiB);
  for (uint64_t at = 0; at < bytes; at += piece.size()) {
    cancel.check();
    const MutableByteView part = MutableByteView(piece).first(std::min(kMiB, bytes - at));
    file.read(at, part);
    hash.update(part);
  }
}

bool is_sound_blob(const fs::path& path, uint64_t bytes, const std::optional<Hash>& expected,
                   const Cancel& cancel) {
  std::error_code absent;
  if (!expected || fs::file_size(path, absent) != bytes) return false;
  Sha256 hash;
  hash_start_of(File::open(path), bytes, hash, cancel);
  return hash.finish() == *expected;
}

void link_to_blob(const fs::path& link, const std::string& blob) {
  make_folders(link.parent_path());
  const fs::path pending = link.parent_path() / new_pending_name();
  std::error_code error;
  fs::create_symlink(fs::path("../../blobs") / blob, pending, error);
  if (error) fail(Code::kIo, "cannot make the link {}: {}", quote(link.string()), error.message());
  move_entry(pending, link);
}

}  // namespace

Hub::Hub(Environment environment) : environment_(std::move(environment)) {
  const fs::path caches =
      path_setting(environment_, {"XDG_CACHE_HOME"}, fs::path(environment_.get("HOME")) / ".cache");
  home_ = path_setting(environment_, {"HF_HOME"}, caches / "huggingface");
  cache_ = fs::absolute(
      path_setting(environment_, {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home_ / "hub"));
}

fs::path Hub::repository_folder(const HubModel& model) const {
  std::string name = model.repository;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return cache_ / ("models--" + name);
}

fs::path Hub::snapshot(const HubModel& model) const {
  return repository_folder(model) / "snapshots" / model.revision;
}

std::vector<fs::path> Hub::other_snapshots(const HubModel& model) const {
  std::vector<fs::path> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(snapshot(model).parent_path(), absent)) {
    if (entry.path() != snapshot(model)) found.push_back(entry.path());
  }
  return found;
}

std::string Hub::url(const std::string& path) const {
  const std::string endpoint = environment_.get("HF_ENDPOINT");
  return Url::parse(endpoint.empty() ? "https://huggingface.co" : endpoint, "HF_ENDPOINT").text() +
         "/" + path;
}

FileFetcher& Hub::fetcher() {
  if (fetcher_) return *fetcher_;
  if (is_switched_on(environment_.first_of({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}))) {
    fail(Code::kNotFound, "the cache in {} lacks it, and offline mode (HF_HUB_OFFLINE) is on",
         quote(cache_.string()));
  }
  std::string token;
  if (!is_switched_on(environment_.get("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) {
    token = environment_.first_of({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
    if (token.empty())
      token = first_line_of(path_setting(environment_, {"HF_TOKEN_PATH"}, home_ / "token"));
  }
  return fetcher_.emplace(environment_, token);
}

Bytes Hub::ask(const HubModel& model, std::string_view question, const Cancel& cancel) {
  FileFetcher& client = fetcher();
  const std::string address =
      url(fmt::format("api/models/{}/{}/{}", model.repository, question,
                      percent_encode(model.revision.empty() ? "main" : model.revision)));
  try {
    return client.get(address, kMaxAnswerBytes, cancel);
  } catch (const Error& error) {
    const bool refused = error.code() == Code::kDenied || error.code() == Code::kNotFound;
    fail(error.code(), "the Hub at {} does not give it: {}{}", url(""), error.what(),
         refused ? "; a private or gated model needs HF_TOKEN" : "");
  }
}

Hub::Listing Hub::list_weights(const HubModel& model, const Cancel& cancel) {
  const Bytes answer = ask(model, "tree", cancel);
  Listing files;
  try {
    for (const nlohmann::json& entry : nlohmann::json::parse(answer)) {
      const std::string name = entry.at("path");
      if (!is_weights_file_name(name)) continue;
      const std::string blob = (entry.contains("lfs") ? entry.at("lfs") : entry).at("oid");
      const ListedFile file{entry.at("size"), blob, hash_from_hex(blob)};
      if (!file.sha256 && !is_commit(blob))
        fail(Code::kCorrupt, "the Hub lists no hash for {}", quote(name));
      files[name] = file;
    }
  } catch (const nlohmann::json::exception&) {
    fail(Code::kCorrupt, "the server at {} does not list files as a Hub does", url(""));
  }
  return files;
}

// Null unless the cache has all of the weights.
std::unique_ptr<Checkpoint> Hub::open_cached(const HubModel& model) const {
  try {
    std::vector<std::string> files = choose_weights(names_in(snapshot(model)));
    if (files.empty()) return nullptr;
    auto weights = Checkpoint::open(snapshot(model), {.only_files = std::move(files)});
    check_no_shard_is_missing(*weights->layout());
    return weights;
  } catch (const Error&) {
    return nullptr;
  }
}

HubModel Hub::at_commit(const HubModel& model, const Cancel& cancel) {
  if (is_commit(model.revision)) return model;
  return with_context(model.text(), [&] {
    HubModel found{model.repository,
                   first_line_of(repository_folder(model) / "refs" /
                                 (model.revision.empty() ? "main" : model.revision))};
    if (is_commit(found.revision) && open_cached(found)) return found;
    const auto answer = nlohmann::json::parse(ask(model, "revision", cancel), nullptr, false);
    const bool has_commit = answer.contains("sha") && answer["sha"].is_string();
    found.revision = has_commit ? answer["sha"].get<std::string>() : "";
    if (!is_commit(found.revision))
      fail(Code::kCorrupt, "the server at {} names no commit", url(""));
    return found;
  });
}

std::unique_ptr<Checkpoint> Hub::open(const HubModel& model, const RunOptions& run) {
  if (std::unique_ptr<Checkpoint> cached = open_cached(model)) return cached;
  return with_context(model.text(), [&] {
    std::vector<std::string> names;
    for (const auto& entry : list_weights(model, run.cancel)) names.push_back(entry.first);
    names = choose_weights(std::move(names));
    if (names.empty()) fail(Code::kNotFound, "it has no safetensors files at its top level");
    download(model, {names.begin(), names.end()}, run);
    return Checkpoint::open(snapshot(model), {.only_files = names});
  });
}

void Hub::download(const HubModel& model, const std::set<std::string>& files,
                   const RunOptions& run) {
  constexpr unsigned kFilesAtOnce = 4;
  const Listing listing = list_weights(model, run.cancel);
  const std::vector<std::string> names(files.begin(), files.end());
  uint64_t total = 0;
  for (const std::string& name : names) {
    if (!listing.contains(name)) fail(Code::kNotFound, "the Hub lists no file {}", quote(name));
    total += listing.at(name).bytes;
  }
  run.observer.note(fmt::format("downloading {} into {}", model.text(), quote(cache_.string())));
  std::atomic<uint64_t> done = 0;
  const auto on_bytes = [&](uint64_t bytes) {
    downloaded_ += bytes;
    run.observer.progress({"download", done += bytes, total});
  };
  parallel_for(names.size(), kFilesAtOnce, [&](unsigned, size_t item) {
    const std::string& name = names[item];
    with_context(quote(name),
                 [&] { fetch_blob(model, name, listing.at(name), run.cancel, on_bytes); });
    link_to_blob(snapshot(model) / name, listing.at(name).blob);
  });
}

void Hub::fetch_blob(const HubModel& model, const std::string& name, const ListedFile& file,
                     const Cancel& cancel, const std::function<void(uint64_t)>& on_bytes) {
  // Hugging Face's libraries take the same lock, so a machine downloads each file once.
  const fs::path folder = repository_folder(model);
  const fs::path locks = cache_ / ".locks" / folder.filename();
  make_folders(locks);
  const File lock = File::open_or_create(locks / (file.blob + ".lock"));
  while (!lock.try_lock()) cancel.sleep(Seconds(0.1));
  const fs::path blob = folder / "blobs" / file.blob;
  if (is_sound_blob(blob, file.bytes, file.sha256, cancel)) return;

  // What an earlier try left is kept, and the download goes on from its end.
  make_folders(blob.parent_path());
  const File partial = File::open_or_create(blob.string() + ".pulse.incomplete");
  uint64_t size = partial.size();
  Sha256 hash;
  hash_start_of(partial, size, hash, cancel);
  const auto append = [&](ByteView bytes) {
    partial.write_behind(size, bytes);
    size += bytes.size();
    hash.update(bytes);
    on_bytes(bytes.size());
  };
  if (size < file.bytes) {
    fetcher().read(url(fmt::format("{}/resolve/{}/{}", model.repository, model.revision,
                                   percent_encode(name))),
                   size, file.bytes - size, append, cancel);
  }
  if (size != file.bytes || (file.sha256 && hash.finish() != *file.sha256)) {
    std::error_code ignored;
    fs::remove(partial.path(), ignored);
    fail(Code::kCorrupt, "what arrived does not have the SHA-256 that the Hub lists");
  }
  partial.sync();
  move_entry(partial.path(), blob);
}

}  // namespace pulse
