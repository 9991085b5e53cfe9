#include <cmath>

#include "base/fail.h"
#include "codec/crc64.h"
#include "cuda/checksums.h"
#include "cuda/gpu.h"
#include "cuda/kernels/loco_arguments.h"
#include "loco/arithmetic.h"
#include "loco/block.h"
#include "loco/block_code.h"

namespace pulse::loco {
namespace {

using cuda::LocoBlockItem;
using cuda::LocoCoded;
using cuda::LocoTask;
using cuda::LocoTileReport;

static_assert(cuda::kLocoThreads == kCoders && cuda::kLocoTileWeights == kTileWeights &&
              cuda::kLocoLevels == kLevels && cuda::kLocoLowestExponent == kLowestExponent &&
              cuda::kLocoLateChance == kLateChance && cuda::kLocoMinState == kMinCoderState &&
              cuda::kLocoLeastThreshold == kLeastThreshold &&
              cuda::kLocoValueLimit == kValueLimit && cuda::kLocoUnreachable == kUnreachable &&
              kSegmentBlocks * cuda::kLocoListBytes <= cuda::kListBytes);

template <typename Item>
MutableByteView memory_of(std::vector<Item>& items) {
  return {reinterpret_cast<uint8_t*>(items.data()), items.size() * sizeof(Item)};
}

// Calls `action(numbers, class, place)` for each of a code's numbers, with its place in LocoCoded.
template <typename Code, typename Action>
void for_each_number(Code& code, const Action& action) {
  size_t place = 0;
  for (size_t weight_class = 0; weight_class < kClasses; ++weight_class) {
    action(code.sent_chance, weight_class, place++);
    action(code.usual_octave, weight_class, place++);
    for (auto& chances : code.further_chance) action(chances, weight_class, place++);
  }
}

uint64_t padded_weights(const Block& block) {
  return block.back().start + block.back().padded() - block[0].start;
}

// The state, the weights and a segment's values stay on the GPU, which also codes the messages.
class GpuArithmetic final : public Arithmetic {
 public:
  GpuArithmetic(const Shape& shape, GpuPointer state)
      : shape_(shape), gpu_(*state.gpu), state_(state) {
    constexpr size_t kMostTiles = 65'535;  // A grid's second dimension.
    std::vector<cuda::LocoTile> tiles;
    uint64_t most_weights = 0;
    size_t most_tiles = 0;
    for (size_t segment = 0; segment < shape.grid.segments().size(); ++segment) {
      first_tiles_.push_back(tiles.size());
      for (const Block& block : shape.grid.blocks(segment)) {
        for (const Tile& tile : block) {
          tiles.push_back({tile.start, tile.slice, tile.in_slice, tile.weights,
                           static_cast<uint32_t>(tile.padded())});
        }
      }
      const auto [begin, end] = shape.grid.extent(segment);
      most_weights = std::max(most_weights, end - begin);
      most_tiles = std::max(most_tiles, tiles.size() - first_tiles_.back());
    }
    first_tiles_.push_back(tiles.size());
    if (most_tiles > kMostTiles) fail(Code::kUnsupported, "the model has too many small tensors");
    // A dense segment fits, and so does the longest block that can be written.
    message_bytes_ = std::max(most_weights * sizeof(float),
                              std::min<uint64_t>(most_weights, kBlockWeights) *
                                      WriteCursor::kMostWordsAWeight * sizeof(uint16_t) +
                                  kKiB);
    tiles_ = allocate(tiles.size() * sizeof(cuda::LocoTile));
    reports_ = allocate(most_tiles * sizeof(LocoTileReport));
    slices_ = allocate(most_tiles * sizeof(cuda::LocoWeights));
    values_ = allocate(most_weights * sizeof(float));
    message_ = allocate(message_bytes_);
    gpu_.write(tiles_, memory_of(tiles));
  }

  Encoded encode(size_t segment, const Coding& coding, uint32_t seed,
                 const LiveModel& weights) override {
    const Coding whole{.gain = INFINITY};
    run(segment, item_for(LocoTask::kSplit, segment, coding.rounds_randomly ? whole : coding),
        &weights);
    const std::vector<LocoTileReport> reports = read_reports(segment);
    Encoded found{.theta_crc = theta_crc(segment)};
    const LocoTileReport* report = reports.data();
    for (const Block& block : shape_.grid.blocks(segment)) {
      double squares = 0;
      for (const Tile& tile : block) {
        found.note_largest(report->largest, shape_.tensor_of(segment, tile));
        squares += report++->squares;
      }
      found.squares += squares;
    }
    if (found.largest >= kMoveLimit) return found;
    found.blocks = coding.rounds_randomly ? write_rounded(segment, coding, 1, seed)
                                          : write_blocks(segment, coding, reports);
    return found;
  }

