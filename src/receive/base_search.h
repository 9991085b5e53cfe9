#pragma once

#include "receive/catch_up.h"
#include "stream/base_model.h"

namespace pulse {

// Some tensors of a stream's base model are nowhere to be found. The code is kWrongBase, unless a
// place that should have them has failed.
class BaseUnavailable : public Error {
 public:
  using Error::Error;
};

// Whether a worker that has no copy of the base can get one without being told where.
inline bool can_be_downloaded(const BaseModel& model) {
  return model.kind != BaseModel::Kind::kCheckpoint && !model.name.empty();
}

Hash tensor_sha256(const Weights& weights, size_t tensor, const Cancel& cancel);

// The stream that a fork builds on: the seed if that is it, or else the neighbour that the fork
// names. Throws kNotFound unless one of them has the version.
Stream open_parent(const Stream& fork, const BaseModel& model, const fs::path& seed,
                   const Cancel& cancel);

// Gathers the tensors of a stream's base model, from the nearest place that has each. A tensor in a
// file or a store must have its SHA-256. One in a live model, which may be on a GPU, must have its
// CRC.
//
// Of the options, `download.subset` limits the tensors that are looked for. With
// `download.on_demand` nothing is read in advance, so the caller must check the CRCs of what it
// uses.
class BaseSearch {
 public:
  BaseSearch(Stream stream, BaseModel model, BaseTable table, CatchUpOptions options);

  enum class Source : uint8_t { kHeld, kSeed, kOther };
  // Takes the tensors of `weights` that are the base's, and returns their size.
  uint64_t take(const std::shared_ptr<const Weights>& weights, Source source);
  // The same, but it stops at the first tensor that differs, and then returns false. It does so too
  // if the weights share no tensor with the base.
  bool take_unless_any_differs(const std::shared_ptr<const Weights>& weights, Source source);
  // For when the held weights have been overwritten.
  void forget_held();

  // Looks in the seed, and in the Hugging Face cache.
  void search_this_machine();
  // Goes on to the stream's own copy, and then to the Hub or the parent stream. Throws
  // BaseUnavailable unless it then has every tensor.
  void search_everywhere();

  [[nodiscard]] uint64_t missing_bytes() const;
  [[nodiscard]] size_t tensors_from(Source source) const;
  [[nodiscard]] BaseTensorsPtr tensors() const;
  // What was downloaded since the last call.
  uint64_t take_downloaded_bytes() { return std::exchange(downloaded_, 0); }

 private:
  struct Found {
    std::shared_ptr<const Weights> weights;
    size_t tensor = 0;
    Source source = Source::kOther;
  };
  struct Comparison {
    uint64_t matching_bytes = 0;
    bool any_differs = false;
  };

  [[nodiscard]] std::vector<size_t> missing_rows() const;
  Comparison compare(const std::shared_ptr<const Weights>& weights, Source source,
                     bool stops_early);
  void take_from(const std::shared_ptr<const Weights>& weights, Source source,
                 const std::string& place);
  void try_place(const std::function<void()>& search);
  [[nodiscard]] std::set<std::string> missing_files() const;
  void search_snapshot(const fs::path& folder);
  void search_copy();
  void search_hub();
  void search_parent();
  [[noreturn]] void fail_missing() const;

  Stream stream_;
  BaseModel model_;
  BaseTable table_;
  CatchUpOptions options_;
  std::vector<Found> found_;  // For each row of the table.
  bool searched_this_machine_ = false;
  std::vector<std::string> findings_;  // Why each place did not do, for the error.
  Code cause_ = Code::kWrongBase;
  uint64_t downloaded_ = 0;
};

// Whether a seed is only the base's own name on the Hub. The stream then says which commit is
// meant, and which files are needed.
bool only_names_base(const fs::path& seed, const std::optional<BaseModel>& model);

}  // namespace pulse
