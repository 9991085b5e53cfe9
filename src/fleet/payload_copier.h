#pragma once

#include "fleet/replica.h"
#include "stream/download.h"

namespace pulse {

// Copies the data of versions, and checks each object against its hash. What the replica already
// has is read back and checked in place of being fetched. For one thread at a time.
class PayloadCopier {
 public:
  enum class Priority : uint8_t { kFirst, kAfterNewVersions };

  // A version's patch or anchor. The version's list of CRCs goes with it.
  struct Item {
    ManifestPtr manifest;  // Null for a copy of the base model.
    VersionPayload payload;

    std::optional<Error> damage;  // Why the source could not give it.
    bool was_needed = false;      // Whether the replica lacked any of it.
  };

  PayloadCopier(Replica& replica, Priority priority) : replica_(replica), priority_(priority) {}

  // Fills in the outcome of each item. It throws only for a failure that is not damage.
  void copy(History& source, std::span<Item> items);

  // Copies the version's full copy and then its anchor record, unless the replica has both. Returns
  // false if neither side has a record. Throws if the source's are damaged.
  bool copy_anchor(History& source, const ManifestPtr& manifest);

  // Copies what the stream holds of its base model: the table, and the copy that `detach` may have
  // added. Damage is noted as a problem, since readers may have other routes.
  void copy_base(History& source, const BaseModel& model);

 private:
  void copy_base_copy(History& source, const BaseModel& model);
  bool copy_object(const History& source, const std::string& key, const Payload::Object& expected);
  void copy_crc_list(const History& source, const Manifest& manifest, const Layout& layout);
  LayoutPtr layout_of(History& source, const Manifest& manifest, const PatchIndex& index);
  void give_way(const Cancel& cancel) const;
  void run_all(const std::vector<std::function<void()>>& jobs) const;

  Replica& replica_;
  Priority priority_;
  LayoutPtr layout_;  // It has the tensors of the weights with the state `layout_state_`.
  State layout_state_;
  std::string base_folder_;  // Of the copy of the base model that is known to be in the replica.
};

}  // namespace pulse
