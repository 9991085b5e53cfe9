#include "simt.h"

#include <ucontext.h>

#include <array>
#include <cstring>
#include <memory>
#include <random>

simt::Index threadIdx;
simt::Index blockIdx;

// The linker names the ends of a section.
extern "C" char __start_simt_shared[];
extern "C" char __stop_simt_shared[];

namespace simt {
namespace {

constexpr uint32_t kWarpThreads = 32;
constexpr size_t kStackBytes = 256 << 10;

using Registers = std::array<void*, 5>;

struct Barrier {
  uint32_t waiting = 0;
  uint32_t round = 0;
  uint32_t votes = 0;
  uint32_t result = 0;
};

struct Fiber {
  Registers registers{};
  std::unique_ptr<char[]> stack;
  const Barrier* barrier = nullptr;
  uint32_t round = 0;
  uint32_t exchanges = 0;
  bool done = true;
};

Registers scheduler;
std::array<Fiber, kMaxThreads> fibers;
Barrier whole_block;
std::array<Barrier, kMaxThreads / kWarpThreads> warps;
// Two sets, so that a thread can offer its next value while others still read the last.
std::array<std::array<uint64_t, kMaxThreads>, 2> offered;
uint32_t block_threads;
void (*running)(void*);
void* running_argument;

// swapcontext would do, but makes a system call each time.
__attribute__((noinline, no_sanitize("address"))) void jump(Registers& to) {
  __builtin_longjmp(to.data(), 1);
}

__attribute__((noinline, no_sanitize("address"))) void switch_to(Registers& to, Registers& from) {
  if (__builtin_setjmp(from.data()) == 0) jump(to);
}

void fiber_main() {
  Fiber& self = fibers[threadIdx.x];
  while (true) {
    switch_to(scheduler, self.registers);
    running(running_argument);
    self.done = true;
  }
}

__attribute__((noinline, no_sanitize("address"))) void start(ucontext_t& context) {
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&context);
}

void make_fibers() {
  for (threadIdx.x = 0; threadIdx.x < kMaxThreads; ++threadIdx.x) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
    makecontext(&context, fiber_main, 0);
    start(context);
  }
}

// Returns the sum of all the votes.
uint32_t wait_at(Barrier& barrier, uint32_t threads, uint32_t vote) {
  Fiber& self = fibers[threadIdx.x];
  self.barrier = &barrier;
  self.round = barrier.round;
  barrier.votes += vote;
  if (++barrier.waiting == threads) barrier = {0, barrier.round + 1, 0, barrier.votes};
  switch_to(scheduler, self.registers);
  return barrier.result;
}

}  // namespace

int block_barrier(bool vote) {
  return static_cast<int>(wait_at(whole_block, block_threads, vote ? 1 : 0));
}

uint32_t vote_in_warp(bool vote) {
  return wait_at(warps[threadIdx.x / kWarpThreads], kWarpThreads,
                 vote ? 1U << threadIdx.x % kWarpThreads : 0);
}

uint64_t exchange_in_warp(uint64_t value, uint32_t from_thread) {
  auto& values = offered[fibers[threadIdx.x].exchanges++ % 2];
  values[threadIdx.x] = value;
  wait_at(warps[threadIdx.x / kWarpThreads], kWarpThreads, 0);
  return values[from_thread];
}

void run_block(Index block, uint32_t threads, void (*kernel)(void*), void* argument) {
  static std::minstd_rand random;
  if (!fibers[0].stack) make_fibers();
  blockIdx = block;
  block_threads = threads;
  running = kernel;
  running_argument = argument;
  std::memset(__start_simt_shared, static_cast<int>(random()),
              __stop_simt_shared - __start_simt_shared);
  for (uint32_t thread = 0; thread < threads; ++thread) {
    fibers[thread].barrier = nullptr;
    fibers[thread].exchanges = 0;
    fibers[thread].done = false;
  }

  // An odd step visits all of a power of two threads.
  for (uint32_t left = threads; left > 0;) {
    const auto first = static_cast<uint32_t>(random());
    const auto step = static_cast<uint32_t>(random() | 1);
    bool moved = false;
    for (uint32_t turn = 0; turn < threads; ++turn) {
      const uint32_t thread = (first + turn * step) & (threads - 1);
      Fiber& fiber = fibers[thread];
      if (fiber.done || (fiber.barrier != nullptr && fiber.barrier->round == fiber.round)) continue;
      threadIdx.x = thread;
      switch_to(fiber.registers, scheduler);
      left -= fiber.done ? 1 : 0;
      moved = true;
    }
    if (!moved) stand_in::misuse("threads wait at a barrier that others never reach");
  }
}

}  // namespace simt
