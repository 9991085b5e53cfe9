// The follow loop as a library. tests/e2e/test_cli_follow.py covers it as a program.
#include "follow/follow.h"

#include "pulse/publisher.h"
#include "support/testing.h"

namespace pulse::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class FollowLoop : public ::testing::Test {
 protected:
  void publish_next() {
    weights_[published_++] ^= 1;
    const TensorView tensor{{"w", Dtype::kU8, {weights_.size()}}, weights_};
    publisher_.publish({&tensor, 1})->wait();
  }
  [[nodiscard]] std::string text_in(const fs::path& name) const {
    return std::string(text_of(read_file(root_ / name, kMiB).value_or(Bytes())));
  }

  TempFolder root_;
  Stream stream_{(root_ / "stream").string()};
  Publisher publisher_{stream_};
  Bytes weights_ = random_bytes(4096, 1);
  size_t published_ = 0;
  DeliveryOptions delivery_{.status_file = root_ / "status.json"};
  FollowOptions options_{.poll = Seconds(0.001)};
  Cancel cancel_;
};

TEST_F(FollowLoop, DeliversEachVersionUntilCancelled) {
  delivery_.command = R"(echo $PULSE_VERSION >> "$PULSE_PATH/../calls")";
  std::vector<uint64_t> versions;
  options_.on_delivery = [&](const Delivery& delivery) {
    versions.push_back(delivery.arrival.info.version);
    EXPECT_THAT(text_in("status.json"), HasSubstr(R"("ready":true)"));
    versions.size() < 3 ? publish_next() : cancel_.cancel();
  };
  publish_next();
  follow(stream_, root_ / "out", delivery_, options_, cancel_);

  EXPECT_THAT(versions, ElementsAre(0, 1, 2));
  EXPECT_EQ(text_in("calls"), "0\n1\n2\n");
  EXPECT_EQ(load_checkpoint(root_ / "out").at(0).data, weights_);
  EXPECT_THAT(text_in("status.json"), HasSubstr(R"("ready":false,"state":"stopped")"));
}

TEST_F(FollowLoop, DoesNotRetryWhatTheCallerThrows) {
  options_.on_delivery = [](const Delivery&) { throw Error(Code::kUnavailable, "my own"); };
  publish_next();
  EXPECT_TRUE(fails([&] { follow(stream_, root_ / "out", delivery_, options_, cancel_); },
                    Code::kUnavailable, "my own"));
  EXPECT_THAT(text_in("status.json"), HasSubstr(R"("ready":false,"state":"failed")"));
}

TEST_F(FollowLoop, GoesOnWhenTheStatusFileCannotBeWritten) {
  delivery_.status_file = root_ / "run" / "status.json";
  std::vector<std::string> warnings;
  delivery_.reader.observer.on_warning = [&](const std::string& text) { warnings.push_back(text); };
  delivery_.command = R"(mv "$PULSE_PATH/../run" "$PULSE_PATH/../gone")";
  publish_next();
  EXPECT_EQ(deliver(stream_, root_ / "out", delivery_).arrival.info.version, 0U);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("the status file is stale")));
}

}  // namespace
}  // namespace pulse::testing
