#include "stream/base_model.h"

#include "hub/hub_model.h"

namespace pulse {
namespace {

constexpr Magic kBaseTableMagic{"PULSEBM", "the table of a base model"};

}  // namespace

Bytes BaseTable::encode() const {
  ByteWriter out;
  kBaseTableMagic.write(out);
  out.varint(rows.size());
  for (const Row& row : rows) {
    write_info(out, row.info);
    out.fixed(row.crc);
    out.raw(row.sha256);
    out.text(row.file);
  }
  return out.take();
}

BaseTable BaseTable::decode(ByteView bytes) {
  kBaseTableMagic.check(bytes);
  ByteReader in(bytes.subspan(kMagicBytes), kBaseTableMagic.subject);
  BaseTable table;
  for (size_t count = in.count(sizeof(Hash)); count > 0; --count) {
    Row row{read_info(in), in.fixed<uint64_t>(), in.fixed<Hash>(), in.text()};
    if (!table.rows.empty() && table.rows.back().info.name >= row.info.name) {
      fail(Code::kCorrupt, "tensor {} is out of order", quote(row.info.name));
    }
    if (!row.file.empty() && !is_weights_file_name(row.file)) {
      fail(Code::kCorrupt, "{} cannot name a file of a model", quote(row.file));
    }
    try {
      static_cast<void>(row.info.bytes());
    } catch (const Error& error) {
      throw Error(Code::kCorrupt, error.what());
    }
    table.rows.push_back(std::move(row));
  }
  in.expect_end();
  return table;
}

Hash file_identity(const fs::path& file) {
  ByteWriter out;
  out.fixed(File::open(file).stamp());
  return sha256(out.view());
}

namespace keys {

std::string base_table(const BaseModel& model) { return "base/" + to_hex(model.table.hash); }
std::string base_copy(const BaseModel& model) { return base_table(model) + ".json"; }

}  // namespace keys

BaseTable fetch_base_table(const StreamAccess& access, const BaseModel& model,
                           const Cancel& cancel) {
  const std::string key = keys::base_table(model);
  const Bytes bytes = fetch_object(access, key, model.table, cancel);
  return with_context(key, [&] { return BaseTable::decode(bytes); });
}

std::optional<VersionPayload> find_base_copy(const StreamAccess& access, const BaseModel& model,
                                             const Cancel& cancel) {
  const std::string key = keys::base_copy(model);
  return with_retries(access, cancel, [&](bool) -> std::optional<VersionPayload> {
    const std::optional<Bytes> bytes = access.store->get(key, {kMaxRecordBytes, true}, cancel);
    if (!bytes) return std::nullopt;
    const BaseCopy copy = with_context(key, [&] { return BaseCopy::decode(*bytes); });
    return VersionPayload{0, true, copy.data, std::nullopt, copy.state};
  });
}

void remove_other_base_copies(const StreamAccess& access, const BaseModel& model,
                              const Cancel& cancel) {
  const std::string all = fmt::format("{}{}", keys::kData, keys::kBaseCopyFolder);
  const std::vector<StoredObject> objects = access.store->list(std::string(keys::kData), cancel);
  const std::optional<VersionPayload> copy = find_base_copy(access, model, cancel);
  if (!copy) return;
  const std::string kept = fmt::format("{}{}/", keys::kData, copy->data.folder);
  for (const StoredObject& object : objects) {
    if (object.key.starts_with(all) && !object.key.starts_with(kept))
      access.store->remove(object.key, cancel);
  }
}

}  // namespace pulse
