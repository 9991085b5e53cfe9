#include "holder/mirror.h"

#include <sys/file.h>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/parallel.h"
#include "codec/crc64.h"
#include "patch/chain.h"
#include "patch/encoder.h"
#include "stream/wire.h"

namespace pulse {

struct Mirror::Block {
  Pages pages;
  uint64_t number = 0;
};

namespace {

constexpr Magic kTableMagic{"PULSEMR", "a mirror's table"};
constexpr std::string_view kTable = "mirror-table";
constexpr std::string_view kFiles = "mirror-files";
constexpr std::string_view kLock = "mirror-lock";
constexpr std::string_view kBlockPrefix = "mirror-block-";
constexpr uint64_t kAlignment = 64;

class SlotWeights final : public Weights {
 public:
  SlotWeights(LayoutPtr layout, std::vector<Mirror::Slot> slots)
      : layout_(std::move(layout)), slots_(std::move(slots)) {}

  [[nodiscard]] const LayoutPtr& layout() const override { return layout_; }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override {
    return slots_[tensor].bytes().subspan(offset, scratch.size());
  }

 private:
  LayoutPtr layout_;
  std::vector<Mirror::Slot> slots_;
};

void check_crcs(const Mirror::Slots& slots, const RunOptions& run) {
  std::vector<const Mirror::Slot*> list;
  for (const auto& entry : slots) list.push_back(&entry.second);
  parallel_for(list.size(), thread_count(run.threads), [&](unsigned, size_t item) {
    run.cancel.check();
    if (codec::crc64_from_memory(list[item]->bytes()) != list[item]->crc) {
      fail(Code::kCorrupt, "its copy of tensor {} has changed", quote(list[item]->info.name));
    }
  });
}

}  // namespace

MutableByteView Mirror::Slot::bytes() const {
  return block ? block->pages.bytes().subspan(offset, end - begin) : MutableByteView();
}

Mirror::Mirror(Backing backing, fs::path folder, const RunOptions& run)
    : backing_(backing), folder_(std::move(folder)) {
  if (backing_ == Backing::kMemory) return;
  make_folders(folder_);
  if (backing_ == Backing::kTemporaryFiles) return;
  lock_ = File::open_or_create(folder_ / kLock);
  if (!lock_->try_lock()) {
    fail(Code::kIo, "the mirror in {} is in use by another PULSE process; give each its own folder",
         quote(folder_.string()));
  }
  try {
    if (const std::optional<Bytes> table = read_file(folder_ / kTable, kMaxIndexBytes))
      load(*table);
  } catch (const Error& error) {
    if (error.code() == Code::kUnsupported)
      fail(error.code(), "{}: {}", quote(folder_.string()), error.what());
    forget_damaged(error.what(), run.observer);
  }
  remove_stray_blocks();
}

Mirror::~Mirror() {
  // Closing would not do: a data loader's forked workers share the lock, and may live on.
  if (lock_) ::flock(lock_->descriptor(), LOCK_UN);
}

void Mirror::check(const RunOptions& run) {
  if (!needs_check_) return;
  try {
    check_crcs(slots_, run);
  } catch (const Error& error) {
    if (error.code() != Code::kCorrupt) throw;
    forget_damaged(error.what(), run.observer);
  }
  needs_check_ = false;
}

void Mirror::forget_damaged(std::string_view cause, const Observer& observer) {
  observer.warn(fmt::format("the mirror in {} is damaged, and will be rebuilt: {}",
                            quote(folder_.string()), cause));
  unsettle();
  slots_.clear();
  held_bytes_ = 0;
  open_block_.reset();
  saved_files_.reset();
  next_block_ = 0;
  remove_stray_blocks();
}

const Mirror::Slot* Mirror::find(const TensorInfo& info, uint64_t begin, uint64_t end) const {
  const auto found = slots_.find(info.name);
  if (found == slots_.end()) return nullptr;
  const Slot& slot = found->second;
  return slot.info == info && slot.begin == begin && slot.end == end ? &slot : nullptr;
}

std::unique_ptr<Weights> Mirror::weights(const LayoutPtr& layout) const {
  std::vector<Slot> whole;
  for (const TensorInfo& info : layout->tensors()) {
    const Slot* slot = find(info, 0, layout->bytes(whole.size()));
    if (slot == nullptr) return nullptr;
    whole.push_back({{}, 0, slot->end, 0, slot->block, slot->offset});
  }
  return std::make_unique<SlotWeights>(layout, std::move(whole));
}

void Mirror::unsettle() {
  label_.reset();
  needs_check_ = false;
  std::error_code error;
  if (lock_ && !fs::remove(folder_ / kTable, error) && error) {
    fail(Code::kIo, "cannot remove {}: {}", quote((folder_ / kTable).string()), error.message());
  }
}

void Mirror::drop_unless(const std::function<bool(const Slot&)>& keep) {
  if (std::erase_if(slots_, [&](const auto& entry) { return !keep(entry.second); }) == 0) return;
  held_bytes_ = 0;
  for (const auto& entry : slots_) held_bytes_ += entry.second.bytes().size();
  if (open_block_.use_count() == 1) open_block_.reset();
  remove_stray_blocks();
}

fs::path Mirror::block_path(uint64_t number) const {
  return folder_ / fmt::format("{}{}", kBlockPrefix, number);
}

std::shared_ptr<Mirror::Block> Mirror::new_block(uint64_t bytes) {
  const uint64_t number = next_block_++;
  if (backing_ == Backing::kMemory)
    return std::make_shared<Block>(Block{Pages::anonymous(bytes), number});
  const File file = lock_ ? File::create(block_path(number)) : File::anonymous(folder_);
  return std::make_shared<Block>(Block{Pages::of_file(file, bytes), number});
}

void Mirror::reserve(uint64_t bytes, size_t count) {
  if (bytes == 0) return;
  open_block_ = new_block(bytes + count * kAlignment);
  open_offset_ = 0;
}

Mirror::Slot& Mirror::place(const TensorInfo& info, uint64_t begin, uint64_t end) {
  if (find(info, begin, end) != nullptr) return slots_.find(info.name)->second;
  // Blocks grow with the mirror, so that a tiny model takes little, and a huge one stays within the
  // kernel's limit of about 65,000 mappings.
  const uint64_t shared_block_bytes = std::max(32 * kMiB, held_bytes_ / 64);
  const uint64_t bytes = end - begin;
  const bool fits = open_block_ && open_offset_ + bytes <= open_block_->pages.bytes().size();
  Slot slot{info, begin, end};
  if (!fits && bytes >= shared_block_bytes / 16) {
    slot.block = new_block(bytes);
  } else if (bytes > 0) {
    if (!fits) {
      const uint64_t last = open_block_ ? open_block_->pages.bytes().size() : 0;
      reserve(std::min(shared_block_bytes, 2 * std::max(last, bytes)), 1);
    }
    slot.block = open_block_;
    slot.offset = open_offset_;
    open_offset_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
  }
  Slot& placed = slots_[info.name];
  held_bytes_ += bytes - placed.bytes().size();
  return placed = std::move(slot);
}

void Mirror::settle(Label label) {
  label_ = std::move(label);
  if (lock_) save();
}

// Nothing is synced: after a power cut the CRCs show whether the blocks reached the disk.
void Mirror::save() {
  if (label_->layout && saved_files_ != label_->state.files) {
    replace_file(folder_ / kFiles,
                 index_between(nullptr, *label_->layout, Codec::kDense, 0).encode(),
                 Durability::kSurvivesProcess);
    saved_files_ = label_->state.files;
  }
  ByteWriter out;
  kTableMagic.write(out);
  out.fixed(label_->state);
  out.varint(label_->layout ? 1 : 0);
  write_texts(out, label_->notes);
  out.varint(slots_.size());
  for (const auto& [name, slot] : slots_) {
    write_info(out, slot.info);
    for (const uint64_t number :
         {slot.begin, slot.end, slot.block ? slot.block->number : 0, slot.offset}) {
      out.varint(number);
    }
    out.fixed(slot.crc);
  }
  out.raw(sha256(out.view()));
  replace_file(folder_ / kTable, out.view(), Durability::kSurvivesProcess);
  remove_stray_blocks();
}

void Mirror::load(ByteView table) {
  const size_t body_bytes = table.size() - std::min(table.size(), sizeof(Hash));
  if (body_bytes < kMagicBytes ||
      sha256(table.first(body_bytes)) != pulse::load<Hash>(&table[body_bytes])) {
    fail(Code::kCorrupt, "its table has a wrong checksum");
  }
  kTableMagic.check(table);
  ByteReader in(table.subspan(kMagicBytes, body_bytes - kMagicBytes), kTableMagic.subject);
  Label label{in.fixed<State>()};
  if (in.varint() != 0) {
    const Bytes files = read_file(folder_ / kFiles, kMaxIndexBytes).value_or(Bytes());
    label.layout = apply_file_edits(nullptr, PatchIndex::decode(files).edits);
    saved_files_ = label.layout->files_digest();
    if (saved_files_ != label.state.files) fail(Code::kCorrupt, "its side files have changed");
  }
  label.notes = read_texts(in);

  std::map<uint64_t, std::shared_ptr<Block>> blocks;
  for (size_t count = in.count(1); count > 0; --count) {
    Slot slot{read_info(in), in.varint(), in.varint()};
    const uint64_t number = in.varint();
    slot.offset = in.varint();
    slot.crc = in.fixed<uint64_t>();
    if (slot.end != slot.begin) {
      std::shared_ptr<Block>& block = blocks[number];
      if (!block) {
        const File file = File::open_or_create(block_path(number));
        block = std::make_shared<Block>(Block{Pages::of_file(file, file.size()), number});
      }
      const uint64_t size = block->pages.bytes().size();
      if (slot.offset > size || slot.end - slot.begin > size - slot.offset) {
        fail(Code::kCorrupt, "{} is cut short", quote(block_path(number).filename().string()));
      }
      slot.block = block;
      next_block_ = std::max(next_block_, number + 1);
    }
    slots_[slot.info.name] = slot;
    held_bytes_ += slot.bytes().size();
  }
  in.expect_end();
  label_ = std::move(label);
  needs_check_ = true;
}

void Mirror::remove_stray_blocks() const {
  if (!lock_) return;
  std::set<uint64_t> numbers;
  if (open_block_) numbers.insert(open_block_->number);
  for (const auto& entry : slots_) {
    if (entry.second.block) numbers.insert(entry.second.block->number);
  }
  std::set<fs::path> used;
  for (const uint64_t number : numbers) used.insert(block_path(number));
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_, ignored)) {
    if (entry.path().filename().string().starts_with(kBlockPrefix) &&
        !used.contains(entry.path())) {
      fs::remove(entry.path(), ignored);
    }
  }
}

}  // namespace pulse
