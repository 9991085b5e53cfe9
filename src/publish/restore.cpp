#include "publish/restore.h"

#include "holder/mirror_holder.h"
#include "holder/shards_holder.h"
#include "publish/shards.h"
#include "receive/base_search.h"

namespace pulse {

void restore_mirror(Mirror& mirror, const MirrorTarget& target, const Stream& stream,
                    const PublisherOptions& options, const Ranks& ranks, const Cancel& cancel) {
  LayoutPtr layout;
  const auto give_up = [&](const Error& error) {
    options.observer.warn(
        fmt::format("sending a full version, as the last could not be rebuilt: {}", error.what()));
    return Bytes();
  };
  const auto report = [&] {
    try {
      // Whoever can write to the store could forge weights with the right digest, so a publisher
      // with a key builds only on what it signed.
      Trust trust;
      if (options.key) trust.keys = {options.key->public_key()};
      History history(stream, trust, cancel);
      const ManifestPtr last = history.manifest(target.version);
      std::unique_ptr<Holder> holder;
      if (ranks.alone()) {
        holder =
            std::make_unique<MirrorHolder>(mirror, MirrorHolder::Options{.match_by_digest = true});
      } else {
        holder = std::make_unique<ShardsHolder>(mirror, *target.shards);
      }
      const CaughtUp version = catch_up(*holder, history, last,
                                        {{options.spool, {}, !ranks.alone(), options.observer},
                                         {options.threads, cancel, options.observer},
                                         last->anchor.on_base ? target.seed : fs::path()});
      version.staged->commit(*last);
      layout = version.staged->decoded.weights->layout();
    } catch (const BaseUnavailable& error) {
      return give_up(error);
    } catch (const Error& error) {
      if (!is_unusable(error)) throw;
      return give_up(error);
    }
    ByteWriter out;
    write_slots(out, mirror.slots());
    return out.take();
  };
  const auto decide = [&](const std::vector<Bytes>& messages) {
    try {
      ShardTable table;
      for (const Bytes& message : messages) {
        if (message.empty()) return Bytes();
        ByteReader in(message, "a rank's shards");
        table.read(in);
      }
      if (State{weights_digest(*layout, table.crcs(*layout)), layout->files_digest()} !=
          target.state) {
        fail(Code::kCorrupt, "the ranks' shards of it have the wrong digest");
      }
    } catch (const Error& error) {
      return give_up(error);
    }
    return Bytes{1};
  };
  if (ranks.agree(Ranks::Channel::kCommit, report, decide).empty()) return;
  set_label_or_warn(mirror, {target.state, ranks.leads() ? layout : nullptr}, options.observer);
}

}  // namespace pulse
