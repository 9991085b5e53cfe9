#pragma once

#include "patch/decoded.h"
#include "stream/download.h"

// This folder has a Holder for each place where a reader keeps weights: a mirror, a live model on
// any device, a checkpoint folder, and one rank's shards. A holder says what it has, and decodes a
// download into itself. receive/catch_up.h uses those two calls to bring any of them to a version.
namespace pulse {

// The weights that a holder already has, from which a route can start.
struct Holding {
  std::optional<Position> position;  // The version that they are taken to be, if that is known.
  LayoutPtr layout;  // That version's layout, even if the weights are in other files.
  std::shared_ptr<const Weights> weights;  // Null if the subscriber cannot read them.
  // Set if `weights` has only some tensors: each of those, whole, with the CRC that it should have.
  std::optional<Extents> only;
};

// A version that a holder has decoded, but has not yet made its current one. The holder must live
// until the commit, and the download for as long as `decoded.replay` is used.
class Staged {
 public:
  virtual ~Staged() = default;

  // Makes it the holder's current version. Call this only once the weights are verified.
  virtual void commit(const Manifest& /*version*/) {}

  Decoded decoded;
  // The old weights are gone, so cancelling now would lose both versions.
  bool overwrote_base = false;
};

class Holder {
 public:
  virtual ~Holder() = default;

  // What the holder has now. It is called once. A holder that must know which tensors to expect
  // calls `wanted_layout`, which costs some requests to the store.
  virtual std::optional<Holding> holding(const std::function<LayoutPtr()>& wanted_layout) = 0;
  // Called if the holder's weights were of no known version, and their digest has matched a version
  // with this layout, or they are the base model of one.
  virtual void matched_version(const Layout& /*layout*/) {}

  // Called before a commit that replaces weights which are a base that cannot be downloaded. Going
  // back to an earlier version will need it, so a holder that can keeps it, for `kept_base`.
  virtual void keep_base(const Observer& /*observer*/) {}
  // Null if there is none. It is not verified.
  [[nodiscard]] virtual std::shared_ptr<const Weights> kept_base() const { return nullptr; }

  // Whether `stage` can take patches that build on a seed, and not on the holder's own weights.
  [[nodiscard]] virtual bool starts_from_seed() const { return false; }
  // Decodes a download, whose patches build on the holder's weights, on a seed or on nothing. It
  // verifies no digest.
  virtual std::unique_ptr<Staged> stage(Download& download, const Manifest& version,
                                        const RunOptions& run) = 0;
  // Whether a failed `stage` has destroyed the weights that `holding` gave.
  [[nodiscard]] virtual bool overwrote_holding() const { return false; }
};

// Stages, and throws kCorrupt unless the result has the version's digest. A holder that could not
// see all the weights gives no CRCs, and then whoever takes the weights from it must verify them.
std::unique_ptr<Staged> stage_verified(Holder& holder, Download& download, const Manifest& version,
                                       const RunOptions& run);

}  // namespace pulse
