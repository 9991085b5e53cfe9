// What Store promises, on every kind of store.
#include <sys/wait.h>

#include "store/servers.h"

namespace pulse::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// A read-only store is filled through a writable one with the same objects.
class EveryStore : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const std::string& kind = GetParam();
    const std::string name = random_hex(6);
    const std::string s3 = server_setting("AWS_ENDPOINT_URL");
    const std::string tls = server_setting("PULSE_TEST_TLS_PROXY");
    const std::string served = server_setting("PULSE_TEST_FOLDER") + "/" + name;
    if (kind == "directory") {
      writer_ = open_store(folder_ / "stream");
    } else if (kind == "s3") {
      writer_ = open_s3_store(new_s3_location(), settings_for(s3));
    } else if (kind == "s3_odd_prefix") {
      writer_ = open_s3_store(new_s3_location() + "/a run+é&=%41?#", settings_for(s3));
    } else if (kind == "s3_tls_virtual_host") {
      const std::string endpoint = "https://s3.localhost" + tls.substr(tls.rfind(':'));
      writer_ = open_s3_store(new_s3_location(),
                              settings_for(endpoint, {{"PULSE_S3_ADDRESSING", "virtual"}}));
    } else if (kind == "gs" || kind == "hf") {
      writer_ = open_at(kind, server_setting("PULSE_TEST_BUCKET") + "/" + name + "/a run+é");
    } else if (kind == "http_public_bucket") {
      const std::string path = server_setting("PULSE_TEST_PUBLIC_BUCKET") + "/" + name;
      writer_ = open_s3_store("s3://" + path, settings_for(s3));
      store_ = open_http_store(s3 + "/" + path, Environment({}));
    } else {
      writer_ = open_store(served);
      store_ =
          open_http_store(server_setting("PULSE_TEST_TLS_STATIC") + "/" + name, settings_for(s3));
    }
    if (!store_) store_ = writer_;
  }

  void write(const std::string& key, ByteView body) { ASSERT_TRUE(writer_->create(key, body, {})); }
  std::vector<std::string> listing(const std::string& prefix) {
    std::vector<std::string> lines;
    for (const StoredObject& object : store_->list(prefix, {})) {
      lines.push_back(fmt::format("{} {}", object.key, object.bytes));
    }
    return lines;
  }

  TempFolder folder_;
  std::shared_ptr<Store> writer_;
  std::shared_ptr<Store> store_;
};
class WritableStore : public EveryStore {};
class ReadOnlyStore : public EveryStore {};

