#include "proof/proof.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/testing.h"

namespace pulse::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::Ge;
using ::testing::Gt;
using ::testing::Le;
using ::testing::Lt;

struct Response {
  Response(size_t count, size_t width, uint64_t seed = 1) : tokens(count), hidden(count * width) {
    std::mt19937_64 random(seed);
    std::normal_distribution<float> normal;
    std::iota(tokens.begin(), tokens.end(), 0);
    for (float& value : hidden) value = normal(random);
  }

  [[nodiscard]] ProofSubject subject() const { return {view_of(key), tokens, hidden}; }
  [[nodiscard]] Bytes proof() const { return make_proof(subject()); }
  [[nodiscard]] std::vector<double> distances(ByteView proof) const {
    return proof_distances(proof, subject());
  }
  [[nodiscard]] double mean_distance(ByteView proof) const {
    const std::vector<double> all = distances(proof);
    return std::reduce(all.begin(), all.end()) / static_cast<double>(all.size());
  }
  [[nodiscard]] Response with_noise(float deviation) const {
    Response noisy = *this;
    const Response noise(1, hidden.size(), 99);
    for (size_t i = 0; i < hidden.size(); ++i) noisy.hidden[i] += deviation * noise.hidden[i];
    return noisy;
  }

  std::string key = "key";
  std::vector<uint32_t> tokens;
  std::vector<float> hidden;
};

TEST(Proof, MatchesTheWorkedExampleOfTheDocs) {
  Response response(1, 8);
  response.tokens = {7};
  response.hidden = {0.5, -3, 1, 0.25, 8, -0.75, 2, 0};
  EXPECT_EQ(to_hex(response.proof()), "bc03927dc97706d9");
}

TEST(Proof, TakesEightBytesATokenAndFitsItsOwnSubjectExactly) {
  for (const size_t count : {1, 2, 33}) {
    for (const size_t width : {4, 7, 576, 4096}) {
      const Response response(count, width);
      EXPECT_EQ(response.proof().size(), 8 * count);
      EXPECT_THAT(response.distances(response.proof()), Each(0.0));
    }
  }
}

TEST(Proof, DistanceFollowsDriftAtAnyWidth) {
  for (const size_t width : {64, 576, 4096}) {
    const Response response(64, width);
    const Bytes proof = response.proof();
    EXPECT_THAT(response.with_noise(0.01F).mean_distance(proof), AllOf(Gt(0), Lt(0.05)));
    EXPECT_THAT(response.with_noise(0.3F).mean_distance(proof), AllOf(Gt(0.8), Lt(2)));
    EXPECT_THAT(Response(64, width, 2).mean_distance(proof), Gt(3.5));
  }
}

TEST(Proof, SeesPastOutliersThatEveryTokenShares) {
  Response first(64, 576, 1);
  Response second(64, 576, 2);
  for (size_t i = 0; i < first.hidden.size(); i += 72) first.hidden[i] = second.hidden[i] = 1000;
  EXPECT_THAT(second.distances(first.proof()), Each(Gt(2)));
}

TEST(Proof, ValuesThatTradePlacesAtTheFloorBarelyMoveIt) {
  Response response(1, 8);
  response.hidden = {9, 2, -2.001F, 1, 1, 1, 1, 1};
  const Bytes proof = response.proof();
  response.hidden = {9, 2.001F, -2, 1, 1, 1, 1, 1};
  EXPECT_LT(response.mean_distance(proof), 0.01);
}

TEST(Proof, IsBoundToItsKeyItsTokensAndEachPosition) {
  Response response(16, 64);
  Bytes proof = response.proof();

  Response copier = response;
  copier.key = "kez";
  EXPECT_THAT(copier.distances(proof), Each(Gt(2)));

  Response edited = response;
  ++edited.tokens.back();
  EXPECT_THAT(edited.distances(proof), Each(Gt(2)));

  std::rotate(proof.begin(), proof.begin() + 8, proof.end());
  std::rotate(response.hidden.begin(), response.hidden.begin() + 64, response.hidden.end());
  EXPECT_THAT(response.distances(proof), Each(Gt(2)));
}

TEST(Proof, NoGuessFitsEvenAModelThatGivesZeros) {
  Response response(2000, 16);
  std::ranges::fill(response.hidden, 0);
  for (const Bytes& guess : {Bytes(16000, 0), Bytes(16000, 0xff), random_bytes(16000, 1)}) {
    EXPECT_THAT(response.distances(guess), Each(AllOf(Gt(1.5), Le(7.5))));
    EXPECT_NEAR(response.mean_distance(guess), 4.16, 0.06);
  }
}

TEST(Proof, TakesAnyBitPatternAsAValue) {
  Response response(32, 64);
  const Bytes bits = random_bytes(response.hidden.size() * sizeof(float), 3);
  std::memcpy(response.hidden.data(), bits.data(), bits.size());
  std::fill_n(response.hidden.begin(), 64, std::numeric_limits<float>::quiet_NaN());
  std::fill_n(response.hidden.begin() + 64, 8, -std::numeric_limits<float>::infinity());
  EXPECT_THAT(response.distances(response.proof()), Each(0.0));
  EXPECT_THAT(response.distances(random_bytes(256, 4)), Each(AllOf(Ge(0), Le(7.5))));
}

TEST(Proof, RefusesWrongSizes) {
  const Response response(2, 8);
  for (const size_t size : {0, 15, 17, 24}) {
    EXPECT_TRUE(fails([&] { return response.distances(Bytes(size)); }, Code::kCorrupt, "need 16"));
  }
  Response ragged = response;
  ragged.hidden.pop_back();
  for (const Response& bad : {ragged, Response(0, 8), Response(2, 3)}) {
    EXPECT_TRUE(fails([&] { return bad.proof(); }, Code::kInvalidArgument, "hidden values"));
  }
}

}  // namespace
}  // namespace pulse::testing