  void commit(size_t segment, const Coding& coding, const LiveModel& weights) override {
    run(segment, item_for(LocoTask::kCommit, segment, coding), &weights);
  }

  void restart(size_t segment, const LiveModel& weights) override {
    run(segment, item_for(LocoTask::kRestart, segment), &weights);
  }

  void check(size_t segment, const Input& input) override { add(segment, input, 0); }
  void take_back(size_t segment, const Input& input) override { add(segment, input, array(2)); }

  std::vector<LocoMessage> merge(size_t segment, std::span<const Input> inputs,
                                 const Coding& coding, uint32_t seed) override {
    add_up(segment, inputs);
    return write_rounded(segment, coding, inputs.size(), seed);
  }

  void step(size_t segment, std::span<const Input> inputs, const OuterStep& outer,
            const LiveModel& weights) override {
    add_up(segment, inputs);
    for (const Input& input : inputs) {
      if (input.is_own) commit(segment, input.coding, weights);
    }
    cuda::LocoTilesItem item = item_for(LocoTask::kStep, segment);
    item.messages = outer.replicas;
    item.lr = outer.lr;
    item.decay = outer.momentum;
    item.corrects = outer.corrects;
    item.keeps_move = outer.keeps_move;
    run(segment, item, &weights);
  }

 private:
  GpuPointer allocate(uint64_t bytes) {
    std::optional<cuda::DeviceMemory> memory = gpu_.device().allocate(cuda::room_for(bytes + 1));
    if (!memory) fail(Code::kUnsupported, "it has no memory free for a round's buffers");
    return {&gpu_, memory_.emplace_back(*std::move(memory)).address};
  }

  // Theta, the momentum or the error buffer.
  [[nodiscard]] cuda::Address array(uint64_t number) const {
    return state_.address() + number * shape_.grid.size() * sizeof(float);
  }

  // The address at which a buffer for this segment would hold the state's first position.
  [[nodiscard]] cuda::Address as_array(GpuPointer buffer, size_t segment) const {
    return buffer.address() - shape_.grid.extent(segment).first * sizeof(float);
  }

  [[nodiscard]] size_t tile_count(size_t segment) const {
    return first_tiles_[segment + 1] - first_tiles_[segment];
  }

  [[nodiscard]] cuda::LocoArrays arrays_for(size_t segment, const Coding& coding) const {
    return {(tiles_ + first_tiles_[segment] * sizeof(cuda::LocoTile)).address(), reports_.address(),
            array(0), as_array(values_, segment), coding.value_bits};
  }

  [[nodiscard]] cuda::LocoTilesItem item_for(LocoTask task, size_t segment,
                                             const Coding& coding = {}) const {
    return {.task = task,
            .arrays = arrays_for(segment, coding),
            .momentum = array(1),
            .error = array(2),
            .gain = coding.gain,
            .floor = coding.floor,
            .floor_is_of_s = coding.floor_is_of_s};
  }

  void run(size_t segment, cuda::LocoTilesItem item, const LiveModel* weights = nullptr) {
    std::vector<cuda::Strides> strides;
    if (weights != nullptr) {
      std::vector<cuda::LocoWeights> slices;
      for (const LocoSlice& slice : shape_.grid.segments()[segment]) {
        const GpuPointer start = weights->tensors()[slice.tensor].memory.gpu;
        if (start.gpu != &gpu_) {
          fail(Code::kInvalidArgument, "{} is not on the GPU that holds LoCo's state",
               quote(shape_.tensors[slice.tensor].name));
        }
        const auto width = static_cast<uint32_t>(shape_.weight_bytes(slice.tensor));
        slices.push_back({{start.tensor, start.offset + slice.begin * width,
                           start.strides ? strides.size() : cuda::Location::kNoStrides},
                          width});
        if (start.strides) strides.push_back(*start.strides);
      }
      gpu_.write(slices_, memory_of(slices));
      item.weights = slices_.address();
    }
    gpu_.with_queue([&](cuda::Queue& queue) {
      queue.launch(cuda::Kernel::kLocoTiles, std::vector{item}, strides,
                   static_cast<uint32_t>(tile_count(segment)));
    });
  }

