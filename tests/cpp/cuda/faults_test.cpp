// What goes wrong with a GPU costs time, and never gives wrong weights.
#include "cuda/compiler.h"
#include "support/gpus.h"

namespace pulse::testing {
namespace {

using ::testing::HasSubstr;

constexpr std::array kKernelNames{"scan_chunks", "count_members",   "take_steps",
                                  "copy_bytes",  "scatter_changes", "take_crc"};

class GpuFault : public ::testing::Test {
 protected:
  // Each is a device that this process has not met.
  std::shared_ptr<cuda::Gpu> open_another() { return open(++last_ordinal); }
  std::shared_ptr<cuda::Gpu> open(int ordinal) {
    heard_.clear();
    return open_stand_in(ordinal, {{}, [&](const std::string& warning) { heard_ += warning; }});
  }

  static inline int last_ordinal = 100;
  GpuFaults faults_;
  std::string heard_;
};

TEST_F(GpuFault, AKernelThatDiffersFromTheCpusIsFoundAtFirstUse) {
  for (const char* kernel : kKernelNames) {
    stand_in_break_kernel(kernel);
    EXPECT_FALSE(open_another()) << kernel;
    EXPECT_THAT(heard_,
                HasSubstr(fmt::format("the kernels are not used on cuda:{}", last_ordinal)));
    stand_in_mend();
    EXPECT_FALSE(open(last_ordinal));
    EXPECT_EQ(heard_, "");
  }
  EXPECT_TRUE(open_another());
  EXPECT_EQ(heard_, "");
}

TEST_F(GpuFault, KernelsThatCannotBeBuiltOrLoadedAreNamed) {
  stand_in_break_call("nvrtcCompileProgram");
  EXPECT_FALSE(open_another());
  EXPECT_THAT(heard_, HasSubstr("NVRTC_ERROR_COMPILATION"));
  stand_in_break_call("cuModuleLoadData");
  EXPECT_FALSE(open_another());
  EXPECT_THAT(heard_, HasSubstr("cuModuleLoadData failed"));
  EXPECT_FALSE(
      open_gpu({"libabsent.so", ""}, 0, {{}, [&](const std::string& text) { heard_ = text; }}));
  EXPECT_THAT(heard_, HasSubstr("libabsent.so"));
}

TEST_F(GpuFault, AFullGpuIsTriedAgainLater) {
  stand_in_limit_memory(4 * kMiB);
  EXPECT_FALSE(open_another());
  EXPECT_THAT(heard_, HasSubstr("no memory"));
  stand_in_mend();
  EXPECT_TRUE(open(last_ordinal));
}

TEST_F(GpuFault, AKernelThatFailsLaterGivesAnErrorAndNeverWrongWeights) {
  const auto gpu = open_stand_in();
  const Model before = make_model(300'000);
  const Model after = stepped(before, 1);
  const Bytes patch = diff(views(before), views(after));
  for (const char* kernel : kKernelNames) {
    stand_in_break_kernel(kernel);
    EXPECT_THROW(pulse::apply(patch, PlacedModel(before, Memory::kGpu).live(), {}), Error)
        << kernel;
  }
  // What a faulty trainer sends is refused by a sound worker.
  for (const char* kernel : {"scan_chunks", "take_crc"}) {
    stand_in_break_kernel(kernel);
    Model served = before;
    EXPECT_THROW(pulse::apply(diff(*PlacedModel(before, Memory::kGpu).live(),
                                   *PlacedModel(after, Memory::kGpu).live(), {}, {}),
                              writable(served)),
                 Error)
        << kernel;
    EXPECT_EQ(served, before);
  }
}

TEST_F(GpuFault, AFailureOfTheDriverIsAnErrorAndTheGpuWorksAfterIt) {
  const PlacedModel model(make_model(1000), Memory::kGpu);
  const std::string expected = digest(*model.live(), {});
  stand_in_break_call("cuLaunchKernel");
  EXPECT_TRUE(
      fails([&] { digest(*model.live(), {}); }, Code::kIo, "cuLaunchKernel failed on cuda:0"));
  stand_in_mend();
  EXPECT_EQ(digest(*model.live(), {}), expected);
}

TEST_F(GpuFault, WithRoomForOneQueueAndNoListsAllStillWorks) {
  const auto gpu = open_stand_in();
  const Model before = make_model(5 * kMiB);
  const Model after = stepped(before, 1);
  PlacedModel served(before, Memory::kGpu);
  stand_in_limit_memory(0);
  pulse::apply(diff(views(before), views(after)), served.live(), {4});
  EXPECT_EQ(served.contents(), after);
}

TEST_F(GpuFault, AllMemoryIsGivenBack) {
  const stand_in::Counters start = gpu_counters();
  {
    const Model before = make_model(40'000);
    const PlacedModel served(before, Memory::kGpu);
    pulse::apply(diff(views(before), views(stepped(before, 1))), served.live(), {});
    EXPECT_GT(gpu_counters().allocated, start.allocated);
  }
  EXPECT_EQ(gpu_counters().allocated, start.allocated);
  EXPECT_EQ(gpu_counters().pinned, start.pinned);
}

TEST_F(GpuFault, CompiledKernelsAreCachedAndADamagedOrUnusableCacheCostsOnlyTime) {
  const TempFolder cache;
  const auto compiles = [&](const fs::path& folder, int architecture) {
    ::setenv("XDG_CACHE_HOME", folder.c_str(), 1);
    const uint64_t before = gpu_counters().compiles;
    EXPECT_EQ(text_of(cuda::cached_kernels(PULSE_STAND_IN, architecture)), "\177ELF");
    return gpu_counters().compiles - before;
  };
  EXPECT_EQ(compiles(cache.path(), 90), 1);
  EXPECT_EQ(compiles(cache.path(), 90), 0);
  const fs::path file = fs::directory_iterator(cache / "pulse/kernels")->path();
  flip_bit(file, sizeof(Hash) + 1);
  EXPECT_EQ(compiles(cache.path(), 90), 1);
  EXPECT_EQ(compiles(cache.path(), 80), 1);
  EXPECT_EQ(compiles(file, 90), 1);
}

}  // namespace
}  // namespace pulse::testing
