// A store of the user's own in C++. tests/python/stores has the faults that any store can have.
#include "pulse/publisher.h"
#include "pulse/subscriber.h"
#include "store/servers.h"

namespace pulse::testing {
namespace {

class CarelessStore final : public Store {
 public:
  std::optional<Bytes> get(const std::string& key, const ReadOptions& /*options*/,
                           const Cancel& /*cancel*/) override {
    const std::lock_guard lock(mutex_);
    return objects_.contains(key) ? std::optional(objects_[key]) : std::nullopt;
  }
  std::optional<uint64_t> size(const std::string& key, const Cancel& /*cancel*/) override {
    const std::lock_guard lock(mutex_);
    return objects_.contains(key) ? std::optional(objects_[key].size()) : std::nullopt;
  }
  bool create(const std::string& key, ByteView body, const Cancel& /*cancel*/) override {
    const std::lock_guard lock(mutex_);
    return objects_.try_emplace(key, body.begin(), body.end()).second;
  }
  void put(const std::string& key, ByteView body, bool /*best_effort*/,
           const Cancel& /*cancel*/) override {
    const std::lock_guard lock(mutex_);
    objects_[key] = bytes_of(body);
  }
  void remove(const std::string& key, const Cancel& /*cancel*/) override {
    const std::lock_guard lock(mutex_);
    objects_.erase(key);
  }
  std::vector<StoredObject> list(const std::string& prefix, const Cancel& /*cancel*/) override {
    const std::lock_guard lock(mutex_);
    std::vector<StoredObject> backwards;
    for (const auto& [key, body] : objects_) {
      if (key.starts_with(prefix)) backwards.insert(backwards.begin(), {key, body.size()});
    }
    return backwards;
  }
  [[nodiscard]] bool writable() const override { return true; }
  [[nodiscard]] std::string describe() const override { return "careless://"; }

 private:
  std::mutex mutex_;
  std::map<std::string, Bytes> objects_;
};

TEST(Conformance, FindsAnIgnoredLimitOrCancelAndAnUnsortedListing) {
  CarelessStore store;
  EXPECT_THAT(message_of([&] { check_store(store, store); }),
              ::testing::MatchesRegex("careless:// breaks [^\n]*\nlimit: [^\n]*\nlist: [^\n]*\n"
                                      "many_objects: [^\n]*\ncancellation: [^\n]*"));
  EXPECT_TRUE(store.list("", {}).empty());
}

TEST(OwnStore, CarriesAStream) {
  const TempFolder folder;
  const Stream stream(open_store(folder.path()));
  const TensorInfo info{"weight", Dtype::kBF16, {64, 64}};
  const Bytes trained = random_bytes(info.bytes(), 1);
  Bytes served(info.bytes());
  Publisher publisher(stream);
  publisher.publish(std::array{TensorView{info, trained}});
  publisher.close();
  Subscriber subscriber(stream);
  subscriber.stage()->apply_to(std::array{MutableTensorView{info, served}});
  EXPECT_TRUE(served == trained);
}

}  // namespace
}  // namespace pulse::testing
