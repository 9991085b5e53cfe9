#pragma once

#include "fleet/payload_copier.h"
#include "fleet/pin_copier.h"

namespace pulse {

// Looks after the versions that a replica already shows. It copies their anchors, which come late,
// and the data of old pins. It replaces what the replica has lost, and deletes what the source has
// collected. For one thread at a time.
class Backfill {
 public:
  Backfill(Replica& replica, PinCopier& pins, PayloadCopier::Priority priority)
      : replica_(replica), pins_(pins), payloads_(replica, priority) {}

  // Does what is due. The first call checks the whole replica. The replica must have a version.
  // Returns whether a pin names a version that the replica has yet to get.
  bool run(const Cancel& cancel);

 private:
  ManifestPtr mended_manifest(History& source, History& own, uint64_t version);
  void check_versions(History& source, uint64_t floor, uint64_t head);
  void mend_patches(History& source, std::vector<PayloadCopier::Item> batch);
  void find_new_anchors(History& own, uint64_t head);
  void copy_awaited_anchors(History& source, History& own, uint64_t floor, bool asks_for_all);
  void copy_old_anchors(History& source, History& own, uint64_t floor);
  bool copy_anchor(History& source, const ManifestPtr& manifest);
  bool carry_pins(History& source);
  void copy_route(History& source, uint64_t version);
  void collect(History& source, History& own, uint64_t floor);

  Replica& replica_;
  PinCopier& pins_;
  PayloadCopier payloads_;
  bool has_checked_ = false;
  uint64_t searched_ = 0;       // All versions before this one have been searched for anchors.
  std::set<uint64_t> awaited_;  // Versions whose anchor has been started, and is not copied.
  std::set<uint64_t> hopeless_pins_;  // Pinned versions that the source cannot restore either.
  uint64_t collected_floor_ = 0;
  unsigned runs_ = 0;
};

}  // namespace pulse
