#include <rapidcheck.h>

#include "codec/fixtures.h"

namespace pulse::codec {
namespace {

template <typename T>
T below(T limit) {
  return *rc::gen::resize(100, rc::gen::inRange<T>(0, limit));
}

TestChunk any_chunk() {
  const auto dtype = static_cast<Dtype>(below(kDtypeCount));
  const size_t elements = 1 + below(size_t{1} << below(16));
  const auto seed = below<uint64_t>(1 << 20);
  Bytes before = weights(dtype, elements, seed);
  switch (below(4)) {
    case 0:  // Every exponent.
      before = step(dtype, before, 1000, Move::kRandomBits, seed + 1).after;
      break;
    case 1:
      std::fill_n(before.begin(), below(before.size() + 1), below(256));
      break;
    default:
      break;
  }
  const unsigned per_mille = *rc::gen::element(0, 2, 20, 100, 500, 1000);
  TestChunk chunk = step(dtype, std::move(before), per_mille, static_cast<Move>(below(3)), seed);
  for (unsigned i = below(3U); i > 0; --i) {  // So that only some classes have distances.
    move_lane(chunk, below(lanes_in(chunk)), 2 + below(100));
  }
  if (below(10) == 0) chunk.before.clear();
  return chunk;
}

// The seed is fixed unless RC_PARAMS is set.
TEST(Property, AnyChunksRoundTripFromAnyTargetToAnyOther) {
  setenv("RC_PARAMS", "seed=1 max_success=150", 0);  // NOLINT(concurrency-mt-unsafe)
  const std::string_view usual = simd_target();
  const auto pick_target = [] { cap_simd_target(*rc::gen::elementOf(target_names())); };
  EXPECT_TRUE(rc::check([&] {
    std::vector<TestChunk> chunks(1 + below(8));
    std::generate(chunks.begin(), chunks.end(), any_chunk);
    for (const Id id : kIds) {
      pick_target();
      const Bytes payload = encode(id, chunks);
      pick_target();
      RC_ASSERT(static_cast<bool>(decodes(id, payload, chunks)));
      RC_ASSERT(payload == encode(id, chunks));
    }
  }));
  cap_simd_target(usual);
}

}  // namespace
}  // namespace pulse::codec
