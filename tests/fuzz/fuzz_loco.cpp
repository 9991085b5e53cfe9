// An input is the message of rank 1, which rank 0 receives under each method. Its checksum is put
// right, so that edits reach the blocks.
#include <cstdlib>

#include "../cpp/loco/trainer.h"
#include "codec/crc64.h"
#include "pulse/error.h"

namespace pulse::loco::testing {
namespace {

struct Receiver {
  explicit Receiver(const LocoOptions& options) : trainer(seed_trainer(options, 0)) {}

  // Theta ends finite, or as it was.
  void receive(const Bytes& message) {
    start.restore(trainer);
    try {
      trainer.receive(1, {own, message});
    } catch (const Error&) {
      if (trainer.replica.digest() != digest) std::abort();
    }
    for (size_t tensor = 0; tensor < trainer.tensors.size(); ++tensor) {
      for (const float weight : trainer.replica.state(tensor).theta) {
        if (!std::isfinite(weight)) std::abort();
      }
    }
  }

  Trainer trainer;
  Snapshot start{trainer};
  Bytes own = trainer.encode(1);
  std::string digest = trainer.replica.digest();
};

}  // namespace
}  // namespace pulse::loco::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace pulse;
  using namespace pulse::loco::testing;
  Bytes message(data, data + size);
  if (size >= sizeof(uint64_t)) {
    store(&message[size - sizeof(uint64_t)], codec::crc64({data, size - sizeof(uint64_t)}));
  }
  static std::vector<Receiver> receivers(kMethods.begin(), kMethods.end());
  for (Receiver& receiver : receivers) receiver.receive(message);
  return 0;
}
