#pragma once

#include "patch/base_tensors.h"
#include "pulse/stream.h"

// A seed names weights to start from: a checkpoint, hf://ORG/NAME[@REVISION], or the stream that a
// fork builds on. It always comes from the reader's own settings.
namespace pulse {

// The same seed, whatever the current folder later is. Throws kInvalidArgument for a malformed
// name.
std::filesystem::path absolute_seed(const std::filesystem::path& seed);
// Throws if a seed on this machine does not exist. It makes no request.
void check_seed_exists(const std::filesystem::path& seed);
bool is_stream_seed(const std::filesystem::path& seed);

// Opens a checkpoint or a model of the Hub, which may be downloaded for that.
std::shared_ptr<const Weights> open_seed(const std::filesystem::path& seed, const RunOptions& run);

// A layout's weights, each tensor of which is read from a place of its own.
std::shared_ptr<const Weights> gathered_weights(LayoutPtr layout, BaseTensorsPtr tensors);

}  // namespace pulse
