#pragma once

#include "loco/format.h"

// The envelope of the blocks that one replica sends for one segment.
namespace pulse::loco {

struct Header {
  uint64_t model = 0;     // The CRC of the tensors' names, dtypes and shapes.
  uint64_t settings = 0;  // The CRC of the options and the number of replicas.
  uint64_t round = 0;
  uint64_t segment = 0;
  uint64_t rank = 0;
  uint64_t theta = 0;  // The CRC of the segment's theta, which the blocks are coded against.
};

uint64_t model_crc(std::span<const TensorInfo> tensors);
uint64_t settings_crc(const Coding& coding, const LocoOptions& options, unsigned replicas);

LocoMessage write_message(const Header& header, std::span<const LocoMessage> blocks);

struct OpenMessage {
  uint64_t theta = 0;
  std::vector<ByteView> blocks;
};

// Checks the checksum, the version, and every field of the header but theta.
OpenMessage open_message(ByteView bytes, const Header& expected, size_t blocks);

}  // namespace pulse::loco
