// One contract, for every place that weights land.
#include "fixture.h"
#include "holder/folder_holder.h"
#include "holder/mirror_holder.h"
#include "holder/shards_holder.h"
#include "receive/subscriber.h"
#include "support/gpus.h"

namespace pulse::testing {
namespace {

// A holder, with whatever takes the weights from it.
class Landing {
 public:
  virtual ~Landing() = default;

  virtual Arrival reach(uint64_t version) = 0;
  virtual Model contents() = 0;
  // Flips a bit of the first tensor, as something other than PULSE would.
  virtual void spoil(size_t byte) = 0;
};

class ThroughCatchUp : public Landing {
 public:
  ThroughCatchUp(Stream stream, fs::path folder)
      : stream_(std::move(stream)), folder_(std::move(folder)) {}

 protected:
  Arrival land(Holder& holder, uint64_t version) {
    History history(stream_, {}, {});
    const ManifestPtr manifest = history.manifest(version);
    const CaughtUp caught = catch_up(holder, history, manifest, {{folder_.parent_path()}});
    caught.staged->commit(*manifest);
    held_ = Position::of(*manifest);
    return caught.arrival;
  }

  Stream stream_;
  fs::path folder_;
  std::optional<Position> held_;
};

class InMirror : public ThroughCatchUp {
 public:
  InMirror(Stream stream, const fs::path& folder, Mirror::Backing backing)
      : ThroughCatchUp(std::move(stream), folder), mirror_(backing, folder, {}) {}

  Arrival reach(uint64_t version) override {
    MirrorHolder holder(mirror_, {held_});
    return land(holder, version);
  }
  Model contents() override {
    Model model;
    for (const auto& [name, slot] : mirror_.slots())
      model.push_back({slot.info, bytes_of(slot.bytes())});
    return model;
  }
  void spoil(size_t byte) override { mirror_.slots().begin()->second.bytes()[byte] ^= 1; }

 protected:
  Mirror mirror_;
};

// Two ranks, which cut each tensor a third of the way along.
class InShards final : public ThroughCatchUp {
 public:
  InShards(Stream stream, const fs::path& folder, Model like)
      : ThroughCatchUp(std::move(stream), folder), like_(std::move(like)) {}

  Arrival reach(uint64_t version) override {
    std::array<std::vector<Shard>, 2> shards;
    for (const Tensor& tensor : like_) {
      const uint64_t cut = tensor.data.size() / 24 * 8;
      shards[0].push_back({tensor.info, 0, cut});
      shards[1].push_back({tensor.info, cut, tensor.data.size()});
    }
    ShardsHolder first(ranks_[0], shards[0]);
    ShardsHolder second(ranks_[1], shards[1]);
    land(first, version);
    return land(second, version);
  }
  Model contents() override {
    Model model = like_;
    for (Tensor& tensor : model) {
      for (const Mirror& rank : ranks_) {
        const Mirror::Slot& slot = rank.slots().at(tensor.info.name);
        std::ranges::copy(slot.bytes(), tensor.data.data() + slot.begin);
      }
    }
    return model;
  }
  void spoil(size_t byte) override { ranks_[0].slots().begin()->second.bytes()[byte] ^= 1; }

 private:
  Model like_;
  std::array<Mirror, 2> ranks_{Mirror(Mirror::Backing::kMemory, {}, {}),
                               Mirror(Mirror::Backing::kMemory, {}, {})};
};

class InFolder final : public ThroughCatchUp {
 public:
  using ThroughCatchUp::ThroughCatchUp;

  Arrival reach(uint64_t version) override {
    const auto folder = TargetFolder::open(folder_);
    FolderHolder holder(*folder, held_);
    return land(holder, version);
  }
  Model contents() override { return load_checkpoint(folder_); }
  void spoil(size_t byte) override {
    const fs::path file = folder_ / "model.safetensors";
    flip_bit(file, fs::file_size(file) -
                       Checkpoint::open(folder_, {})->layout()->placement(0).offset - byte);
  }
};

// As an engine does it: one that is refused stages again.
class InModel final : public Landing {
 public:
  InModel(const Stream& stream, SubscriberOptions::Base base, Memory memory, const Model& like)
      : subscriber_(stream, {{}, base}), base_(base), model_(zeroed(like), memory) {}

  Arrival reach(uint64_t version) override {
    try {
      return write(version);
    } catch (const Error& error) {
      if (error.code() != Code::kWrongBase) throw;
      EXPECT_NE(base_, SubscriberOptions::Base::kMirror);
      EXPECT_EQ(subscriber_.version(), std::nullopt);
      return write(version);
    }
  }
  Model contents() override { return model_.contents(); }
  void spoil(size_t byte) override { model_.byte(0, byte) ^= 1; }

