#pragma once

#include <mutex>
#include <set>

#include "pulse/fleet.h"
#include "stream/replica_record.h"

// This folder serves a fleet of workers. copy.cpp keeps a Replica in step with its source, through
// three parts that can run side by side. VersionCopier brings new versions, PinCopier brings pins,
// and Backfill brings anchors, mends damage and deletes what the source no longer keeps.
// status.cpp reads the state of a stream and its followers.
namespace pulse {

// The destination of a copy, and what the parts of the copy share. Any thread may call it.
class Replica {
 public:
  // The arguments outlive it.
  Replica(const Stream& source, const Stream& stream, const CopyOptions& options);

  [[nodiscard]] const Stream& source() const { return source_; }
  [[nodiscard]] const Stream& stream() const { return stream_; }
  [[nodiscard]] Store& store() const { return *stream_.access().store; }
  [[nodiscard]] const CopyOptions& options() const { return options_; }

  // Finds what an earlier copy left, and writes nothing. Throws if the place holds an original.
  void open(const Cancel& cancel);
  // The newest version that it shows with all earlier manifests, or null.
  [[nodiscard]] ManifestPtr head() const;
  void set_head(ManifestPtr head);

  // Marks the place as a replica of the stream that has this newest version, or of one that has
  // none yet. It comes before any other write.
  void claim(const ManifestPtr& source_head, const Cancel& cancel);
  // Throws kFenced if a trainer has since made the replica an original.
  void check_claim(const Cancel& cancel) const;
  // Tells readers that the replica is being kept up. Does nothing before `claim`.
  void renew_claim(const Cancel& cancel);

  [[nodiscard]] Metadata carried_pins() const;
  // An empty hash forgets the pin.
  void set_carried_pin(const std::string& name, const std::string& hash);

  // Stores a manifest. Returns whether it replaced a damaged one.
  bool put_manifest(uint64_t version, ByteView bytes, const Cancel& cancel) const;
  // Copies one manifest as it is, even if it is damaged at the source, since later ones name it.
  bool copy_manifest(History& source, uint64_t version) const;
  // The source's `floor`, or 0.
  [[nodiscard]] uint64_t source_floor(const Cancel& cancel) const;

  void count(const std::function<void(CopyReport&)>& add);
  // What has been counted since the last call.
  CopyReport take_report();
  // Warns once of something that could not be copied.
  void note_problem(const std::string& problem);
  [[nodiscard]] std::set<std::string> problems() const;

  // Set while new versions are being copied, so that other transfers can give way.
  std::atomic<bool> is_catching_up = false;

 private:
  void write_record(const Cancel& cancel);

  const Stream& source_;
  const Stream& stream_;
  const CopyOptions& options_;
  mutable std::mutex mutex_;
  ManifestPtr head_;
  ReplicaRecord record_;
  bool is_claimed_ = false;
  CopyReport report_;
  std::set<std::string> problems_;
};

// An anchor record or a pin, with the bytes that its signature covers.
struct StoredRecord {
  VersionRecord record;
  Bytes bytes;

  // Empty if it is absent. Throws if it is damaged.
  static std::optional<StoredRecord> read(const Stream& stream, const std::string& key,
                                          VersionRecord::Kind kind, const Cancel& cancel);
  // As `read`, but also empty if it is damaged.
  static std::optional<StoredRecord> read_if_sound(const Stream& stream, const std::string& key,
                                                   VersionRecord::Kind kind, const Cancel& cancel);
};

}  // namespace pulse
