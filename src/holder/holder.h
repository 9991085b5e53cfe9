#pragma once

#include "patch/decoded.h"
#include "stream/download.h"

// This folder has every place that weights land: a mirror, a live model on any device, a folder and
// a rank's shards. receive/catch_up.h brings any of them to a version.
namespace pulse {

// Weights from which a route can start.
struct Holding {
  std::optional<Position> position;  // The version that they are taken to be, if that is known.
  LayoutPtr layout;                  // That version's, whatever files the weights are in.
  std::shared_ptr<const Weights> weights;  // Null for a reader that cannot see them.
};

// A version that a holder has decoded, and has not yet taken on. It needs its holder until it is
// committed, and `decoded.replay` is its download's.
class Staged {
 public:
  virtual ~Staged() = default;

  // Only once the weights have been verified.
  virtual void commit(const Manifest& /*version*/) {}

  Decoded decoded;
  bool overwrote_base = false;  // To stop now would lose both versions.
};

class Holder {
 public:
  virtual ~Holder() = default;

  // Asked once. `wanted_layout` gives the headers of the version to be reached, for some requests.
  virtual std::optional<Holding> holding(const std::function<LayoutPtr()>& wanted_layout) = 0;
  // Hears that weights of no known version were found to be those of one with this layout.
  virtual void recognised(const Layout& /*layout*/) {}

  // Decodes a download, which builds on the holding, on a seed or on nothing. It checks no digest.
  virtual std::unique_ptr<Staged> stage(Download& download, const Manifest& version,
                                        const RunOptions& run) = 0;
  // Whether staging has written over the holding.
  [[nodiscard]] virtual bool used_up() const { return false; }
};

// Stages, and throws kCorrupt unless the weights are the version's. If the holder has no CRCs to
// give, whoever takes the weights from it must check them.
std::unique_ptr<Staged> stage_verified(Holder& holder, Download& download, const Manifest& version,
                                       const RunOptions& run);

}  // namespace pulse