  template <typename Result>
  std::vector<Result> run(cuda::Kernel kernel, const std::vector<LocoBlockItem>& blocks,
                          const cuda::LocoArrays& arrays) {
    std::vector<Result> results(blocks.size());
    const MutableByteView out = memory_of(results);
    gpu_.with_queue([&](cuda::Queue& queue) {
      queue.launch(kernel, blocks, std::vector{arrays});
      queue.download(queue.results(), out.size());
      queue.wait();
      std::copy_n(queue.results().host.data(), out.size(), out.data());
    });
    return results;
  }

  std::vector<LocoTileReport> read_reports(size_t segment) {
    std::vector<LocoTileReport> reports(tile_count(segment));
    gpu_.read(reports_, memory_of(reports));
    return reports;
  }

  uint64_t theta_crc(size_t segment) {
    std::vector<cuda::Run> runs;
    for (const auto& [tensor, begin, end] : shape_.grid.segments()[segment]) {
      runs.push_back({state_ + (shape_.grid.start(tensor) + begin) * sizeof(float),
                      (end - begin) * sizeof(float)});
    }
    uint64_t crc = 0;
    gpu_.with_queue([&](cuda::Queue& queue) {
      const std::vector<uint64_t> crcs = cuda::crcs(queue, runs);
      for (size_t i = 0; i < runs.size(); ++i) {
        crc = codec::crc64_combine(crc, crcs[i], runs[i].bytes);
      }
    });
    return crc;
  }

  // Lays blocks of these sizes end to end in the message buffer, and calls `action(first, places)`
  // for as many at a time as fit.
  template <typename Action>
  void in_batches(const std::vector<uint64_t>& sizes, const Action& action) {
    for (size_t first = 0; first < sizes.size();) {
      std::vector<GpuPointer> places;
      for (uint64_t used = 0; first + places.size() < sizes.size();) {
        const uint64_t size = sizes[first + places.size()];
        if (used + size > message_bytes_) break;
        places.push_back(message_ + used);
        used += cuda::room_for(size);
      }
      if (places.empty()) fail(Code::kCorrupt, "a block is longer than its weights allow");
      action(first, places);
      first += places.size();
    }
  }

  std::vector<LocoMessage> write_blocks(size_t segment, const Coding& coding,
                                        const std::vector<LocoTileReport>& reports) {
    const std::vector<Block>& blocks = shape_.grid.blocks(segment);
    std::vector<LocoMessage> coded(blocks.size());
    std::vector<LocoBlockItem> items;
    std::vector<LocoMessage*> outputs;
    uint32_t first_tile = 0;
    for (size_t index = 0; index < blocks.size(); ++index) {
      const Block& block = blocks[index];
      LocoMessage& out = coded[index];
      for (size_t i = 0; i < block.size(); ++i) {
        out.entries += coding.dense ? block[i].weights : reports[first_tile + i].entries;
      }
      if (coding.dense) {
        out.bytes.resize(padded_weights(block) * sizeof(float));
        gpu_.read(values_ + (block[0].start - blocks[0][0].start) * sizeof(float), out.bytes);
      } else if (out.entries != 0) {
        items.push_back({first_tile, static_cast<uint32_t>(block.size()),
                         static_cast<uint32_t>(sample_stride(padded_weights(block))),
                         static_cast<uint32_t>(sample_stride(out.entries))});
        outputs.push_back(&out);
      }
      first_tile += static_cast<uint32_t>(block.size());
    }

    // rANS writes backwards, so a first pass finds where each block's words end.
    const cuda::LocoArrays arrays = arrays_for(segment, coding);
    const auto counted = run<LocoCoded>(cuda::Kernel::kLocoWrite, items, arrays);
    std::vector<uint64_t> sizes;
    for (const LocoCoded& one : counted) sizes.push_back(one.words * sizeof(uint16_t));
    in_batches(sizes, [&](size_t first, const std::vector<GpuPointer>& places) {
      std::vector<LocoBlockItem> batch;
      for (size_t i = 0; i < places.size(); ++i) {
        batch.push_back(items[first + i]);
        batch[i].words = places[i].address();
        batch[i].coded = counted[first + i];
      }
      run<uint8_t>(cuda::Kernel::kLocoWrite, batch, arrays);
      for (size_t i = 0; i < places.size(); ++i) {
        Bytes words(sizes[first + i]);
        gpu_.read(places[i], words);
        outputs[first + i]->bytes = block_of(batch[i], coding, reports, words);
      }
    });
    return coded;
  }

  // The values are the sum of this many messages.
  std::vector<LocoMessage> write_rounded(size_t segment, const Coding& coding, size_t messages,
                                         uint32_t seed) {
    cuda::LocoTilesItem item = item_for(LocoTask::kRoundMean, segment, coding);
    item.messages = static_cast<float>(messages);
    item.seed = seed;
    run(segment, item);
    return write_blocks(segment, coding, read_reports(segment));
  }

