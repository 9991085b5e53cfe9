// An input is the message of rank 1, which rank 0 receives under each method. Its checksum is put
// right, so that edits reach the blocks.
#include <cstdlib>

#include "../cpp/loco/trainer.h"
#include "codec/crc64.h"

namespace pulse::loco::testing {
namespace {

// Theta ends finite, or as it was.
void receive_any(const LocoOptions& options, const Bytes& message) {
  Trainer trainer = seed_trainer(options, 0);
  const std::string before = trainer.replica.digest();
  try {
    trainer.receive(1, {trainer.encode(1), message});
  } catch (const Error&) {
    if (trainer.replica.digest() != before) std::abort();
  }
  for (size_t tensor = 0; tensor < trainer.tensors.size(); ++tensor) {
    for (const float weight : trainer.replica.state(tensor).theta) {
      if (!std::isfinite(weight)) std::abort();
    }
  }
}

}  // namespace
}  // namespace pulse::loco::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace pulse;
  Bytes message(data, data + size);
  if (size >= sizeof(uint64_t)) {
    store(&message[size - sizeof(uint64_t)], codec::crc64({data, size - sizeof(uint64_t)}));
  }
  for (LocoOptions options : loco::testing::kMethods) {
    options.threads = 1;
    loco::testing::receive_any(options, message);
  }
  return 0;
}
