// Takes the measurements of `make bench` in memory, for benchmarks/codecs/measure.py.
#include <charconv>

#include "anchors.h"
#include "base/fail.h"
#include "entropy.h"
#include "peers.h"
#include "pulse/version.h"

namespace pulse::bench {
namespace {

constexpr const char* kUsage =
    "usage: codec_bench OLD NEW COPIES ROUNDS JOB...\n"
    "Repeats both checkpoints COPIES times in memory, and prints a line of JSON for each job.\n"
    "A job is entropy, or METHOD:THREADS. A method is a codec, paper, xor, gaps-xor, anchor or "
    "zstd.\n";

// The first round sets up a peer's buffers. After the second, a slow method takes no more.
constexpr unsigned kLeastRounds = 2;
constexpr Seconds kEnoughTime{1.5};

unsigned positive_number(std::string_view text) {
  unsigned number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number == 0) {
    fail(Code::kInvalidArgument, "{} is not a positive number", quote(text));
  }
  return number;
}

std::unique_ptr<Method> make_method(std::string_view name) {
  if (const auto codec = parse_codec(name)) return std::make_unique<CodecMethod>(*codec);
  if (name == "paper") return make_paper_method();
  if (name == "xor") return make_xor_method();
  if (name == "gaps-xor") return make_gaps_xor_method();
  if (name == "anchor") return make_pulse_anchor();
  if (name == "zstd") return make_zstd_anchor();
  fail(Code::kInvalidArgument, "there is no method {}", quote(name));
}

// The result is sorted by name, as `tensors` is.
std::vector<Tensor> repeated(const std::vector<Tensor>& tensors, unsigned copies) {
  std::vector<Tensor> all;
  for (unsigned copy = 0; copy < copies; ++copy) {
    for (const Tensor& tensor : tensors) {
      all.push_back(tensor);
      all.back().info.name = fmt::format("{:010}.{}", copy, tensor.info.name);
    }
  }
  return all;
}

void print_times(MethodTimer& timer, std::string_view job, unsigned rounds) {
  const size_t colon = job.find(':');
  if (colon == std::string_view::npos) fail(Code::kInvalidArgument, "{} is not a job", quote(job));
  const std::string_view name = job.substr(0, colon);
  const RunOptions run{.threads = positive_number(job.substr(colon + 1))};
  const std::unique_ptr<Method> method = make_method(name);
  MethodTimes times;
  MemoryTimes memory;
  for (unsigned done = 0; done < rounds; ++done) {
    if (done >= kLeastRounds && done * (times.diff + times.stage + times.commit) > kEnoughTime)
      break;
    with_context(job, [&] { timer.run_round(*method, run, times, memory); });
  }
  fmt::print(R"({{"method":"{}","threads":{},"simd":"{}","bytes":{},"diff":{},"stage":{},)"
             R"("commit":{},"memcmp":{}}})"
             "\n",
             name, run.threads, simd_target(), times.bytes, times.diff.count(), times.stage.count(),
             times.commit.count(), memory.memcmp.count());
}

void run_jobs(std::span<char*> words) {
  const unsigned copies = positive_number(words[2]);
  const unsigned rounds = positive_number(words[3]);
  std::vector<Tensor> before = load_checkpoint(words[0]);
  if (copies > 1) before = repeated(before, copies);
  std::vector<Tensor> after = load_checkpoint(words[1]);
  if (copies > 1) after = repeated(after, copies);
  MethodTimer timer(before, after);
  for (const std::string_view job : words.subspan(4)) {
    if (job != "entropy") {
      print_times(timer, job, rounds);
      continue;
    }
    const size_t once = before.size() / copies;
    const EntropyBound bound =
        entropy_bound(std::span(before).first(once), std::span(after).first(once));
    fmt::print(R"({{"method":"entropy","bytes":{},"elements":{},"changed":{}}})"
               "\n",
               bound.bytes * copies, bound.elements * copies, bound.changed * copies);
  }
}

}  // namespace
}  // namespace pulse::bench

int main(int count, char** words) {
  if (count < 6) {
    std::fputs(pulse::bench::kUsage, stderr);
    return 2;
  }
  try {
    pulse::bench::run_jobs({words + 1, words + count});
  } catch (const std::exception& error) {
    fmt::print(stderr, "codec_bench: {}\n", error.what());
    return 1;
  }
}
