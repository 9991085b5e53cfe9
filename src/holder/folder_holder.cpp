#include "holder/folder_holder.h"

#include "checkpoint/writer.h"
#include "patch/checkpoint_notes.h"
#include "stream/base_model.h"
#include "tensor/file_names.h"

namespace pulse {
namespace {

std::unique_ptr<Checkpoint> try_open(const fs::path& folder,
                                     std::optional<std::vector<std::string>> files) {
  try {
    return Checkpoint::open(folder, {"", std::move(files)});
  } catch (const Error&) {
    return nullptr;
  }
}

// Beside the folder, where no loader will take its files for the model's.
fs::path kept_base_folder(const fs::path& folder) {
  return folder.parent_path() / ("." + folder.filename().string() + ".base");
}

class StagedInFolder final : public Staged {
 public:
  explicit StagedInFolder(TargetFolder& folder) : folder_(folder) {}

  void keep(const Checkpoint& present, const RunOptions& run) {
    decoded = {&present, nullptr, read_crcs(present, run)};
    present.check_unchanged();
    keeps_files_ = true;
  }

  void write(const Replay& replay, bool will_be_read, const RunOptions& run) {
    const fs::path beside = folder_.stage(*replay.layout(), TargetFolder::Unrecorded::kRefuse);
    const auto writer = CheckpointWriter::to_folder(replay.layout(), beside);
    const auto write_piece = [&](const Range& piece, ByteView bytes) {
      writer->write(piece.tensor, piece.begin, bytes);
    };
    decoded = {&replay, &replay, replay_all(replay, run, write_piece).crcs};
    writer->finish();
    if (!will_be_read) return;
    // The SHA-256 check reads all weights again. Reading the new files saves a second decoding.
    written_ = Checkpoint::open(beside, {"", describe_checkpoint(*replay.layout(), {}).files});
    decoded.weights = written_.get();
  }

  void commit(const Manifest& version) override {
    Metadata notes = Position::of(version).to_notes();
    notes["signer"] = version.info().signer;
    notes["time_ms"] = std::to_string(version.time_ms);
    if (keeps_files_) {
      folder_.record_existing(decoded.layout(), notes);
    } else {
      folder_.commit(notes);
    }
  }

 private:
  TargetFolder& folder_;
  std::unique_ptr<Checkpoint> written_;
  bool keeps_files_ = false;
};

}  // namespace

FolderHolder::FolderHolder(TargetFolder& folder, std::optional<Position> held)
    : folder_(folder), held_(std::move(held)) {
  std::error_code absent;
  pulled_ = fs::exists(folder.path() / kRecordName, absent);
  std::optional<TargetFolder::Record> record = folder.record();
  recorded_ = record.has_value();
  if (!record) {
    present_ = try_open(folder.path(), std::nullopt);
    return;
  }
  present_ = try_open(folder.path(), record->files);
  as_held_ = held_ && present_ && present_->layout()->files_digest() == held_->state.files;
  if (!present_) {
    // With only a side file lost, the weights still save a download.
    std::erase_if(record->files, [](const std::string& file) { return !is_safetensors(file); });
    present_ = try_open(folder.path(), record->files);
  }
}

std::optional<Holding> FolderHolder::holding(const std::function<LayoutPtr()>& /*wanted_layout*/) {
  if (!present_) return std::nullopt;
  return Holding{as_held_ ? held_ : std::nullopt, present_->layout(), present_};
}

// Lets the commit replace the files of the version that was found. Any other files are the user's,
// and stay.
void FolderHolder::matched_version(const Layout& layout) {
  if (recorded_) return;
  const Layout& found = *present_->layout();
  std::vector<FileEntry> files = found.files();
  std::erase_if(files, [&](const FileEntry& file) {
    return !file.holds_tensors && !is_shard_index(file.path) && !layout.find_file(file.path);
  });
  folder_.treat_as_recorded(*Layout::from_files(std::move(files), &found));
}

void FolderHolder::keep_base(const Observer& observer) {
  const fs::path kept = kept_base_folder(folder_.path());
  try {
    // What was kept before may be sharded in another way. The folder has the base until its commit.
    fs::remove_all(kept);
    for (const FileEntry& file : present_->layout()->files()) {
      if (!file.holds_tensors) continue;
      const fs::path link = kept / file.path;
      make_folders(link.parent_path());
      fs::create_hard_link(fs::canonical(folder_.path() / file.path), link);
    }
    sync_tree(kept);
  } catch (const fs::filesystem_error& error) {
    fail(Code::kIo,
         "{} holds the stream's base, which cannot be kept in {} ({}); pull into another folder, "
         "with this one as the seed",
         quote(folder_.path().string()), quote(kept.string()), error.code().message());
  }
  observer.note(fmt::format("the base stays in {}, for going back to earlier versions",
                            quote(kept.string())));
}

std::shared_ptr<const Weights> FolderHolder::kept_base() const {
  return try_open(kept_base_folder(folder_.path()), std::nullopt);
}

bool FolderHolder::already_holds(const Replay& replay, const Manifest& version) const {
  if (!present_ || replay.base() != present_.get()) return false;
  const std::vector<Link>& links = replay.chain().links();
  return present_->layout()->files_digest() == version.target.files &&
         (links.empty() ||
          (links[0].index->base && links[0].index->base->weights == version.target.weights));
}

// No version can be turned back into the base, so replacing its only copy would lose them all.
void FolderHolder::refuse_if_original_base(const Manifest& version) const {
  if (!present_ || !version.base_model || !version.base_model->original) return;
  for (const FileEntry& file : present_->layout()->files()) {
    if (!file.holds_tensors ||
        file_identity(folder_.path() / file.path) != version.base_model->original)
      continue;
    fail(Code::kInvalidArgument,
         "{} is the very checkpoint that the stream was published on, and other workers may need "
         "it; "
         "pull into another folder, with this one as the seed",
         quote(folder_.path().string()));
  }
}

std::unique_ptr<Staged> FolderHolder::stage(Download& download, const Manifest& version,
                                            const RunOptions& run) {
  refuse_if_original_base(version);
  auto staged = std::make_unique<StagedInFolder>(folder_);
  if (already_holds(download.replay(), version)) {
    staged->keep(*present_, run);
  } else {
    staged->write(download.replay(), version.sha256.has_value(), run);
  }
  return staged;
}

}  // namespace pulse
