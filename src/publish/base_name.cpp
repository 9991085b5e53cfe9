#include "publish/base_name.h"

#include "base/text.h"
#include "hub/hub.h"
#include "receive/base_search.h"
#include "receive/seed.h"
#include "stream/neighbours.h"
#include "stream/watcher.h"
#include "tensor/json_walk.h"

namespace pulse {
namespace {

// The name by which the fork's readers find the parent. Empty if it is not a neighbour.
std::string name_as_neighbour(const Stream& fork, const Stream& parent, const fs::path& location) {
  const std::string name = own_name(location.string());
  if (!fork.access().open_neighbour || !is_neighbour_name(name)) return "";
  return fork.access().open_neighbour(name)->describe() == parent.describe() ? name : "";
}

void pin_parent(const Stream& parent, BaseModel& model, const std::optional<SigningKey>& key,
                const RunOptions& run) {
  // Each fork has a pin of its own, so that releasing one does not expose another.
  const std::string name = "fork-" + random_hex(8);
  try {
    pin(parent, model.version, name, key, run.cancel);
    model.pin = name;
  } catch (const Error& error) {
    if (error.code() != Code::kDenied) throw;
    fail(error.code(),
         "version {} of the parent cannot be pinned, so its garbage collection would break the "
         "fork; allow this publisher to list the parent and to write under its pins/, or pull "
         "that version and name the folder as the base: {}",
         model.version, error.what());
  }
}

BaseModel resolve_parent(const BaseName& name, const Stream& fork,
                         const std::optional<SigningKey>& key, const RunOptions& run) {
  const Stream parent(name.seed.string(), fork.access().transfers);
  BaseModel model{BaseModel::Kind::kStream, name_as_neighbour(fork, parent, name.seed)};
  std::optional<Position> held;
  Watcher({}).with_selected_version(parent, name.selector, held, run.cancel,
                                    [&](History&, const ManifestPtr& version) {
                                      model.revision = version->stream;
                                      model.version = version->version;
                                      model.manifest = version->hash;
                                    });
  pin_parent(parent, model, key, run);
  if (model.name.empty()) {
    run.observer.warn(
        fmt::format("{} does not lie beside this stream under a name of only letters, digits, '.', "
                    "'_' and '-', so workers must give it as their seed",
                    parent.describe()));
  }
  return model;
}

// Hashes a few tensors, spread over the model. Small ones are often the same in related models.
bool looks_like_base(const Weights& weights, const BaseTable& table, const Cancel& cancel) {
  constexpr size_t kChecked = 3;
  constexpr uint64_t kLargest = 128 * kMiB;
  std::vector<const BaseTable::Row*> shared;
  uint64_t total = 0;
  for (const BaseTable::Row& row : table.rows) {
    if (!find_same(*weights.layout(), row.info)) continue;
    shared.push_back(&row);
    if (row.info.bytes() <= kLargest) total += row.info.bytes();
  }
  uint64_t passed = 0;
  size_t checked = 0;
  for (const BaseTable::Row* row : shared) {
    if (row->info.bytes() > kLargest) continue;
    passed += row->info.bytes();
    if (passed * (kChecked + 1) <= total * (checked + 1)) continue;
    ++checked;
    if (tensor_sha256(weights, *weights.layout()->find(row->info.name), cancel) != row->sha256)
      return false;
  }
  return !shared.empty();
}

}  // namespace

BaseName BaseName::parse(const std::string& text) {
  if (HubModel::parse(text)) return {BaseModel::Kind::kHub, text};
  std::error_code absent;
  const size_t at = fs::exists(text, absent) ? std::string::npos : text.rfind('@');
  const bool selects = at != std::string::npos && text.find('/', at) == std::string::npos &&
                       is_stream(text.substr(0, at));
  const std::string location = selects ? text.substr(0, at) : text;
  if (!is_stream(location)) return {BaseModel::Kind::kCheckpoint, fs::absolute(location)};
  BaseName name{BaseModel::Kind::kStream, absolute_seed(location)};
  if (!selects) return name;
  const std::string choice = text.substr(at + 1);
  name.selector.version = parse_decimal(choice);
  if (name.selector.version) return name;
  keys::pin(choice);
  name.selector.pin = choice;
  return name;
}

BaseModel BaseName::resolve(const Stream& own, const std::optional<SigningKey>& key,
                            const RunOptions& run) const {
  if (kind == BaseModel::Kind::kStream) return resolve_parent(*this, own, key, run);
  if (kind == BaseModel::Kind::kHub) {
    const HubModel model = Hub().at_commit(HubModel::parse(seed.string()).value(), run.cancel);
    return {kind, model.repository, model.revision};
  }
  std::error_code absent;
  if (!fs::exists(seed, absent)) {
    fail(Code::kNotFound,
         "{} does not exist; name a checkpoint, hf://ORG/NAME for the Hub, or STREAM@VERSION",
         quote(seed.string()));
  }
  // A stream may be public, so it gets no more of the path than its last part.
  const std::string label = own_name(seed.string());
  BaseModel model{kind, is_utf8(label) ? label : ""};
  const std::unique_ptr<Checkpoint> checkpoint = Checkpoint::open(seed, {});
  const auto first = std::ranges::find_if(checkpoint->layout()->files(), &FileEntry::holds_tensors);
  model.original = file_identity(checkpoint->is_single_file() ? seed : seed / first->path);
  return model;
}

void BaseName::check_is(const BaseModel& model, const Stream& own, const Cancel& cancel) const {
  bool is_same = true;
  try {
    if (kind == BaseModel::Kind::kCheckpoint) {
      is_same = looks_like_base(*Checkpoint::open(seed, {}),
                                fetch_base_table(own.access(), model, cancel), cancel);
    } else if (kind == BaseModel::Kind::kHub) {
      is_same = model.kind != kind || only_names_base(seed, model);
    } else {
      is_same = model.kind == kind && selector.version.value_or(model.version) == model.version &&
                History(Stream(seed.string()), {}, cancel).head()->stream == model.revision;
    }
  } catch (const Error&) {
    cancel.check();
  }
  if (is_same) return;
  fail(Code::kWrongBase,
       "the stream builds on {}, and {} is another base; name that one or none, or publish to a "
       "new stream",
       model.describe(),
       quote(seed.string() + (selector.version ? fmt::format("@{}", *selector.version) : "")));
}

void release_parent(const Stream& fork, const BaseModel& model, const fs::path& seed,
                    const RunOptions& run) {
  const std::string& name = model.pin;
  if (name.empty()) return;
  try {
    unpin(open_parent(fork, model, seed, run.cancel), name, run.cancel);
  } catch (const Error& error) {
    if (error.code() == Code::kNotFound || error.code() == Code::kCancelled) return;
    run.observer.warn(fmt::format("the parent keeps its pin {}: {}", name, error.what()));
  }
}

}  // namespace pulse
