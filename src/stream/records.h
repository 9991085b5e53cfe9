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
  uint64_t bytes = 0;    // The total size of its objects.
  bool on_base = false;  // A full copy that is stored as a patch on the stream's base model.
};

// The model that a stream's full copies build on, of which the stream holds only a table of
// tensors. No field is an address: a reader's own settings say where a Hub is, and where a stream's
// neighbours are.
struct BaseModel {
  enum class Kind : uint8_t { kCheckpoint, kHub, kStream };

  Kind kind = Kind::kCheckpoint;
  // ORG/NAME on the Hub, or the name of a neighbouring stream, which is empty for any other stream.
  // A checkpoint's name is only for messages.
  std::string name;
  std::string revision;  // The Hub's commit, or the id of the stream.
  uint64_t version = 0;  // These two are only for a stream.
  Hash manifest{};
  Payload::Object table;
  uint64_t bytes = 0;  // Of the table's tensors.
  // For a checkpoint: the `file_identity` of one of its files, which may be the only copy there is.
  std::optional<Hash> original;
  std::string pin;  // For a stream: the name of the pin that keeps the version there, if any.

  // As a user would name it to `publish`, as far as that is known.
  [[nodiscard]] std::string describe() const;
  // For messages between ranks.
  [[nodiscard]] std::string to_text() const;
  static BaseModel from_text(std::string_view text);
};

// A copy of the base model in the stream itself. It needs no signature, since each of its tensors
// must have the SHA-256 in the table.
struct BaseCopy {
  State state;
  Payload data;

  [[nodiscard]] Bytes encode() const;
  static BaseCopy decode(ByteView bytes);
};

// The newest full copy that a manifest knows of: a finished anchor, or a full version.
struct AnchorMark {
  uint64_t version = 0;
  uint64_t bytes = 0;
  uint64_t patch_bytes = 0;  // The Manifest::patch_bytes of that version.
  bool on_base = false;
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
  std::optional<NonFinite> non_finite;
  std::optional<uint64_t> reverts_to;
  // If set, the manifest has format 2. A stream has the same one in every manifest.
  std::optional<BaseModel> base_model;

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
