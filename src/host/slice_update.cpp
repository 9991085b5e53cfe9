#include "host/slice_update.h"

#include "base/fail.h"
#include "patch/copy_tensors.h"

namespace pulse::host {
namespace {

constexpr uint64_t kListBlockBytes = 16 * kMiB;

void check_fit(const RankSlices& all, std::span<const size_t> slices, const LiveModel& memory) {
  bool fits = slices.size() == memory.tensors().size();
  for (size_t i = 0; fits && i < slices.size(); ++i) {
    const Slice& slice = all.slices.at(slices[i]);
    const TensorInfo& info = memory.tensors()[i].info;
    fits = info.bytes() == slice.bytes() && info.dtype == all.tensors[slice.tensor].dtype;
  }
  if (!fits) fail(Code::kInvalidArgument, "a rank's memory does not fit its slices");
}

}  // namespace

SliceTarget::SliceTarget(const RankSlices& all, std::vector<size_t> slices, const LiveModel& memory)
    : numbers_(std::move(slices)) {
  check_fit(all, numbers_, memory);
  std::vector<LiveTensor> tensors = memory.tensors();
  std::vector<TensorInfo> infos;
  for (LiveTensor& tensor : tensors) {
    const Slice& slice = all.slices[numbers_[infos.size()]];
    // A layout sorts by name, and this keeps the order.
    tensor.info.name =
        fmt::format("slice {:07} of {}", infos.size(), all.tensors[slice.tensor].name);
    infos.push_back(tensor.info);
  }
  layout_ = standard_layout(std::move(infos), {}, {});
  model_ = std::make_shared<const LiveModel>(std::move(tensors));
}

std::vector<uint64_t> crc_shares(const RankSlices& all, std::span<const size_t> slices,
                                 const LiveModel& memory, const RunOptions& run) {
  check_fit(all, slices, memory);
  std::vector<Slice> chosen;
  for (const size_t slice : slices) chosen.push_back(all.slices[slice]);
  std::vector<uint64_t> tensor_bytes(all.tensors.size());
  std::ranges::transform(all.tensors, tensor_bytes.begin(), &TensorInfo::bytes);
  return pulse::crc_shares(memory, chosen, tensor_bytes, run);
}

// The mirror's tensors that the rank has slices of, by their numbers in the version.
class SliceUpdate::MappedTensors final : public Tensors {
 public:
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override {
    return tensors[tensor].subspan(offset, scratch.size());
  }

  std::vector<ByteView> tensors;
};

// The new bytes of the target's slices.
class SliceUpdate::TargetWeights final : public Weights {
 public:
  explicit TargetWeights(const SliceUpdate& update) : update_(update) {}

  [[nodiscard]] const LayoutPtr& layout() const override { return update_.target_->layout(); }
  [[nodiscard]] ByteView read(size_t tensor, uint64_t offset,
                              MutableByteView scratch) const override {
    return update_.read_slice(update_.target_->slices()[tensor], offset, scratch);
  }

