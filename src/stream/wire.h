#pragma once

#include "base/bytes.h"
#include "patch/windows.h"

// Small values as bytes, for messages between ranks and for a mirror's table.
namespace pulse {

void write_info(ByteWriter& out, const TensorInfo& info);
TensorInfo read_info(ByteReader& in);

void write_texts(ByteWriter& out, const std::map<std::string, std::string>& texts);
std::map<std::string, std::string> read_texts(ByteReader& in);

void write_range(ByteWriter& out, const Range& range);
// `numbers` translates the writer's tensor numbers.
Range read_range(ByteReader& in, std::span<const size_t> numbers);

}  // namespace pulse
