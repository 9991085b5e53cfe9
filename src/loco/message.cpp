#include "loco/message.h"

#include "base/fail.h"
#include "codec/crc64.h"
#include "patch/magic.h"
#include "tensor/dtype.h"

namespace pulse::loco {
namespace {

constexpr Magic kMessageMagic{"PULSELO", "a LoCo message"};
constexpr size_t kChecksumBytes = sizeof(uint64_t);

}  // namespace

uint64_t model_crc(std::span<const TensorInfo> tensors) {
  ByteWriter table;
  for (const TensorInfo& tensor : tensors) write_info(table, tensor);
  return codec::crc64(table.view());
}

uint64_t settings_crc(const Coding& coding, const LocoOptions& options, unsigned replicas) {
  ByteWriter fields;
  fields.varint(replicas);
  fields.varint(coding.dense ? 0 : coding.value_bits);
  for (const float field : {coding.gain, coding.floor, options.outer_lr, options.outer_momentum}) {
    fields.fixed(field);
  }
  if (coding.rounds_randomly) fields.varint(1);
  return codec::crc64(fields.view());
}

LocoMessage write_message(const Header& header, std::span<const LocoMessage> blocks) {
  ByteWriter front;
  kMessageMagic.write(front);
  for (const uint64_t crc : {header.model, header.settings, header.theta}) front.fixed(crc);
  for (const uint64_t number : {header.round, header.segment, header.rank}) front.varint(number);
  size_t size = kChecksumBytes;
  for (const LocoMessage& block : blocks) {
    front.varint(block.bytes.size());
    size += block.bytes.size();
  }

  LocoMessage message{front.take()};
  Bytes& bytes = message.bytes;
  size += bytes.size();
  bytes.reserve(size);
  for (const LocoMessage& block : blocks) {
    bytes.insert(bytes.end(), block.bytes.begin(), block.bytes.end());
    message.entries += block.entries;
  }
  const uint64_t checksum = codec::crc64(bytes);
  bytes.resize(size);
  store(&bytes[size - kChecksumBytes], checksum);
  return message;
}

OpenMessage open_message(ByteView bytes, const Header& expected, size_t blocks) {
  // Every version ends in this checksum, so that damage is never taken for a newer version.
  const ByteView body = bytes.first(bytes.size() - std::min(bytes.size(), kChecksumBytes));
  if (body.empty() || codec::crc64(body) != load<uint64_t>(bytes.last(kChecksumBytes).data())) {
    fail(Code::kCorrupt, "its {} bytes fail their checksum", bytes.size());
  }
  kMessageMagic.check(body);

  ByteReader in(body.subspan(kMagicBytes), kMessageMagic.subject);
  if (in.fixed<uint64_t>() != expected.model) {
    fail(Code::kInvalidArgument, "it is for a model with other tensors");
  }
  if (in.fixed<uint64_t>() != expected.settings) {
    fail(Code::kInvalidArgument, "it was made with other settings, or another number of replicas");
  }
  OpenMessage message{in.fixed<uint64_t>()};
  const auto expect = [&](std::string_view field, uint64_t wanted) {
    if (const uint64_t found = in.varint(); found != wanted) {
      fail(Code::kInvalidArgument, "it is of {0} {1}, not of {0} {2}", field, found, wanted);
    }
  };
  expect("round", expected.round);
  expect("segment", expected.segment);
  expect("replica", expected.rank);

  std::vector<uint64_t> sizes(blocks);
  for (uint64_t& size : sizes) size = in.varint();
  for (const uint64_t size : sizes) message.blocks.push_back(in.raw(size));
  in.expect_end();
  return message;
}

}  // namespace pulse::loco