 private:
  const SliceUpdate& update_;
};

SliceUpdate::SliceUpdate(std::shared_ptr<Client> client, Grant grant, MirrorFiles files,
                         RunOptions run)
    : client_(std::move(client)),
      wanted_(client_->wanted()),
      grant_(std::move(grant)),
      files_(std::move(files)),
      run_(std::move(run)),
      weights_(std::make_unique<TargetWeights>(*this)) {
  if (!grant_.facts.has_mirror || !grant_.facts.fits) return;
  mirror_ = std::make_unique<MappedTensors>();
  mirror_->tensors.resize(wanted_->tensors.size());
  for (size_t i = 0; i < grant_.places.size(); ++i) {
    const size_t tensor = wanted_->slices[i].tensor;
    const auto [file, offset] = grant_.places[i];
    mirror_->tensors[tensor] =
        files_[file]->pages.bytes().subspan(offset, wanted_->tensors[tensor].bytes());
  }
}

SliceUpdate::~SliceUpdate() = default;

ByteView SliceUpdate::read_slice(size_t slice, uint64_t offset, MutableByteView scratch) const {
  if (mirror_) return SlicedTensors(*mirror_, wanted_->slices).read(slice, offset, scratch);
  client_->read(slice, offset, scratch);
  return scratch;
}

void SliceUpdate::read(size_t slice, MutableByteView out) const {
  if (out.size() != wanted_->slices.at(slice).bytes()) {
    fail(Code::kInvalidArgument, "the buffer does not have the slice's size");
  }
  for (uint64_t at = 0; at < out.size(); at += 4 * kPieceBytes) {
    const MutableByteView part = out.subspan(at, std::min(4 * kPieceBytes, out.size() - at));
    const ByteView bytes = read_slice(slice, at, part);
    if (bytes.data() != part.data()) std::ranges::copy(bytes, part.begin());
  }
}

ByteView SliceUpdate::tensor_of(size_t slice) const {
  if (!mirror_) fail(Code::kInvalidArgument, "the host has no mirror of this version");
  return mirror_->tensors[wanted_->slices.at(slice).tensor];
}

Pages SliceUpdate::writable_tensor_of(size_t slice) const {
  const uint64_t bytes = tensor_of(slice).size();
  const auto [file, offset] = grant_.places[slice];
  return Pages::of_shared_file(files_[file]->file, offset, bytes, Pages::Sharing::kPrivateWrites);
}

std::unique_ptr<StagedChanges> SliceUpdate::fetch_changes() {
  const Layout& layout = *target_->layout();
  std::vector<Update::Change> kinds;
  for (const size_t slice : target_->slices()) kinds.push_back(grant_.kinds.at(slice));
  lists_.clear();
  std::vector<MutableByteView> messages;
  if (std::ranges::count(kinds, Update::Change::kSparse) != 0) {
    MutableByteView room;
    client_->changes(target_->slices(), [&](ByteView message) {
      if (message.size() > room.size()) {
        const uint64_t bytes = std::max<uint64_t>(message.size(), kListBlockBytes);
        room = lists_.emplace_back(Pages::anonymous(bytes)).bytes();
      }
      std::ranges::copy(message, room.begin());
      messages.push_back(std::exchange(room, room.subspan(message.size())).first(message.size()));
    });
  }
  std::vector<StagedChanges::Cell> cells;
  for (const MutableByteView message : messages) {
    ByteReader in(message, "the host's changes");
    while (in.remaining() != 0) {
      const auto header = in.fixed<CellHeader>();
      const uint64_t begin = header.cell * kCellBytes;
      const size_t each = ChangeArray::bytes_for(layout.tensors().at(header.slice).dtype, 1);
      uint8_t* const list = &message[message.size() - in.remaining()];
      cells.push_back(
          {{header.slice, begin, next_edge(begin, kCellBytes, layout.bytes(header.slice))},
           static_cast<uint32_t>(in.raw(header.bytes).size() / each),
           list});
    }
  }
  return std::make_unique<StagedChanges>(target_->layout(), std::move(kinds), std::move(cells));
}

void SliceUpdate::prepare(std::shared_ptr<const SliceTarget> target) {
  checked_writer_.reset();
  scatter_.reset();
  target_ = std::move(target);
  decoded_ = {weights_.get(), nullptr, std::nullopt, fetch_changes()};
  const Layout& layout = *target_->layout();
  if (mirror_) {
    std::vector<uint64_t>& crcs = decoded_.crcs.emplace();
    for (const size_t slice : target_->slices()) crcs.push_back(grant_.crcs[slice]);
    checked_writer_.emplace(decoded_, weights_digest(layout, crcs), target_->model(), run_);
    return;
  }
  std::vector<ScatterPlan::Target> sparse;
  for (size_t i = 0; i < layout.tensors().size(); ++i) {
    if (decoded_.kind(i) == Update::Change::kSparse)
      sparse.push_back({i, target_->model()->memory(i)});
  }
  scatter_.emplace(*decoded_.changes, layout, sparse, run_.threads, nullptr);
}

void SliceUpdate::write() const {
  if (checked_writer_) return checked_writer_->write(false);
  if (!scatter_) fail(Code::kInvalidArgument, "the update has not been prepared");
  // These lists have no old values to compare with.
  static_cast<void>(scatter_->write());
  const Layout& layout = *target_->layout();
  std::vector<TensorCopy> whole;
  for (size_t i = 0; i < layout.tensors().size(); ++i) {
    if (decoded_.kind(i) != Update::Change::kWhole) continue;
    whole.push_back({i, layout.bytes(i), *target_->model()->memory(i)});
  }
  copy_tensors(*weights_, whole, run_.threads);
}

}  // namespace pulse::host