  static Bytes block_of(const LocoBlockItem& item, const Coding& coding,
                        const std::vector<LocoTileReport>& reports, ByteView words) {
    ByteWriter thresholds;
    for (uint32_t tile = 0; coding.floor != 0 && tile < item.tiles; ++tile) {
      thresholds.fixed(static_cast<uint16_t>(reports[item.first_tile + tile].threshold >> 16));
    }
    SparseBlock fields{.thresholds = thresholds.view(), .words = words};
    for_each_number(fields.code, [&](ByClass& numbers, size_t weight_class, size_t place) {
      numbers.set(weight_class, item.coded.code[place]);
    });
    std::ranges::copy(item.coded.coders, fields.coders.begin());
    return write_sparse_block(fields);
  }

  void add_up(size_t segment, std::span<const Input> inputs) {
    run(segment, item_for(LocoTask::kClear, segment));
    for (const Input& input : inputs) add(segment, input, as_array(values_, segment));
  }

  // Adds a message's values to the array `total`, or with 0 only checks them.
  void add(size_t segment, const Input& input, cuda::Address total) {
    if (input.coding.dense) return add_dense(segment, input, total);
    const std::vector<Block>& blocks = shape_.grid.blocks(segment);
    cuda::LocoArrays arrays = arrays_for(segment, input.coding);
    arrays.values = total;
    std::vector<uint64_t> sizes;
    for (const ByteView bytes : input.blocks) sizes.push_back(bytes.size());
    uint32_t next_tile = 0;
    in_batches(sizes, [&](size_t first, const std::vector<GpuPointer>& places) {
      std::vector<LocoBlockItem> batch;
      for (size_t i = 0; i < places.size(); ++i) {
        const ByteView bytes = input.blocks[first + i];
        const auto tiles = static_cast<uint32_t>(blocks[first + i].size());
        const uint32_t first_tile = std::exchange(next_tile, next_tile + tiles);
        if (bytes.empty()) continue;
        const SparseBlock fields = read_sparse_block(bytes, input.coding, tiles);
        LocoBlockItem& item = batch.emplace_back(LocoBlockItem{first_tile, tiles});
        item.thresholds = fields.thresholds.empty() ? 0 : places[i].address();
        item.words = (places[i] + (fields.words.data() - bytes.data())).address();
        item.coded.words = static_cast<uint32_t>(fields.words.size() / sizeof(uint16_t));
        for_each_number(fields.code, [&](const ByClass& numbers, size_t of_class, size_t place) {
          item.coded.code[place] = static_cast<uint16_t>(numbers.whole[of_class]);
        });
        std::ranges::copy(fields.coders, item.coded.coders);
        gpu_.write(places[i], bytes);
      }
      for (const auto& end : run<cuda::LocoBlockEnd>(cuda::Kernel::kLocoRead, batch, arrays)) {
        check_block_end({end.fits, end.too_large ? kValueLimit : 0});
      }
    });
  }

  void add_dense(size_t segment, const Input& input, cuda::Address total) {
    const std::vector<Block>& blocks = shape_.grid.blocks(segment);
    uint64_t used = 0;
    for (size_t index = 0; index < blocks.size(); ++index) {
      const ByteView bytes = input.blocks[index];
      check_block_end({bytes.size() == padded_weights(blocks[index]) * sizeof(float), 0});
      gpu_.write(message_ + std::exchange(used, used + bytes.size()), bytes);
    }
    cuda::LocoTilesItem item = item_for(LocoTask::kAddDense, segment);
    item.arrays.values = total;
    item.dense = as_array(message_, segment);
    run(segment, item);
    for (const LocoTileReport& tile : read_reports(segment)) check_block_end({true, tile.largest});
  }

  const Shape& shape_;
  cuda::Gpu& gpu_;
  const GpuPointer state_;
  std::vector<size_t> first_tiles_;  // Of each segment, and then the number of all tiles.
  std::vector<cuda::DeviceMemory> memory_;
  GpuPointer tiles_;
  GpuPointer reports_;
  GpuPointer slices_;
  GpuPointer values_;  // One segment's sent values, or their sum.
  GpuPointer message_;
  uint64_t message_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Arithmetic> gpu_arithmetic(const Shape& shape, GpuPointer state) {
  return std::make_unique<GpuArithmetic>(shape, state);
}

}  // namespace pulse::loco
