#pragma once

#include "patch/digest.h"
#include "pulse/stream.h"
#include "stream/signing.h"

// The small JSON records of a stream. Each `decode` takes bytes from anyone, and throws kCorrupt,
// kUnsupported or kUntrusted. docs/reference/format.md lists the fields.
namespace pulse {

constexpr uint64_t kMaxObjectBytes = 64 * kMiB;

// A patch or a full copy in the store: a folder of objects, reached through its index.
struct Payload {
  struct Object {
    uint64_t bytes = 0;
    Hash hash{};
  };

  std::string folder;
  std::vector<Object> index;
  uint64_t bytes = 0;  // The total size of its objects.
};

// The newest full copy that a manifest knows of: a finished anchor, or a full version.
struct AnchorMark {
  uint64_t version = 0;
  uint64_t bytes = 0;
  uint64_t patch_bytes = 0;  // The Manifest::patch_bytes of that version.
};

struct Manifest {
  std::string stream;
  uint64_t version = 0;
  uint64_t step = 0;
  // From that version to this one, the steps never go down, so they can be bisected.
  uint64_t run_start = 0;
  int64_t time_ms = 0;
  std::string writer;
  Metadata metadata;
  std::optional<Hash> previous;
  std::optional<State> base;  // Empty for a full version.
  State target;
  std::optional<Hash> sha256;
  Codec codec = Codec::kContext;
  // For a full version: the patches after it can be decoded without the old weights.
  bool values_follow = false;
  ChangeCounts counts;
  Payload data;
  bool has_crc_list = false;
  uint64_t last_full = 0;
  uint64_t patch_bytes = 0;  // The total size of all patches up to this version.
  AnchorMark anchor;
  uint64_t anchor_started = 0;  // The newest version that is full, or whose anchor was begun.
  Retention retention;

  // These two are not stored as fields. `decode` sets them.
  Hash hash{};
  std::optional<PublicKey> signer;

  [[nodiscard]] bool full() const { return !base; }
  [[nodiscard]] bool may_have_anchor() const { return anchor_started == version; }
  [[nodiscard]] VersionInfo info() const;

  [[nodiscard]] Bytes encode(const std::optional<SigningKey>& key) const;
  static Manifest decode(ByteView bytes);
};
using ManifestPtr = std::shared_ptr<const Manifest>;

// An anchor record or a pin. It names its version by the manifest's hash too, so that it cannot be
// taken for a record of another stream.
struct VersionRecord {
  enum class Kind : uint8_t { kAnchor, kPin };

  Kind kind = Kind::kAnchor;
  std::string stream;
  uint64_t version = 0;
  Hash manifest{};
  std::optional<Payload> data;  // An anchor record without it is a tombstone.
  std::string name;             // Only for a pin.
  std::optional<PublicKey> signer;
  // When a pin was set. It rises with each move. The first release wrote none.
  std::optional<UnixTime> time;

  static VersionRecord about(const Manifest& manifest, Kind kind);
  [[nodiscard]] bool is_about(const Manifest& other) const;

  [[nodiscard]] Bytes encode(const std::optional<SigningKey>& key) const;
  static VersionRecord decode(ByteView bytes, Kind kind);
};

// What a garbage collector is about to delete, by version, in ascending order.
struct Announcement {
  std::vector<uint64_t> patches;
  std::vector<uint64_t> anchors;

  [[nodiscard]] Bytes encode() const;
  static Announcement decode(ByteView bytes);
};

// Identifies one version of one stream. It is all that a reader or writer must remember of a
// version.
struct Position {
  std::string stream;
  uint64_t version = 0;
  uint64_t step = 0;
  Hash manifest{};
  State state;
  uint64_t patch_bytes = 0;

  static Position of(const Manifest& manifest);
  bool operator==(const Position&) const = default;

  [[nodiscard]] Metadata to_notes() const;
  static std::optional<Position> from_notes(const Metadata& notes);
};

// This machine's clock, as records hold it.
inline UnixTime unix_now() {
  return std::chrono::floor<UnixTime::duration>(std::chrono::system_clock::now());
}

// A checksummed record of text fields, for the lease and for state on a local disk. `kind` names
// what it is.
Bytes encode_notes(std::string_view kind, const Metadata& notes);
Metadata decode_notes(std::string_view kind, ByteView bytes);

}  // namespace pulse
