#pragma once

#include <array>
#include <memory>
#include <optional>

#include "base/bytes.h"
#include "codec/lanes.h"
#include "tensor/dtype.h"

// This folder compresses the difference between old and new weights. It does no I/O and starts no
// threads. Start at GroupEncoder and GroupDecoder below. kernels.h lists the SIMD loops, which are
// in the -inl.h files, and docs/reference/codecs.md gives the bytes.
//
// A chunk is up to 256 KiB of one tensor, and a group is a run of chunks that share code tables. A
// lane is the integer of 1, 2 or 4 bytes that the codecs compare, which is usually one weight. A
// chunk is stored as unchanged, as sparse (a list of changes) or as dense (all of its new bytes).
//
// The context codec sorts a chunk's lanes into 16 classes by their old exponent, counted from the
// chunk's exponent offset. The lanes of a class are its members, and a member's rank is its number
// within the class. A change is stored as its gap (the unchanged members before it) and its
// distance (how many representable values it moved).
namespace pulse::codec {

constexpr size_t kChunkBytes = 256 * kKiB;
constexpr size_t kMaxGroupChunks = 4096;
constexpr size_t kMaxPayloadBytes = 16 * kMiB;

// The codec numbers as they are stored. Under any codec a chunk may be dense, and under kDense all
// are.
enum class Id : uint8_t { kDense = 0, kContext = 1, kValuesZstd = 2, kValuesLz4 = 3 };
constexpr uint8_t kIdCount = 4;

// 1 to kChunkBytes bytes of one tensor, in whole elements, at any alignment.
struct ChunkShape {
  Dtype dtype = Dtype::kU8;
  uint32_t bytes = 0;
};

struct ChunkCrcs {
  uint64_t before = 0;
  uint64_t after = 0;
};

// How a chunk's weights that are NaN or infinite have changed.
struct NonFiniteChange {
  uint64_t turned = 0;      // They were finite, or are new.
  uint64_t healed = 0;      // They are finite again.
  bool old_unseen = false;  // Old bytes on a GPU were replaced unread, so both may be off.

  void operator+=(const NonFiniteChange& more) {
    turned += more.turned;
    healed += more.healed;
    old_unseen = old_unseen || more.old_unseen;
  }
};

struct ChunkScan {
  ChunkCrcs crcs;        // `before` is 0 for a chunk with no base.
  uint32_t changed = 0;  // Elements, or bytes of a packed dtype; all of them if there is no base.
  NonFiniteChange non_finite;
};

// Counts of the lanes in which two chunks differ, from which rewrite.h decides whether to store the
// chunk dense.
struct Differences {
  uint32_t lanes = 0;
  uint32_t replaced = 0;          // Those whose top 16 bits changed.
  uint32_t replaced_in_head = 0;  // The replaced lanes within the first kHeadBytes.
  uint32_t pairs = 0;             // Pairs of lanes with a change. Only 8-byte dtypes need it.
  // Sampled lanes whose top bit changed. Needed only if half of the lanes in the first kHeadBytes
  // are replaced.
  uint32_t flipped = 0;
};
constexpr size_t kHeadBytes = 256;
// A chunk's sample is this many evenly spaced runs of lanes, on the GPU too.
constexpr size_t kSampleRuns = 8;
constexpr size_t kSampleRunLanes = 16;

struct ChangeList;
class ClassLists;

// Whether the codec lists the dtype's changes by class, or else by ascending lane.
bool lists_by_class(Id id, Dtype dtype);

// Compares a chunk's old and new bytes, on the host or on a GPU. An encoder asks for one of the two
// lists.
class Comparison {
 public:
  struct ByClass {
    uint64_t crc;
    uint32_t exponent_offset;
  };

  virtual ~Comparison() = default;

