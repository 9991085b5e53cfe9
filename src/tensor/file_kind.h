#pragma once

#include "base/file.h"

namespace pulse {

// A safetensors file up to its first data byte. Refuses any other file, saying what it is.
Bytes read_header_bytes(const File& file);

// Whether the file starts as torch.save or pickle would start it.
bool is_pickle(const File& file);

}  // namespace pulse
