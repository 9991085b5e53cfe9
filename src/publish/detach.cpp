#include "publish/upload.h"
#include "receive/base_search.h"
#include "receive/seed.h"
#include "stream/timed_stream.h"

namespace pulse {
namespace {

enum class CopyState : uint8_t { kAbsent, kDamaged, kSound };

CopyState check_copy(const StreamAccess& access, const BaseModel& model, const Cancel& cancel) {
  try {
    const std::optional<VersionPayload> copy = find_base_copy(access, model, cancel);
    if (!copy) return CopyState::kAbsent;
    check_objects(access, copy->data, {}, copy->target, cancel);
    return CopyState::kSound;
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    return CopyState::kDamaged;
  }
}

BaseTensorsPtr gather_for_copy(const Stream& stream, const BaseModel& model, const BaseTable& table,
                               const fs::path& seed, const RunOptions& run) {
  BaseSearch search(stream, model, table, {{spool_folder({}), {}, false, run.observer}, run, seed});
  try {
    search.search_everywhere();
  } catch (const BaseUnavailable& error) {
    if (error.code() != Code::kWrongBase) throw;
    fail(error.code(),
         "{}; if it is lost for good, `pulse publish --full` of any checkpoint lets the stream go "
         "on without it",
         error.what());
  }
  return search.tensors();
}

BaseCopy upload_copy(const Stream& stream, const BaseTable& table, const BaseTensors& tensors,
                     const RunOptions& run) {
  const StreamAccess& access = stream.access();
  std::vector<TensorInfo> infos;
  std::vector<std::string> names;
  std::vector<uint64_t> crcs;
  std::vector<Segment> segments;
  for (const BaseTable::Row& row : table.rows) {
    const BaseTensors::Entry* entry = tensors.find(row.info);
    segments.push_back({{segments.size(), 0, row.info.bytes()},
                        row.info.dtype,
                        [entry](uint64_t offset, MutableByteView scratch) {
                          return entry->read(offset, scratch);
                        }});
    infos.push_back(row.info);
    names.push_back(row.info.name);
    crcs.push_back(row.crc);
  }
  const LayoutPtr layout = standard_layout(std::move(infos), {}, {});
  Manifest described;
  described.target = {weights_digest(*layout, crcs), layout->files_digest()};

  Pool transfers(access.workers(access.transfers));
  const auto upload = std::make_shared<Upload>(
      stream, Upload::Settings{.folder = std::string(keys::kBaseCopyFolder) + random_hex(8),
                               .object_bytes = access.object_bytes,
                               .spool = spool_folder({}),
                               .observer = run.observer,
                               .stop = run.cancel});
  upload->start(transfers);
  try {
    PatchEncoder encoder(Codec::kDense, run, layout->total_bytes(),
                         [&](EncodedGroup group) { upload->add(std::move(group)); });
    encoder.add(segments);
    if (range_crcs(encoder.finish().after, crcs.size()) != crcs)
      fail(Code::kIo, "the base changed while it was being read");
    upload->close_object();
    return {described.target,
            upload->store_index(described, nullptr, *layout, {upload->finish(names)}, std::nullopt,
                                run.cancel)};
  } catch (...) {
    upload->cancel();
    throw;
  }
}

}  // namespace

Detached detach(const Stream& stream, const fs::path& seed, const RunOptions& run) {
  require_writable(*stream.access().store, "detach");
  check_seed_exists(seed);
  const PatientStream patient(stream, run.observer);
  const StreamAccess& access = patient.stream().access();
  const std::optional<BaseModel> model =
      History(patient.stream(), {}, run.cancel).head()->base_model;
  if (!model) return {};

  Detached result{model->describe()};
  const CopyState before = check_copy(access, *model, run.cancel);
  if (before != CopyState::kSound) {
    const BaseTable table = fetch_base_table(access, *model, run.cancel);
    const BaseCopy copy = upload_copy(
        patient.stream(), table, *gather_for_copy(patient.stream(), *model, table, seed, run), run);
    if (before == CopyState::kAbsent) {
      static_cast<void>(access.store->create(keys::base_copy(*model), copy.encode(), run.cancel));
    } else {
      access.store->put(keys::base_copy(*model), copy.encode(), false, run.cancel);
    }
    result.uploaded_bytes = copy.data.bytes;
  }
  remove_other_base_copies(access, *model, run.cancel);
  // The user may now delete the base.
  if (before != CopyState::kSound && check_copy(access, *model, run.cancel) != CopyState::kSound) {
    fail(Code::kCorrupt, "the copy of the base does not read back as it was written; try again");
  }
  // The pin stays, since the fork's replicas need the parent until they have the copy too.
  if (!model->pin.empty()) {
    run.observer.note(
        fmt::format("once any replicas of this stream have been copied again, `pulse unpin` of {} "
                    "lets the parent collect that version",
                    model->pin));
  }
  return result;
}

}  // namespace pulse
