#include "base/pool.h"

#include <future>

#include "base/fail.h"
#include "base/parallel.h"
#include "support/testing.h"

namespace pulse::testing {
namespace {

TEST(ParallelFor, VisitsEachItemOnceAndPassesOnAFailure) {
  std::vector<std::atomic<int>> visits(1000);
  parallel_for(visits.size(), 4,
               [&](unsigned worker, size_t item) { visits[item] += worker < 4 ? 1 : 9; });
  for (const auto& count : visits) ASSERT_EQ(count, 1);
  const auto fail_at_seven = [](unsigned, size_t item) {
    if (item == 7) fail(Code::kIo, "seven");
  };
  EXPECT_TRUE(fails([&] { parallel_for(100, 4, fail_at_seven); }, Code::kIo, "seven"));
}

TEST(Pool, WithNoWorkersRunsAJobWhenItIsAwaited) {
  Pool pool(0);
  int runs = 0;
  const Task task = pool.submit([&] { ++runs; });
  const Task dropped = pool.submit([&] { ++runs; });
  EXPECT_FALSE(task.done());
  task.wait({});
  task.wait({});
  pool.stop();
  EXPECT_TRUE(fails([&] { dropped.wait({}); }, Code::kCancelled));
  EXPECT_EQ(runs, 1);
}

TEST(Pool, AWaitCanBeCancelledWhileTheJobGoesOn) {
  Pool pool(1);
  std::promise<void> release;
  const Task task = pool.submit([&] { release.get_future().wait(); });
  const Cancel cancel;
  cancel.cancel();
  EXPECT_TRUE(fails([&] { task.wait(cancel); }, Code::kCancelled));
  release.set_value();
  EXPECT_EQ(task.outcome({}), nullptr);
}

}  // namespace
}  // namespace pulse::testing