  // Both return the CRC of the new bytes.
  virtual uint64_t list_ascending(ChangeList& out) = 0;
  virtual ByClass list_by_class(ClassLists& out) = 0;
  // The new bytes, which are needed only if very many changed.
  virtual ByteView after() = 0;
};

class GroupEncoder {
 public:
  static std::unique_ptr<GroupEncoder> make(Id id);
  virtual ~GroupEncoder() = default;

  // Reads the chunk now and keeps no pointer. `before` is empty if there is no base, as it must be
  // under kDense. If `advance` is given it is `before`'s own memory, and ends equal to `after`.
  virtual ChunkScan add(Dtype dtype, ByteView before, ByteView after, uint8_t* advance) = 0;
  // The same for a chunk that has a base, and for which `rewritten_elements` is empty.
  virtual ChunkScan add(ChunkShape shape, Comparison& comparison, uint8_t* advance) = 0;

  // Once this is true, call `finish` before the next `add`. It depends only on the chunks' bytes.
  [[nodiscard]] virtual bool full() const = 0;

  // The payload of the chunks added, at least one. The encoder then starts a new group.
  virtual Bytes finish() = 0;
};

enum class ChunkMode : uint8_t { kUnchanged, kSparse, kDense };

// A sparse chunk's changes, in no particular order, with no lane twice. The views last until the
// workspace that made them is used again.
struct Changes {
  std::span<const uint32_t> lanes;   // Indices within the chunk.
  std::span<const uint32_t> values;  // The lanes' new bits.
  ChunkCrcs crcs;                    // Both 0 if decoded with no base.
};

using ClassCounts = std::array<uint32_t, kClasses>;

// A chunk's changes as the context codec stores them, which needs no old weights to read: class
// after class, by ascending rank. A dtype with no exponent has one class, and its ranks are lanes.
// The views last as long as those of Changes.
struct Steps {
  ClassCounts counts{};
  std::span<const uint32_t> ranks;
  std::span<const uint32_t> distances;  // Negative for a step down, in two's complement.
};

// One thread's buffers for decoding.
class Workspace {
 public:
  Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace();

  struct Buffers;
  Buffers& buffers() { return *buffers_; }

 private:
  std::unique_ptr<Buffers> buffers_;
};

// Takes payloads from anyone: bad bytes give kCorrupt or wrong values, in bounded time and memory.
// Chunks decode in any order, and threads may share a decoder.
class GroupDecoder {
 public:
  // `payload` must outlive the decoder.
  static std::unique_ptr<GroupDecoder> make(Id id, ByteView payload,
                                            std::vector<ChunkShape> chunks);
  virtual ~GroupDecoder() = default;

  [[nodiscard]] virtual ChunkMode mode(size_t chunk) const = 0;

  // `before` is the chunk's old bytes, and their CRC is computed in the same pass. Under the values
  // codecs it may be empty. Under kContext a wrong base gives kCorrupt or a wrong CRC.
  virtual Changes decode_sparse(size_t chunk, ByteView before, Workspace& workspace) const = 0;

  // Patches in place a chunk that is in cache, and takes no CRC.
  virtual void apply_sparse(size_t chunk, MutableByteView bytes, Workspace& workspace) const = 0;

  // These two decode a sparse chunk of the context codec whose old bytes are on a GPU. The caller
  // gets the exponent offset, counts the members of each class under it, and then reads the steps.
  [[nodiscard]] virtual uint32_t exponent_offset(size_t chunk) const = 0;
  virtual Steps read_steps(size_t chunk, const ClassCounts& members,
                           Workspace& workspace) const = 0;

  virtual void decode_dense(size_t chunk, MutableByteView out, Workspace& workspace) const = 0;
};

// Writes `values[i]` to lane `lanes[i]` of `target`, prefetching ahead.
void scatter(unsigned lane_bytes, std::span<const uint32_t> lanes, std::span<const uint32_t> values,
             uint8_t* target);

// The instruction set that the kernels run on, such as "AVX2". PULSE_SIMD in the environment caps
// it.
std::string_view simd_target();

}  // namespace pulse::codec
