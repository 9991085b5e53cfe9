#include "stream/download.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"

namespace pulse {
namespace {

template <typename Action>
void as_link(size_t link, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    // Within a stream, a patch that does not follow on is damage.
    throw LinkError(error.code() == Code::kWrongBase ? Error(Code::kCorrupt, error.what()) : error,
                    link);
  }
}

bool holds(const fs::path& file, const Payload::Object& expected) {
  try {
    const std::optional<Bytes> bytes = read_file(file, expected.bytes);
    return bytes && sha256(*bytes) == expected.hash;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

VersionPayload VersionPayload::of_version(const Manifest& manifest) {
  return {manifest.version, false, manifest.data, manifest.base, manifest.target};
}

VersionPayload VersionPayload::of_anchor(const Manifest& manifest, Payload data) {
  return {manifest.version, true, std::move(data), std::nullopt, manifest.target};
}

std::vector<std::shared_ptr<const PatchIndex>> fetch_indexes(
    const StreamAccess& access, std::span<const VersionPayload> payloads, const Cancel& cancel) {
  std::vector<std::shared_ptr<const PatchIndex>> indexes(payloads.size());
  parallel_for(payloads.size(), access.workers(access.transfers), [&](unsigned, size_t link) {
    const VersionPayload& payload = payloads[link];
    as_link(link, [&] {
      indexes[link] = fetch_index(access, payload.data, payload.base, payload.target, cancel);
    });
  });
  return indexes;
}

std::optional<Spool::Item> FetchedObjects::find(const Id& id) {
  const std::lock_guard lock(mutex_);
  const auto found = items_.find(id);
  return found == items_.end() ? std::nullopt : std::optional(found->second);
}

Spool::Item FetchedObjects::put(const Id& id, Bytes bytes) {
  Spool::Item item = spool_.put(std::move(bytes));
  const std::lock_guard lock(mutex_);
  items_.emplace(id, item);
  return item;
}

void FetchedObjects::keep_only(const std::set<Id>& wanted) {
  const std::lock_guard lock(mutex_);
  std::erase_if(items_, [&](const auto& entry) {
    if (wanted.contains(entry.first)) return false;
    spool_.discard(entry.second);
    return true;
  });
}

void discard_cache(const fs::path& cache) {
  std::error_code ignored;
  if (!cache.empty()) fs::remove_all(cache, ignored);
}

Download::Download(Stream stream, std::vector<VersionPayload> payloads, const LayoutPtr& start,
                   const Weights* base, DownloadOptions options, const Cancel& cancel)
    : stream_(std::move(stream)),
      options_(std::move(options)),
      stop_(cancel.child()),
      pool_(stream_.access().workers(stream_.access().transfers)) {
  if (!options_.fetched)
    options_.fetched = std::make_shared<FetchedObjects>(stream_, options_.spool);
  const auto indexes = fetch_indexes(stream_.access(), payloads, cancel);
  Chain chain(start, options_.base_model);
  for (size_t link = 0; link < payloads.size(); ++link) {
    const size_t first = objects_.size();
    as_link(link, [&] {
      chain.append(indexes[link], add_objects(link, payloads[link], *indexes[link]));
    });
    total_ += payloads[link].data.bytes;
    if (options_.subset) skip_unwanted(first, chain.links().back());
    fetched_ += payloads[link].data.bytes - indexes[link]->part_bytes();
  }
  arrived_ = fetched_.load();
  last_arrival_ = std::chrono::steady_clock::now();
  replay_.emplace(std::move(chain), base, options_.subset);
  if (!options_.cache.empty() && !payloads.empty() && !payloads[0].base) prune_cache();
  prune_fetched();
  if (options_.on_demand) return;

  std::vector<Object*> order;
  for (Object& object : objects_) {
    if (object.wanted) order.push_back(&object);
  }
  std::stable_sort(order.begin(), order.end(), [](const Object* left, const Object* right) {
    return left->first_needed < right->first_needed;
  });
  for (Object* object : order) this->start(*object);
}

Download::~Download() {
  stop_.cancel();
  pool_.stop();
}

PartReader Download::add_objects(size_t link, const VersionPayload& payload,
                                 const PatchIndex& index) {
  const size_t first = objects_.size();
  for (const Part& part : index.parts) {
    Object& object = objects_.emplace_back(
        Object{link, keys::object(payload.data.folder, part.name), {part.bytes(), part.hash}});
    if (!payload.base && !options_.cache.empty())
      object.cached = options_.cache / to_hex(part.hash);
    uint64_t lowest = index.counts.dense_bytes;
    for (const GroupEntry& group : part.groups) {
      for (const Span& span : group.spans) lowest = std::min(lowest, span.begin);
    }
    object.first_needed =
        static_cast<double>(lowest) / static_cast<double>(index.counts.dense_bytes + 1);
  }
  return [this, first](size_t part, uint64_t offset, uint64_t size) {
    Object& object = objects_[first + part];
    start(object).wait(stop_);
    if (object.item.memory) return PartBytes(ByteView(*object.item.memory).subspan(offset, size));
    return PartBytes(object.cached.empty()
                         ? options_.fetched->spool().read(object.item, offset, size)
                         : File::open(object.cached).read(offset, size));
  };
}

// The link's objects are the last ones, from `first` on.
void Download::skip_unwanted(size_t first, const Link& link) {
  const Layout& layout = *link.new_layout;
  std::vector<bool> wanted(link.index->parts.size());
  for (const auto& [span, group] : link.spans) {
    const size_t part = link.groups[group].part;
    const size_t last = layout.tensor_at(span.end - 1);
    for (size_t tensor = layout.tensor_at(span.begin); tensor <= last && !wanted[part]; ++tensor)
      wanted[part] = is_wanted(options_.subset, layout.tensors()[tensor]);
  }
  for (size_t part = 0; part < wanted.size(); ++part) {
    Object& object = objects_[first + part];
    object.wanted = wanted[part];
    if (!object.wanted) total_ -= object.expected.bytes;
  }
}

void Download::prune_cache() const {
  make_folders(options_.cache);
  std::set<fs::path> wanted;
  for (const Object& object : objects_) wanted.insert(object.cached);
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(options_.cache, ignored)) {
    if (!wanted.contains(entry.path())) fs::remove(entry.path(), ignored);
  }
}

void Download::prune_fetched() const {
  std::set<FetchedObjects::Id> wanted;
  for (const Object& object : objects_) wanted.insert(object.id());
  options_.fetched->keep_only(wanted);
}

Task Download::start(Object& object) {
  const std::lock_guard lock(mutex_);
  if (!object.task) object.task = pool_.submit([this, &object] { fetch(object); });
  return *object.task;
}

void Download::fetch(Object& object) {
  if (std::optional<Spool::Item> kept = options_.fetched->find(object.id())) {
    object.item = *std::move(kept);
  } else if (object.cached.empty() || !holds(object.cached, object.expected)) {
    Bytes bytes = fetch_object(stream_.access(), object.key, object.expected, stop_);
    with_context(object.key, [&] { kObjectMagic.check(bytes); });
    fetched_ += bytes.size();
    if (object.cached.empty()) {
      object.item = options_.fetched->put(object.id(), std::move(bytes));
    } else {
      replace_file(object.cached, bytes, Durability::kSurvivesProcess);
    }
  }
  last_arrival_ = std::chrono::steady_clock::now();
  options_.observer.progress({"download", arrived_ += object.expected.bytes, total_});
}

void Download::check_decodes_to(const Hash& digest, const RunOptions& run) const {
  verify_digest(*replay_, replay_all(*replay_, run, nullptr).crcs, digest, {}, run);
}

void Download::wait() {
  for (Object& object : objects_) {
    if (object.wanted) as_link(object.link, [&] { start(object).wait(stop_); });
  }
}

}  // namespace pulse
