#include "host/messages.h"

#include <array>

#include "stream/wire.h"

namespace pulse::host {
namespace {

constexpr std::string_view kSubject = "a message of the host's service";

void write_strings(ByteWriter& out, const std::vector<std::string>& strings) {
  out.varint(strings.size());
  for (const std::string& text : strings) out.text(text);
}

std::vector<std::string> read_strings(ByteReader& in) {
  std::vector<std::string> strings(in.count(1));
  for (std::string& text : strings) text = in.text();
  return strings;
}

auto plain_fields_of(auto& arrival) {
  auto& info = arrival.info;
  return std::tie(info.version, info.step, info.time, info.full, info.codec, info.bytes,
                  info.counts, info.retention, info.non_finite, info.reverts_to, info.on_base,
                  arrival.anchor, arrival.from_seed, arrival.repaired, arrival.patches,
                  arrival.downloaded_bytes, arrival.plan, arrival.download, arrival.apply,
                  arrival.commit, arrival.lag);
}

auto texts_of(auto& info) {
  return std::array{&info.stream_id, &info.writer, &info.digest,
                    &info.sha256,    &info.signer, &info.base};
}

void write_arrival(ByteWriter& out, const Arrival& arrival) {
  std::apply([&](const auto&... field) { (out.fixed(field), ...); }, plain_fields_of(arrival));
  for (const std::string* text : texts_of(arrival.info)) out.text(*text);
  write_texts(out, arrival.info.metadata);
}

Arrival read_arrival(ByteReader& in) {
  Arrival arrival;
  std::apply([&]<typename... Field>(Field&... field) { ((field = in.fixed<Field>()), ...); },
             plain_fields_of(arrival));
  for (std::string* text : texts_of(arrival.info)) *text = in.text();
  arrival.info.metadata = read_texts(in);
  return arrival;
}

}  // namespace

Hash tensors_digest(const Layout& layout) {
  return weights_digest(layout, std::vector<uint64_t>(layout.tensors().size()));
}

Description Description::of(const Manifest& manifest, const Layout& layout) {
  Description description{layout.tensors(), host::tensors_digest(layout), {}, {manifest.info()}};
  for (const char* name : {"config.json", "adapter_config.json"}) {
    if (const FileEntry* file = layout.find_file(name)) {
      description.configs[name] = text_of(*file->content);
    }
  }
  return description;
}

Bytes Description::encode() const {
  ByteWriter out;
  out.varint(tensors.size());
  for (const TensorInfo& info : tensors) write_info(out, info);
  out.fixed(tensors_digest);
  write_texts(out, configs);
  write_arrival(out, arrival);
  return out.take();
}

Description Description::decode(ByteView bytes) {
  ByteReader in(bytes, kSubject);
  std::vector<TensorInfo> tensors(in.count(1));
  for (TensorInfo& info : tensors) info = read_info(in);
  return {std::move(tensors), in.fixed<Hash>(), read_texts(in), read_arrival(in)};
}

Bytes Wish::encode() const {
  ByteWriter out;
  out.fixed(tensors_digest);
  out.varint(slices.size());
  for (const Slice& slice : slices) slice.write(out);
  write_strings(out, names);
  return out.take();
}

Wish Wish::decode(ByteReader& in) {
  Wish wish{in.fixed<Hash>(), {}, {}};
  wish.slices.resize(in.count(1));
  for (Slice& slice : wish.slices) slice = Slice::read(in);
  wish.names = read_strings(in);
  return wish;
}

Bytes Grant::encode() const {
  ByteWriter out;
  out.fixed(facts);
  write_arrival(out, arrival);
  write_strings(out, warnings);
  write_all(out, kinds);
  write_all(out, crcs);
  write_all(out, places);
  return out.take();
}

Grant Grant::decode(ByteView bytes) {
  ByteReader in(bytes, kSubject);
  Grant grant;
  grant.facts = in.fixed<Facts>();
  grant.arrival = read_arrival(in);
  grant.warnings = read_strings(in);
  grant.kinds = read_all<Update::Change>(in);
  grant.crcs = read_all<uint64_t>(in);
  grant.places = read_all<Place>(in);
  return grant;
}

}  // namespace pulse::host
