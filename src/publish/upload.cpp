#include "publish/upload.h"

#include "stream/crc_list.h"
#include "stream/wire.h"

namespace pulse {
namespace {

std::vector<Part> read_parts(const std::vector<Bytes>& messages, const Layout& layout,
                             Codec codec) {
  std::vector<Part> parts;
  for (const Bytes& message : messages) {
    ByteReader in(message, "a rank's list of objects");
    std::vector<size_t> numbers(in.count(1));
    for (size_t& number : numbers) number = layout.find(in.text()).value();
    for (size_t objects = in.count(1); objects > 0; --objects) {
      Part& part = parts.emplace_back(Part{in.text(), in.fixed<Hash>()});
      for (size_t groups = in.count(1); groups > 0; --groups) {
        const uint64_t bytes = in.varint();
        std::vector<Range> chunks(in.count(1));
        for (Range& chunk : chunks) chunk = read_range(in, numbers);
        part.groups.push_back(group_entry(layout, codec, chunks, bytes));
      }
    }
    in.expect_end();
  }
  return parts;
}

}  // namespace

Upload::Upload(Stream stream, Settings settings)
    : stream_(std::move(stream)),
      observer_(std::move(settings.observer)),
      rank_(settings.rank),
      folder_(std::move(settings.folder)),
      object_bytes_(settings.object_bytes),
      stop_(settings.stop.child()),
      spool_(std::move(settings.spool), stream_.access().spool_memory) {}

void Upload::start(Pool& pool, std::function<void()> before_each) {
  const std::lock_guard lock(starting_);
  pool_ = &pool;
  before_each_ = std::move(before_each);
  for (Object& object : objects_) send(object);
}

void Upload::add(EncodedGroup group) {
  open_bytes_ += group.payload.size();
  open_.push_back(std::move(group));
  if (open_bytes_ >= object_bytes_) close_object();
}

void Upload::close_object() {
  if (open_.empty()) return;
  Object object{fmt::format("part-{}-{}", rank_, objects_.size())};
  ByteWriter magic;
  kObjectMagic.write(magic);
  Bytes body = magic.take();
  body.reserve(body.size() + std::exchange(open_bytes_, 0));
  for (EncodedGroup& group : std::exchange(open_, {})) {
    body.insert(body.end(), group.payload.begin(), group.payload.end());
    object.groups.push_back({std::move(group.chunks), group.payload.size()});
  }
  closed_bytes_ += body.size();
  object.item = spool_.put(std::move(body));
  const std::lock_guard lock(starting_);
  objects_.push_back(std::move(object));
  if (pool_ != nullptr) send(objects_.back());
}

void Upload::send(Object& object) {
  object.task = pool_->submit([self = shared_from_this(), &object] {
    if (self->before_each_) self->before_each_();
    self->stop_.check();
    const Spool::Item item = std::move(object.item);
    object.hash =
        store_object(*self->stream_.access().store, keys::object(self->folder(), object.name),
                     *self->spool_.whole(item), self->stop_);
    self->spool_.discard(item);
    self->observer_.progress({"upload", self->sent_bytes_ += item.bytes, self->closed_bytes_});
  });
}

Bytes Upload::finish(std::span<const std::string> names) {
  ByteWriter out;
  out.varint(names.size());
  for (const std::string& name : names) out.text(name);
  out.varint(objects_.size());
  for (const Object& object : objects_) {
    if (const std::exception_ptr failure = object.task.outcome(stop_)) {
      cancel();
      std::rethrow_exception(failure);
    }
    out.text(object.name);
    out.raw(object.hash);
    out.varint(object.groups.size());
    for (const Group& group : object.groups) {
      out.varint(group.bytes);
      out.varint(group.chunks.size());
      for (const Range& chunk : group.chunks) write_range(out, chunk);
    }
  }
  return out.take();
}

Payload Upload::store_index(const Manifest& manifest, const Layout* base, const Layout& layout,
                            const std::vector<Bytes>& descriptions,
                            std::optional<uint64_t> changed_from_model,
                            const Cancel& cancel) const {
  const Codec codec = base == nullptr && !changed_from_model ? Codec::kDense : manifest.codec;
  PatchIndex index = index_between(base, layout, codec, manifest.counts.changed);
  if (base == nullptr) {
    index.counts.changed = changed_from_model.value_or(index.counts.elements);
    index.on_base_model = changed_from_model.has_value();
  } else {
    index.base = manifest.base;
  }
  index.target = manifest.target;
  index.sha256 = manifest.sha256;
  index.parts = read_parts(descriptions, layout, codec);
  return pulse::store_index(stream_.access(), folder_, index, cancel);
}

void Upload::send_crc_list(std::span<const uint64_t> crcs) {
  crc_list_ = pool_->submit([store = stream_.access().store, key = keys::crc_list(folder_),
                             body = encode_crc_list(crcs), stop = stop_] {
    stop.check();
    store_object(*store, key, body, stop);
  });
}

}  // namespace pulse