TEST_P(EveryStore, GivesBackTheBytesAndTheirSize) {
  for (const size_t size : {size_t{0}, size_t{1}, size_t{70'000}, size_t{2 * kMiB + 1}}) {
    const std::string key = fmt::format("data/000-a_b/{}.bin", size);
    const Bytes body = random_bytes(size, size);
    write(key, body);
    EXPECT_TRUE(store_->get(key, kAny, {}) == body) << size;
    EXPECT_TRUE(store_->get(key, kFresh, {}) == body) << size;
    EXPECT_EQ(store_->size(key, {}), size);
  }
}

TEST_P(EveryStore, TakesMarkupAsAnObject) {
  write("page", view_of("<html>"));
  EXPECT_EQ(store_->get("page", kAny, {}), bytes_of("<html>"));
}

TEST_P(EveryStore, SaysThatAKeyIsAbsent) {
  EXPECT_EQ(store_->get("latest", kAny, {}), std::nullopt);
  write("data/a", view_of("x"));
  for (const char* key : {"latest", "data", "data/b", "data/a/b"}) {
    EXPECT_EQ(store_->get(key, kFresh, {}), std::nullopt) << key;
    EXPECT_EQ(store_->size(key, {}), std::nullopt) << key;
  }
}

TEST_P(EveryStore, RefusesAnObjectOverTheLimit) {
  for (const size_t size : {size_t{10}, size_t{300'000}}) {
    const std::string key = std::to_string(size);
    write(key, Bytes(size));
    EXPECT_TRUE(store_->get(key, {.max_bytes = size}, {}));
    EXPECT_TRUE(
        fails([&] { store_->get(key, {.max_bytes = size - 1}, {}); }, Code::kCorrupt, "limit"));
  }
}

TEST_P(EveryStore, RefusesKeysThatCouldLeadOutside) {
  for (const char* key : {"", "../x", "a/../../x", "/x", "a//b", "a/", ".", "a b", "a?b", "a%2f"}) {
    EXPECT_TRUE(fails([&] { store_->get(key, kAny, {}); }, Code::kInvalidArgument, "key")) << key;
    EXPECT_TRUE(fails([&] { store_->size(key, {}); }, Code::kInvalidArgument)) << key;
    EXPECT_TRUE(fails([&] { writer_->put(key, {}, true, {}); }, Code::kInvalidArgument)) << key;
    EXPECT_TRUE(fails([&] { (void)writer_->create(key, {}, {}); }, Code::kInvalidArgument)) << key;
    EXPECT_TRUE(fails([&] { writer_->remove(key, {}); }, Code::kInvalidArgument)) << key;
  }
  EXPECT_TRUE(fails([&] { writer_->list("../", {}); }, Code::kInvalidArgument));
}

TEST_P(EveryStore, DoesNothingOnceCancelled) {
  const Cancel cancel;
  cancel.cancel();
  EXPECT_TRUE(fails([&] { store_->get("a", kAny, cancel); }, Code::kCancelled));
  EXPECT_TRUE(fails([&] { (void)writer_->create("a", {}, cancel); }, Code::kCancelled));
  EXPECT_TRUE(fails([&] { writer_->put("a", {}, true, cancel); }, Code::kCancelled));
  EXPECT_EQ(store_->size("a", {}), std::nullopt);
}

TEST_P(EveryStore, NeverShowsPartOfAnObject) {
  const Bytes first(200'000, 1);
  const Bytes second(300'000, 2);
  writer_->put("latest", first, false, {});
  auto writes = std::async(std::launch::async, [&] {
    for (int turn = 0; turn < 9; ++turn) {
      writer_->put("latest", turn % 2 == 0 ? second : first, false, {});
    }
  });
  do {
    const std::optional<Bytes> seen = store_->get("latest", kFresh, {});
    ASSERT_TRUE(seen == first || seen == second);
  } while (writes.wait_for(Seconds(0)) == std::future_status::timeout);
  writes.get();
  EXPECT_TRUE(store_->get("latest", kFresh, {}) == second);
}

TEST_P(EveryStore, ServesBothSidesOfAFork) {
  write("parent", view_of("p"));
  write("child", view_of("c"));
  const auto reads_right = [&](const std::string& key) {
    for (int turn = 0; turn < 10; ++turn) {
      if (store_->get(key, kAny, {}) != bytes_of(key.substr(0, 1))) return false;
    }
    return true;
  };
  ASSERT_TRUE(reads_right("parent"));
  const pid_t child = ::fork();
  if (child == 0) {
    const bool right = reads_right("child");
    store_.reset();
    writer_.reset();
    ::_exit(right ? 0 : 1);
  }
  EXPECT_TRUE(reads_right("parent"));
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(reads_right("parent"));
}

TEST_P(WritableStore, CreatesAKeyOnlyOnce) {
  EXPECT_TRUE(store_->writable());
  write("versions/0.json", view_of("first"));
  EXPECT_FALSE(store_->create("versions/0.json", view_of("second"), {}));
  EXPECT_FALSE(store_->create("versions/0.json", Bytes(8 * kMiB), {}));
  EXPECT_EQ(store_->get("versions/0.json", kAny, {}), bytes_of("first"));
  EXPECT_TRUE(honours_create_only(*store_, {}));
  EXPECT_TRUE(honours_create_only(*store_, {}));
}

TEST_P(WritableStore, LetsOneOfManyRacingCreatorsWin) {
  for (const char* key : {"a/1", "b/2", "c/3"}) {
    std::vector<std::future<bool>> racers(8);
    for (size_t racer = 0; racer < racers.size(); ++racer) {
      racers[racer] = std::async(std::launch::async,
                                 [&, racer] { return store_->create(key, Bytes(racer), {}); });
    }
    std::vector<size_t> winners;
    for (size_t racer = 0; racer < racers.size(); ++racer) {
      if (racers[racer].get()) winners.push_back(racer);
    }
    EXPECT_THAT(winners, ElementsAre(store_->size(key, {})));
  }
}

TEST_P(WritableStore, ListsUnderAPrefixInOrder) {
  EXPECT_THAT(listing(""), IsEmpty());
  for (const char* key : {"data/b/1", "data/a", "data/b-c", "data2", "latest"}) {
    write(key, view_of(key));
  }
  EXPECT_THAT(listing("data/"), ElementsAre("data/a 6", "data/b-c 8", "data/b/1 8"));
  EXPECT_EQ(listing("").size(), 5U);
  EXPECT_THAT(listing("pins/"), IsEmpty());
}

TEST_P(WritableStore, RemovesAKeyAndFreesItsName) {
  store_->remove("data/a/1", {});
  write("data/a/1", view_of("x"));
  store_->put("data/a/2", view_of("yz"), true, {});
  store_->remove("data/a/1", {});
  EXPECT_THAT(listing(""), ElementsAre("data/a/2 2"));
  EXPECT_TRUE(store_->create("data/a/1", view_of("again"), {}));
}

TEST_P(ReadOnlyStore, RefusesToWriteOrList) {
  EXPECT_FALSE(store_->writable());
  EXPECT_TRUE(fails([&] { (void)store_->create("a", {}, {}); }, Code::kDenied, "read-only"));
  EXPECT_TRUE(fails([&] { store_->put("a", {}, false, {}); }, Code::kDenied, "read-only"));
  EXPECT_TRUE(fails([&] { store_->remove("a", {}); }, Code::kDenied, "read-only"));
  EXPECT_TRUE(fails([&] { store_->list("", {}); }, Code::kDenied, "read-only"));
}

const auto kWritable =
    ::testing::Values("directory", "s3", "s3_odd_prefix", "s3_tls_virtual_host", "gs", "hf");
const auto kReadOnly = ::testing::Values("http_public_bucket", "https_static");
const auto kName = [](const auto& test) { return test.param; };
INSTANTIATE_TEST_SUITE_P(Writable, EveryStore, kWritable, kName);
INSTANTIATE_TEST_SUITE_P(ReadOnly, EveryStore, kReadOnly, kName);
INSTANTIATE_TEST_SUITE_P(All, WritableStore, kWritable, kName);
INSTANTIATE_TEST_SUITE_P(All, ReadOnlyStore, kReadOnly, kName);

TEST(DirectoryStore, CreatesNothingUntilItWritesAndPrunesEmptyFolders) {
  const TempFolder folder;
  const auto store = open_store(folder / "stream");
  EXPECT_FALSE(store->get("data/a/1", kFresh, {}));
  EXPECT_TRUE(fs::is_empty(folder.path()));
  EXPECT_TRUE(store->create("data/a/1", {}, {}));
  store->remove("data/a/1", {});
  EXPECT_TRUE(fs::is_empty(folder / "stream"));
}

TEST(DirectoryStore, HidesWhatADeadWriterLeftAndSweepsItOnceItIsStale) {
  const TempFolder folder;
  write_file(folder / ".pulse~new", view_of("half"));
  write_file(folder / ".pulse~old", view_of("half"));
  fs::last_write_time(folder / ".pulse~old",
                      fs::file_time_type::clock::now() - std::chrono::hours(25));
  EXPECT_THAT(open_store(folder.path())->list("", {}), IsEmpty());
  EXPECT_TRUE(fs::exists(folder / ".pulse~new"));
  EXPECT_FALSE(fs::exists(folder / ".pulse~old"));
}

TEST(DirectoryStore, CreatesWhileAnotherPrunesTheSameFolder) {
  const TempFolder folder;
  const auto store = open_store(folder.path());
  const auto churn = [&](const std::string& key) {
    for (int turn = 0; turn < 40; ++turn) {
      EXPECT_TRUE(store->create(key, {}, {}));
      store->remove(key, {});
    }
  };
  auto other = std::async(std::launch::async, churn, "data/x/1");
  churn("data/x/2");
  other.get();
}

TEST(DirectoryStore, RefusesAFileAsItsFolder) {
  const TempFolder folder;
  write_file(folder / "model", view_of("x"));
  EXPECT_TRUE(fails([&] { open_store(folder / "model")->get("latest", kAny, {}); },
                    Code::kInvalidArgument, "not a folder"));
}

}  // namespace
}  // namespace pulse::testing
