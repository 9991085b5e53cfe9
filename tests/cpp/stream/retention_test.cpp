#include "fixture.h"
#include "stream/records.h"

namespace pulse::testing {
namespace {

using Versions = std::vector<uint64_t>;
using ::testing::IsEmpty;

class Collecting : public StreamTest {
 protected:
  // Anchors at 0, 4, 8 and 12, of versions 0 to 14.
  void publish_run(Retention retention = {4, 0}) {
    options_.anchor_every = 4;
    options_.retention = retention;
    publish_versions(15, options_);
  }

  Versions restorable() {
    Versions versions;
    for (uint64_t version = 0; version < models_.size(); ++version) {
      try {
        EXPECT_EQ(fetch({version}), models_[version]);
        versions.push_back(version);
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr(fmt::format("version {}", version)));
      }
    }
    return versions;
  }

  // Runs `action` once, just before the first such call.
  void before_call(const std::string& verb, const std::string& prefix,
                   const std::function<void()>& action) {
    store_->set_hook([=, this](std::string_view called, const std::string& key) {
      if (called == verb && key.starts_with(prefix) && faults_fired_++ == 0) action();
    });
  }

  PublisherOptions options_;
};

TEST_F(Collecting, KeepsTheWindowPinsAndLastAnchors) {
  publish_run({3, 2});
  pin(stream_, 5, "best");
  const auto objects = store_->list("", {}).size();
  const GcReport plan = collect_garbage(stream_, {{}, false, {}, true});
  EXPECT_EQ(store_->list("", {}).size(), objects);
  const GcReport report = collect_garbage(stream_);
  EXPECT_EQ(report.patches, (Versions{0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 12}));
  EXPECT_EQ(plan.patches, report.patches);
  EXPECT_EQ(plan.bytes, report.bytes);
  EXPECT_EQ(restorable(), (Versions{4, 5, 8, 12, 13, 14}));
  EXPECT_TRUE(fails([&] { fetch({2}); }, Code::kNotFound, "garbage collection"));
  EXPECT_EQ(collect_garbage(stream_).objects, 0);

  const StreamCheck check = verify_stream(stream_);
  EXPECT_THAT(check.problems, IsEmpty());
  EXPECT_EQ(check.restored, 6);
  EXPECT_EQ(check.retired, 9);

  EXPECT_TRUE(fails([&] { pin(stream_, 6, "late"); }, Code::kNotFound, "no longer"));
  EXPECT_TRUE(fails([&] { unpin(stream_, "late"); }, Code::kNotFound));
  EXPECT_TRUE(fails([&] { pin(stream_, 13, "best"); }, Code::kInvalidArgument, "already"));
  EXPECT_TRUE(fails([&] { pin(stream_, 13, "../x"); }, Code::kInvalidArgument));
  unpin(stream_, "best");
  EXPECT_EQ(collect_garbage(stream_).anchors, Versions{4});
}

TEST_F(Collecting, APolicyCanKeepEverythingAndAPublisherCanCollect) {
  options_.collect_garbage = true;
  publish_run({std::nullopt, 0});
  EXPECT_EQ(restorable().size(), 15);
  options_.retention = {2, 0};
  publish_versions(1, options_);
  EXPECT_EQ(restorable(), (Versions{12, 13, 14, 15}));
}

TEST_F(Collecting, ADamagedAnchorDoesNotReplaceItsRoute) {
  publish_run();
  damage(objects_of(8, true).back());
  EXPECT_EQ(collect_garbage(stream_).damaged_anchors, Versions{8});
  EXPECT_EQ(restorable(), (Versions{4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14}));
  EXPECT_THAT(verify_stream(stream_).problems,
              ::testing::ElementsAre(HasSubstr("full copy of version 8")));
}

TEST_F(Collecting, APinThatComesDuringThePlanIsHonoured) {
  publish_run();
  before_call("create", "gc/", [&] { pin(stream_, 2, "just-in-time"); });
  collect_garbage(stream_);
  EXPECT_GT(faults_fired_, 1);
  EXPECT_EQ(fetch({{}, {}, "just-in-time"}), models_[2]);
}

TEST_F(Collecting, APinThatComesAfterTheAnnouncementIsRefused) {
  publish_run();
  before_call("put", "floor",
              [&] { EXPECT_TRUE(fails([&] { pin(stream_, 2, "late"); }, Code::kNotFound)); });
  collect_garbage(stream_);
  EXPECT_EQ(faults_fired_, 1);
  EXPECT_THAT(store_->list("pins/", {}), IsEmpty());
}

TEST_F(Collecting, PinningAgainNeverRemovesAStandingPin) {
  publish_run();
  pin(stream_, 1, "best");
  store_->put("gc/killed.json", Announcement{{0, 1}, {0}}.encode(), false, {});
  EXPECT_TRUE(fails([&] { pin(stream_, 1, "best"); }, Code::kNotFound, "left in place"));
  collect_garbage(stream_);
  EXPECT_EQ(fetch({{}, {}, "best"}), models_[1]);
}

TEST_F(Collecting, DamageThatAPublisherFindsAsItClosesIsAnsweredByItsNextRun) {
  options_.state = temp_ / "state";
  publish_run({1, 0});
  damage(objects_of(12, true).back());
  options_.anchor_every = 0;
  options_.collect_garbage = true;
  publish_versions(1, options_);
  EXPECT_THAT(heard(), HasSubstr("an anchor will replace it"));
  publish_versions(1, options_);
  EXPECT_EQ(Subscriber(stream_).stage({}, kNoWait)->arrival().anchor, 16);
}

TEST_F(Collecting, VerifyNamesARetainedAnchorThatIsLost) {
  publish_run({1, 10});
  collect_garbage(stream_);
  for (const std::string& key : objects_of(4, true)) store_->remove(key, {});
  EXPECT_THAT(verify_stream(stream_).problems,
              ::testing::ElementsAre(HasSubstr("full copy of version 4")));
}

TEST_F(Collecting, SparesSlowUploadsAndRemovesLostOnes) {
  publish_run();
  Publisher publisher(stream_);
  before_call("create", "versions/", [&] { collect_garbage(stream_); });
  advance(publisher);
  publisher.flush();
  faults_fired_ = 0;
  before_call("create", "anchors/", [&] { collect_garbage(stream_); });
  advance(publisher, {{}, {}, true});
  publisher.close();
  EXPECT_EQ(faults_fired_, 1);
  EXPECT_EQ(Subscriber(stream_).stage({}, kNoWait)->arrival().anchor, 16);
  EXPECT_THAT(verify_stream(stream_).problems, IsEmpty());

  const std::string lost_patch = "data/000000000014-00-00/part-0-0";
  const std::string lost_anchor = "data/000000000014-00-00-anchor/part-0-0";
  for (const std::string& key : {lost_patch, lost_anchor}) store_->put(key, {}, false, {});
  EXPECT_EQ(collect_garbage(stream_).objects, 2);
  EXPECT_THAT(std::string(text_of(*store_->get(keys::anchor(14), {kMiB}, {}))),
              HasSubstr("\"data\":null"));
}

TEST_F(Collecting, AReaderPlansAgainWhenItsRouteIsCollected) {
  publish_run();
  Subscriber subscriber(stream_on(store_, true));
  subscriber.stage({3}, kNoWait)->commit();
  before_call("get", objects_of(7).back(), [&] { collect_garbage(stream_); });
  const Update update = subscriber.stage({}, kNoWait).value();
  EXPECT_EQ(update.arrival().anchor, 12);
  EXPECT_EQ(contents(update), models_[14]);
}

TEST_F(Collecting, VerifyNamesEachKindOfDamage) {
  publish_run();
  EXPECT_EQ(verify_stream(stream_).restored, 15);
  damage(objects_of(1).back());
  store_->remove(objects_of(2).back(), {});
  damage(keys::manifest(6));
  damage(keys::anchor(12));
  EXPECT_THAT(
      verify_stream(stream_).problems,
      ::testing::ElementsAre(HasSubstr("patch of version 1"), HasSubstr("patch of version 2"),
                             HasSubstr("manifest of version 6"), HasSubstr(keys::anchor(12))));
}

}  // namespace
}  // namespace pulse::testing
