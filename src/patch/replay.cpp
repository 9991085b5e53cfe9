#include "patch/replay.h"

#include <algorithm>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/crc64.h"

namespace pulse {
namespace {

using codec::ChunkMode;

uint32_t load_lane(const uint8_t* from, unsigned lane_bytes) {
  if (lane_bytes == 2) return load<uint16_t>(from);
  return lane_bytes == 1 ? *from : load<uint32_t>(from);
}

void compare(ByteView before, ByteView after, unsigned lane_bytes, std::vector<uint32_t>& lanes,
             std::vector<uint32_t>& values) {
  const int lane_shift = std::countr_zero(lane_bytes);
  const auto compare_lanes = [&](size_t begin, size_t end) {
    for (size_t at = begin; at < end; at += lane_bytes) {
      const uint32_t value = load_lane(&after[at], lane_bytes);
      if (value == load_lane(&before[at], lane_bytes)) continue;
      lanes.push_back(static_cast<uint32_t>(at >> lane_shift));
      values.push_back(value);
    }
  };
  size_t at = 0;
  for (; at + sizeof(uint64_t) <= after.size(); at += sizeof(uint64_t)) {
    if (load<uint64_t>(&before[at]) != load<uint64_t>(&after[at])) {
      compare_lanes(at, at + sizeof(uint64_t));
    }
  }
  compare_lanes(at, after.size());
}

}  // namespace

Replay::Replay(Chain chain, const Weights* base, SubsetPtr subset)
    : chain_(std::move(chain)), base_(base), subset_(std::move(subset)), groups_(chain_) {}

Replay::~Replay() = default;

std::vector<uint64_t> Replay::crcs_from(Extents decoded) const {
  const Layout& tensors = *layout();
  for (const Range& whole : whole_tensors(tensors)) {
    if (!is_wanted(subset_, tensors.tensors()[whole.tensor]))
      decoded.push_back({whole, subset_->crcs.at(whole.tensor)});
  }
  return tensor_crcs(tensors, std::move(decoded));
}

uint64_t Replay::piece_bytes() const {
  // One cell stays in a core's cache from its first patch to its last. But if the GroupCache is too
  // small, each piece opens its groups again, and then large pieces are better.
  return groups_.holds_every_link() ? kCellBytes : 4 * kPieceBytes;
}

std::vector<Replay::Cursor> Replay::cursors(const RunOptions& run) const {
  std::vector<Cursor> made;
  for (unsigned i = thread_count(run.threads); i > 0; --i) made.emplace_back(*this);
  return made;
}

ByteView Replay::read(size_t tensor, uint64_t offset, MutableByteView scratch) const {
  layout()->check_range(tensor, offset, scratch.size());
  std::unique_lock lock(mutex_);
  if (spare_cursors_.empty()) spare_cursors_.emplace_back(*this);
  Cursor cursor = std::move(spare_cursors_.back());
  spare_cursors_.pop_back();
  lock.unlock();

  Scratch edge;
  const uint64_t size = layout()->bytes(tensor);
  for (uint64_t at = offset, end = 0; at < offset + scratch.size(); at = end) {
    end = next_edge(at, piece_bytes(), offset + scratch.size());
    const MutableByteView out = scratch.subspan(at - offset, end - at);
    const Range cells{tensor, at - at % kCellBytes, next_edge(end - 1, kCellBytes, size)};
    const MutableByteView decoded = cells.size() == out.size() ? out : edge.take(cells.size());
    cursor.read(cells, decoded);
    if (decoded.data() != out.data()) std::memcpy(out.data(), &decoded[at - cells.begin], end - at);
  }
  lock.lock();
  spare_cursors_.push_back(std::move(cursor));
  return scratch;
}

codec::Workspace& Replay::Cursor::workspace() {
  if (!workspace_) workspace_ = std::make_unique<codec::Workspace>();
  return *workspace_;
}

void Replay::Cursor::trace(size_t tensor) {
  if (traced_ == tensor) return;
  const std::vector<Link>& links = replay_->chain_.links();
  starts_.resize(links.size());
  traced_ = ancestor_ = tensor;
  base_tensor_ = nullptr;
  for (first_link_ = links.size(); ancestor_ && first_link_ > 0;) {
    const Link& link = links[--first_link_];
    starts_[first_link_] = link.new_layout->start(*ancestor_);
    base_tensor_ = link.base_tensor(*ancestor_);
    ancestor_ = link.origin(*ancestor_);
  }
}

template <typename Action>
void Replay::Cursor::for_each_chunk(size_t link, const Range& piece, const Action& action) {
  const Link& patch = replay_->chain_.links()[link];
  std::shared_ptr<const OpenGroup> group;
  try {
    for (uint64_t offset = 0; offset < piece.size();) {
      const uint64_t position = starts_[link] + piece.begin + offset;
      const OpenGroup::Chunk* chunk = group ? group->chunk_at(position) : nullptr;
      if (chunk == nullptr) {
        group = replay_->groups_.open(patch, patch.group_at(position));
        chunk = group->chunk_at(position);
      }
      if (chunk == nullptr || chunk->bytes > piece.size() - offset) {
        fail(Code::kInvalidArgument, "a range does not lie on the grid of chunks");
      }
      const ChunkMode mode = group->decoder->mode(chunk->number);
      if (mode != ChunkMode::kDense && link == first_link_ && !ancestor_ &&
          base_tensor_ == nullptr) {
        fail(Code::kCorrupt, "the patch lacks the bytes of a tensor that it adds");
      }
      action(Stored{group, chunk->number, mode, offset, chunk->bytes});
      offset += chunk->bytes;
    }
  } catch (const Error& error) {
    throw LinkError(error, link);
  }
}

void Replay::Cursor::visit_chunks(size_t link, const Range& cell,
                                  const std::function<void(const Stored&)>& visit) {
  trace(cell.tensor);
  if (link >= first_link_) for_each_chunk(link, cell, visit);
}

void Replay::Cursor::apply_links(const Range& piece, MutableByteView bytes) {
  for (size_t link = first_link_; link < starts_.size(); ++link) {
    for_each_chunk(link, piece, [&](const Stored& found) {
      const MutableByteView chunk = bytes.subspan(found.offset, found.bytes);
      if (found.mode == ChunkMode::kDense) {
        found.group->decoder->decode_dense(found.number, chunk, workspace());
      } else if (found.mode == ChunkMode::kSparse) {
        found.group->decoder->apply_sparse(found.number, chunk, workspace());
      }
    });
  }
}

void Replay::Cursor::read(const Range& piece, MutableByteView out, Extents* base_extents) {
  trace(piece.tensor);
  if (ancestor_) {
    if (replay_->base_ == nullptr) fail(Code::kInvalidArgument, "the old weights are not at hand");
    const ByteView old = replay_->base_->read(*ancestor_, piece.begin, out);
    if (old.data() != out.data()) std::memcpy(out.data(), old.data(), out.size());
    if (base_extents != nullptr) {
      add_extent(*base_extents, {{*ancestor_, piece.begin, piece.end}, codec::crc64(out)});
    }
  } else if (base_tensor_ != nullptr) {
    const ByteView old = base_tensor_->read(piece.begin, out);
    if (old.data() != out.data()) std::memcpy(out.data(), old.data(), out.size());
  }
  apply_links(piece, out);
}

bool Replay::Cursor::is_dense(const Range& cell) {
  trace(cell.tensor);
  if (starts_.empty()) return false;
  bool dense = true;
  for_each_chunk(starts_.size() - 1, cell,
                 [&](const Stored& found) { dense = dense && found.mode == ChunkMode::kDense; });
  return dense;
}

codec::Changes Replay::Cursor::changes_from(const Range& cell, ByteView before) {
  trace(cell.tensor);

  // The usual case, one patch with one chunk here, needs no copy of the cell.
  std::optional<codec::Changes> direct;
  if (starts_.size() == 1) {
    for_each_chunk(0, cell, [&](const Stored& found) {
      if (found.bytes != cell.size() || found.mode == ChunkMode::kDense) return;
      if (found.mode == ChunkMode::kSparse) {
        direct = found.group->decoder->decode_sparse(found.number, before, workspace());
      } else {
        const uint64_t crc = codec::crc64_from_memory(before);
        direct = codec::Changes{{}, {}, {crc, crc}};
      }
    });
  }
  if (direct) return *direct;

  const MutableByteView after = after_.take(cell.size());
  std::memcpy(after.data(), before.data(), after.size());
  const uint64_t old_crc = codec::crc64(after);
  apply_links(cell, after);
  lanes_.clear();
  values_.clear();
  compare(before, after, lane_format(replay_->layout()->tensors()[cell.tensor].dtype).bytes, lanes_,
          values_);
  return {lanes_, values_, {old_crc, codec::crc64(after)}};
}

codec::Changes Replay::Cursor::changes_without_base(const Range& cell) {
  trace(cell.tensor);
  const unsigned lane_bytes = lane_format(replay_->layout()->tensors()[cell.tensor].dtype).bytes;
  const MutableByteView after = after_.take(cell.size());
  std::vector<uint64_t> written(cell.size() / lane_bytes / 64 + 1);
  const auto mark = [&](uint64_t lane) { written[lane / 64] |= uint64_t{1} << lane % 64; };
  for (size_t link = first_link_; link < starts_.size(); ++link) {
    for_each_chunk(link, cell, [&](const Stored& found) {
      const MutableByteView chunk = after.subspan(found.offset, found.bytes);
      const uint64_t first = found.offset / lane_bytes;
      if (found.mode == ChunkMode::kDense) {
        found.group->decoder->decode_dense(found.number, chunk, workspace());
        for (uint64_t lane = 0; lane < found.bytes / lane_bytes; ++lane) mark(first + lane);
      } else if (found.mode == ChunkMode::kSparse) {
        if (found.group->codec == codec::Id::kContext) {
          fail(Code::kUnsupported, "the context codec cannot be decoded without the old weights");
        }
        const codec::Changes changes =
            found.group->decoder->decode_sparse(found.number, {}, workspace());
        codec::scatter(lane_bytes, changes.lanes, changes.values, chunk.data());
        for (const uint32_t lane : changes.lanes) mark(first + lane);
      }
    });
  }
  lanes_.clear();
  values_.clear();
  for (size_t word = 0; word < written.size(); ++word) {
    for (uint64_t bits = written[word]; bits != 0; bits &= bits - 1) {
      const size_t lane = word * 64 + std::countr_zero(bits);
      lanes_.push_back(static_cast<uint32_t>(lane));
      values_.push_back(load_lane(&after[lane * lane_bytes], lane_bytes));
    }
  }
  return {lanes_, values_};
}

ReplayCrcs replay_all(const Replay& replay, const RunOptions& run,
                      const std::function<void(const Range&, ByteView)>& write,
                      const std::function<uint8_t*(const Range&)>& place) {
  std::vector<Replay::Cursor> cursors = replay.cursors(run);
  std::vector<Scratch> scratch(cursors.size());
  std::vector<Extents> before(cursors.size());
  std::vector<Extents> after(cursors.size());
  for_each_piece(wanted_tensors(*replay.layout(), replay.subset()), replay.piece_bytes(), run,
                 "apply", [&](unsigned worker, const Range& piece) {
                   const MutableByteView out = place ? MutableByteView(place(piece), piece.size())
                                                     : scratch[worker].take(piece.size());
                   cursors[worker].read(piece, out, &before[worker]);
                   add_extent(after[worker], {piece, codec::crc64(out)});
                   if (write) write(piece, out);
                 });
  return {replay.crcs_from(joined(after)), joined(before)};
}

void verify_digest(const Weights& weights, std::span<const uint64_t> crcs, const Hash& digest,
                   const std::optional<Hash>& sha256, const RunOptions& run) {
  if (const Hash found = weights_digest(*weights.layout(), crcs); found != digest) {
    fail(Code::kCorrupt, "the patched weights have digest {:.12}, and should have {:.12}",
         to_hex(found), to_hex(digest));
  }
  if (sha256 && weights_sha256(weights, run) != *sha256) {
    fail(Code::kCorrupt, "the patched weights do not have the SHA-256 that their writer recorded");
  }
}

}  // namespace pulse
