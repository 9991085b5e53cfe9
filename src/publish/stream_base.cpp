#include "publish/stream_base.h"

#include "base/parallel.h"
#include "hub/hub_model.h"
#include "patch/live_model.h"
#include "receive/base_search.h"
#include "receive/seed.h"

namespace pulse {
namespace {

constexpr std::string_view kSeedFile = "base";

[[noreturn]] void fail_no_shared_tensor(const BaseModel& model, const Layout& base,
                                        const Layout& version) {
  for (const TensorInfo& info : version.tensors()) {
    const std::optional<size_t> namesake = base.find(info.name);
    if (!namesake) continue;
    fail(Code::kWrongBase,
         "the base, {}, shares no tensor with these weights: {} is {} there and {} here; name the "
         "model that the run started from, and publish in its dtype",
         model.describe(), quote(info.name), describe_type(base.tensors()[*namesake]),
         describe_type(info));
  }
  fail(Code::kWrongBase,
       "the base, {}, shares no tensor's name with these weights; name the model that the run "
       "started from, or no base for an adapter",
       model.describe());
}

// Of the base's tensors that the first version has too. Workers need no others.
BaseTable make_table(const BaseModel& model, const Weights& base, const Layout& version,
                     const RunOptions& run) {
  const Layout& layout = *base.layout();
  std::vector<Range> shared = whole_tensors(layout);
  std::erase_if(shared, [&](const Range& whole) {
    return whole.size() == 0 || !find_same(version, layout.tensors()[whole.tensor]);
  });
  if (shared.empty()) fail_no_shared_tensor(model, layout, version);
  const std::vector<uint64_t> crcs = read_range_crcs(base, shared, layout.tensors().size(), run);
  BaseTable table{std::vector<BaseTable::Row>(shared.size())};
  parallel_for(shared.size(), thread_count(run.threads), [&](unsigned, size_t row) {
    const size_t tensor = shared[row].tensor;
    table.rows[row] = {layout.tensors()[tensor], crcs[tensor],
                       tensor_sha256(base, tensor, run.cancel)};
    if (model.kind == BaseModel::Kind::kHub)
      table.rows[row].file = layout.files()[layout.placement(tensor).file].path;
  });
  base.check_unchanged();
  return table;
}

}  // namespace

StreamBase::StreamBase(const PublisherContext& context) : context_(context) {
  const PublisherOptions& options = context.options;
  if (!options.base.empty()) {
    given_ = BaseName::parse(options.base);
    seed_ = given_->seed;
  } else if (!options.state.empty()) {
    seed_ = text_of(read_file(options.state / kSeedFile, kMaxRecordBytes).value_or(Bytes()));
  }
}

fs::path StreamBase::seed() const {
  try {
    check_seed_exists(seed_);
    return seed_;
  } catch (const Error&) {
    return {};
  }
}

// Each run of `pulse publish` is a new process, and only the first need name the base.
void StreamBase::remember_seed() const {
  if (context_.options.state.empty()) return;
  replace_file(context_.options.state / kSeedFile, view_of(seed_.string()),
               Durability::kSurvivesPowerLoss);
}

void StreamBase::follow(const CommitLog::View& stream, const Cancel& cancel) {
  const PublisherOptions& options = context_.options;
  release_if_unused(cancel);
  stream_is_new_ = !stream.head;
  named_ = stream.head ? stream.head->base_model : std::nullopt;
  has_left_ = stream.head && !stream.anchor.on_base;
  if (!given_) return;
  if (stream_is_new_) {
    named_ = with_context("the base", [&] {
      return given_->resolve(context_.direct, options.key,
                             {options.threads, cancel, options.observer});
    });
  } else if (!named_) {
    return options.observer.note("the base is not used, since a stream gets its base at version 0");
  } else if (!has_left_) {
    given_->check_is(*named_, context_.retrying, cancel);
  }
  remember_seed();
}

std::optional<BaseModel> StreamBase::for_anchor() const {
  return has_left_ || (open_ && open_->has_failed) ? std::nullopt : named_;
}

// No patch leads to a full version, so running workers must take it too. One whose own weights were
// its only copy of the base has overwritten them by now.
std::optional<BaseModel> StreamBase::for_full_version() const {
  return stream_is_new_ || (named_ && can_be_downloaded(*named_)) ? for_anchor() : std::nullopt;
}

void StreamBase::note_full_copy(bool on_base) {
  has_left_ = !on_base;
  // If the first version does not need the base, none will, and the stream keeps format 1.
  if (!on_base) release_if_unused(context_.stop);
  if (stream_is_new_ && named_ && named_->kind == BaseModel::Kind::kCheckpoint) {
    context_.options.observer.note(
        fmt::format("keep {} as it is: the stream needs that base until `pulse detach` has run",
                    quote(seed_.string())));
  }
  stream_is_new_ = false;
}

void StreamBase::release_if_unused(const Cancel& cancel) {
  if (!stream_is_new_ || !named_) return;
  release_parent(context_.direct, *named_, seed_, {1, cancel, context_.options.observer});
  named_.reset();
}

// A rank that read all of the base to verify it would do work in proportion to the whole model.
// `check_base_was_read` covers what the ranks do read.
CatchUpOptions StreamBase::search_options(const RunOptions& run, bool verifies) const {
  return {{context_.options.spool, {}, !verifies, run.observer}, run, seed()};
}

std::shared_ptr<const Weights> StreamBase::open_by_name(const BaseModel& model,
                                                        const RunOptions& run) const {
  if (!given_) fail(Code::kInvalidArgument, "every rank must be given the base");
  if (model.kind == BaseModel::Kind::kCheckpoint) return open_seed(seed_, run);
  if (model.kind == BaseModel::Kind::kHub)
    return open_seed(HubModel{model.name, model.revision}.text(), run);
  History history(open_parent(context_.direct, model, seed_, run.cancel), {}, run.cancel);
  CatchUpOptions options = search_options(run, context_.ranks.leads());
  options.seed.clear();
  options.forks_followed = 1;
  try {
    return open_version(history, history.manifest(model.version), options).weights;
  } catch (const BaseUnavailable& error) {
    if (error.code() != Code::kWrongBase) throw;
    fail(error.code(), "run `pulse detach` on the parent first, since its own base is missing: {}",
         error.what());
  }
}

void StreamBase::open_for_new_stream(BaseModel model, const Layout* layout, const RunOptions& run) {
  std::shared_ptr<const Weights> weights;
  const auto report = [&] {
    weights = with_context("the base", [&] { return open_by_name(model, run); });
    return Bytes();
  };
  const Bytes table =
      context_.ranks.agree(Ranks::Channel::kForeground, report, [&](const std::vector<Bytes>&) {
        Bytes encoded = make_table(model, *weights, *layout, run).encode();
        if (encoded.size() > kMaxObjectBytes) {
          fail(Code::kInvalidArgument,
               "the table of the base's tensors is over the limit of {} bytes", kMaxObjectBytes);
        }
        return encoded;
      });
  model.table = {table.size(), sha256(table)};
  auto base = std::make_shared<OpenBase>();
  base->table = BaseTable::decode(table);
  auto tensors = std::make_shared<BaseTensors>();
  for (const BaseTable::Row& row : base->table.rows) {
    // Reading a tensor that this rank's base lacks throws, which then stops all ranks.
    const std::optional<size_t> found = find_same(*weights->layout(), row.info);
    tensors->entries[row.info.name] = {row.info, found ? weights : nullptr, found.value_or(0)};
    model.bytes += row.info.bytes();
  }
  base->model = model;
  base->tensors = std::move(tensors);
  open_ = std::move(base);
  if (context_.ranks.leads()) named_ = model;
}

void StreamBase::find_again(const BaseModel& model, const RunOptions& run) {
  auto base = std::make_shared<OpenBase>();
  base->model = model;
  base->table = fetch_base_table(context_.direct.access(), model, run.cancel);
  BaseSearch search(context_.direct, model, base->table,
                    search_options(run, context_.ranks.alone()));
  search.search_everywhere();
  base->tensors = search.tensors();
  open_ = std::move(base);
}

OpenBasePtr StreamBase::agree_on_use(const BaseModel& model, const Mirror::Slots& slots,
                                     const Layout* layout, const Cancel& cancel) {
  const PublisherOptions& options = context_.options;
  const RunOptions run{options.threads, cancel, options.observer};
  const bool is_new = model.table.bytes == 0;
  if (is_new) open_for_new_stream(model, layout, run);
  const auto report = [&] {
    ByteWriter out;
    try {
      if (!open_ || (!is_new && open_->model.table.hash != model.table.hash))
        find_again(model, run);
      if (!open_->has_failed) out.fixed(estimate_sizes(slots, *open_, options.codec, run));
    } catch (const Error& error) {
      cancel.check();
      if (is_new) throw;
      options.observer.warn(
          fmt::format("full copies will no longer build on the base: {}", error.what()));
    }
    return out.take();
  };
  const auto decide = [&](const std::vector<Bytes>& messages) {
    CopySizes all;
    for (const Bytes& message : messages) {
      if (message.empty()) return Bytes();
      const auto sizes = ByteReader(message, "a rank's estimate").fixed<CopySizes>();
      all = {all.dense + sizes.dense, all.on_base + sizes.on_base};
    }
    // A smaller saving is within the error of the estimate, and not worth needing the base for.
    if (all.on_base * 10 <= all.dense * 9) return Bytes{1};
    if (is_new) {
      options.observer.warn(
          fmt::format("the base is not used: the weights are so far from {} that a patch on it "
                      "is no smaller than a full copy; is it the model that the run started from?",
                      model.describe()));
    } else {
      options.observer.note(
          "the weights have moved so far from the base that full copies no longer build on it");
    }
    return Bytes();
  };
  if (context_.ranks.agree(Ranks::Channel::kForeground, report, decide).empty()) open_.reset();
  return open_;
}

}  // namespace pulse