 private:
  Arrival write(uint64_t version) {
    const Model serving = model_.contents();
    const LiveModelPtr base = base_ == SubscriberOptions::Base::kTarget ? model_.live() : nullptr;
    const Update update = subscriber_.impl().stage({version}, kNoWait, base, {}).value();
    update.impl().prepare(model_.live(), {});
    EXPECT_EQ(model_.contents(), serving);
    update.impl().write(model_.live(), false);
    EXPECT_EQ(subscriber_.version(), version);
    return update.arrival();
  }

  Subscriber subscriber_;
  SubscriberOptions::Base base_;
  PlacedModel model_;
};

struct LandingKind {
  std::string name;
  std::function<std::unique_ptr<Landing>(const Stream&, const fs::path&, const Model& like)> make;
  Codec codec = Codec::kContext;
  bool keeps_weights = true;  // Whether a patch is enough to move it on.
};

// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest's name.
void PrintTo(const LandingKind& kind, std::ostream* out) { *out << kind.name; }

std::vector<LandingKind> landing_kinds() {
  using enum SubscriberOptions::Base;
  const auto mirror = [](Mirror::Backing backing) {
    return [=](const Stream& stream, const fs::path& folder, const Model&) {
      return std::make_unique<InMirror>(stream, folder, backing);
    };
  };
  std::vector<LandingKind> kinds{
      {"Mirror", mirror(Mirror::Backing::kMemory)},
      {"MirrorInFiles", mirror(Mirror::Backing::kLastingFiles)},
      {"Folder", [](const Stream& stream, const fs::path& folder,
                    const Model&) { return std::make_unique<InFolder>(stream, folder); }},
      {"Shards",
       [](const Stream& stream, const fs::path& folder, const Model& like) {
         return std::make_unique<InShards>(stream, folder, like);
       },
       Codec::kContext, false}};
  for (const auto& [base_name, base] :
       {std::pair{"BesideMirror", kMirror}, {"AsBase", kTarget}, {"WithNoBase", kNone}}) {
    for (const auto& [name, memory] : {std::pair{"Host", Memory::kHost},
                                       {"Owner", Memory::kOwner},
                                       {"Gpu", Memory::kGpu},
                                       {"GpuUnaligned", Memory::kGpuUnaligned},
                                       {"GpuStrided", Memory::kGpuStrided}}) {
      kinds.push_back({fmt::format("{}{}", name, base_name),
                       [base = base, memory = memory](const Stream& stream, const fs::path&,
                                                      const Model& like) {
                         return std::make_unique<InModel>(stream, base, memory, like);
                       },
                       base == kNone ? Codec::kValues : Codec::kContext});
    }
  }
  return kinds;
}

class EveryHolder : public StreamTest, public ::testing::WithParamInterface<LandingKind> {
 protected:
  // Versions 0 to 4, of which 3 has an anchor. Byte 5 of the first tensor never changes, and
  // version 2 rewrites a whole tensor.
  void SetUp() override {
    PublisherOptions options;
    options.codec = GetParam().codec;
    Publisher publisher(stream_, options);
    for (uint64_t version = 0; version < 5; ++version) {
      Model model = version == 0 ? make_model(20'000) : stepped(models_.back(), version);
      model[0].data[5] = 0x3C;
      if (version == 2) model[2] = random_tensor(model[2].info, 9);
      publisher.publish(views(model), packaging_, {.anchor = version == 3});
      models_.push_back(std::move(model));
    }
    publisher.close();
    landing_ = GetParam().make(stream_, temp_ / "landing", models_[0]);
  }

  Arrival reach(uint64_t version) {
    Arrival arrival = landing_->reach(version);
    EXPECT_EQ(landing_->contents(), models_[version]) << "at version " << version;
    return arrival;
  }

  std::unique_ptr<Landing> landing_;
};

TEST_P(EveryHolder, FollowsOneAndSeveralPatchesAndGoesBack) {
  EXPECT_EQ(reach(0).anchor, 0);
  EXPECT_EQ(reach(1).anchor.has_value(), !GetParam().keeps_weights);
  EXPECT_EQ(reach(4).patches, GetParam().keeps_weights ? 3 : 1);
  EXPECT_EQ(reach(2).anchor, 0);
}

TEST_P(EveryHolder, OneBitChangedBehindItsBackIsMendedByTheNextVersion) {
  reach(0);
  landing_->spoil(5);
  reach(1);
}

TEST_P(EveryHolder, GoesAroundADamagedPatchOrElseKeepsWhatItHas) {
  reach(1);
  damage(objects_of(2).back());
  EXPECT_TRUE(fails([&] { landing_->reach(2); }, Code::kCorrupt, "cannot be rebuilt"));
  if (GetParam().keeps_weights) {
    EXPECT_EQ(landing_->contents(), models_[1]);
  }
  EXPECT_EQ(reach(4).anchor, 3);
}

INSTANTIATE_TEST_SUITE_P(, EveryHolder, ::testing::ValuesIn(landing_kinds()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace pulse::testing
