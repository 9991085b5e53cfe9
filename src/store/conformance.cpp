#include "store/conformance.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <latch>
#include <map>
#include <mutex>
#include <random>
#include <set>

#include "base/fail.h"

namespace pulse {
namespace {

constexpr uint64_t kLargestObject = 64 * kMiB;
constexpr size_t kClientThreads = 8;

template <typename... Args>
void require(bool holds, fmt::format_string<Args...> otherwise, Args&&... args) {
  if (!holds) fail(Code::kUnsupported, otherwise, std::forward<Args>(args)...);
}

// Random bytes with a period that is no power of two, so that blocks which trade places differ.
Bytes patterned_bytes(uint64_t size) {
  constexpr uint64_t kPeriod = 10'007;
  std::mt19937_64 random(size);
  Bytes bytes(size);
  for (uint64_t at = 0; at < std::min(size, kPeriod); ++at) bytes[at] = random() & 0xFF;
  for (uint64_t at = kPeriod; at < size; at += kPeriod) {
    std::memcpy(bytes.data() + at, bytes.data(), std::min(kPeriod, size - at));
  }
  return bytes;
}

// Calls `action(index)` for each index below `count`, on several threads.
void on_threads(size_t count, const std::function<void(size_t)>& action) {
  std::vector<std::future<void>> threads;
  for (size_t thread = 0; thread < kClientThreads; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      for (size_t index = thread; index < count; index += kClientThreads) action(index);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

// Each rule has a folder of its own, so that one broken rule does not fail the next.
class ConformanceTest {
 public:
  ConformanceTest(Store& first, Store& second, Cancel cancel)
      : first_(first),
        second_(second),
        rival_(second.writable() ? second : first),
        cancel_(std::move(cancel)) {}
  ConformanceTest(const ConformanceTest&) = delete;
  ConformanceTest& operator=(const ConformanceTest&) = delete;

  ~ConformanceTest() {
    try {
      // It gives up soon after a cancellation, so that Ctrl-C stays quick.
      const Cancel token = cancel_.cancelled() ? Cancel().child(Seconds(1.5)) : cancel_;
      const std::vector<std::string> keys(written_.begin(), written_.end());
      on_threads(keys.size(), [&](size_t index) { first_.remove(keys[index], token); });
    } catch (const std::exception&) {
      return;  // The objects are harmless.
    }
  }

  std::vector<std::string> run() {
    put("reachable", view_of("x"));
    get("reachable");
    check("names", &ConformanceTest::names);
    check("contents", &ConformanceTest::contents);
    check("largest_object", &ConformanceTest::largest_object);
    check("limit", &ConformanceTest::limit);
    check("absence", &ConformanceTest::absence);
    check("keys", &ConformanceTest::keys);
    check("create_once", &ConformanceTest::create_once);
    check("racing_creates", &ConformanceTest::racing_creates);
    check("fresh_reads", &ConformanceTest::fresh_reads);
    check("whole_objects", &ConformanceTest::whole_objects);
    check("remove", &ConformanceTest::removal);
    check("list", &ConformanceTest::listing);
    check("many_objects", &ConformanceTest::many_objects);
    check("cancellation", &ConformanceTest::cancellation);
    return broken_;
  }

 private:
  using Sizes = std::map<std::string, uint64_t>;

  void check(std::string_view name, void (ConformanceTest::*rule)()) {
    folder_ = fmt::format("{}{}/", root_, name);
    try {
      (this->*rule)();
    } catch (const std::exception& error) {
      cancel_.check();
      broken_.push_back(fmt::format("{}: {}", name, error.what()));
    }
  }

  std::string key_to_write(const std::string& name) {
    const std::lock_guard lock(mutex_);
    return *written_.insert(folder_ + name).first;
  }

  // Writes go through the first client, and reads through the second.
  void put(const std::string& name, ByteView body) {
    first_.put(key_to_write(name), body, false, cancel_);
  }
  // The result is not required to be true, since a retry may meet its own first try.
  bool create(const std::string& name, ByteView body) {
    return first_.create(key_to_write(name), body, cancel_);
  }
  void remove(const std::string& name) { first_.remove(folder_ + name, cancel_); }
  std::optional<Bytes> get(const std::string& name, uint64_t max_bytes = kLargestObject) {
    return second_.get(folder_ + name, {.max_bytes = max_bytes, .fresh = true}, cancel_);
  }
  std::optional<uint64_t> size(const std::string& name) {
    return second_.size(folder_ + name, cancel_);
  }

  void require_object(const std::string& name, ByteView body, std::string_view what) {
    const std::optional<Bytes> found = get(name);
    require(found.has_value(), "get does not find {}", what);
    require(text_of(*found) == text_of(body), "get gives other bytes for {}", what);
    require(size(name) == body.size(), "size is wrong for {}", what);
  }

  void require_absent(const std::string& name, std::string_view what) {
    require(!get(name), "get finds {}", what);
    require(!size(name), "size finds {}", what);
  }

  void require_listing(const std::string& prefix, const Sizes& expected) {
    const std::vector<StoredObject> listed = rival_.list(folder_ + prefix, cancel_);
    require(listed.size() == expected.size(), "list gives {} objects for a prefix that has {}",
            listed.size(), expected.size());
    auto object = listed.begin();
    for (const auto& [name, bytes] : expected) {
      require(object->key == folder_ + name, "list gives {} in the place of {}", quote(object->key),
              quote(folder_ + name));
      require(object->bytes == bytes, "list gives a size of {} for {} bytes", object->bytes, bytes);
      ++object;
    }
  }

  void names() {
    require(!first_.describe().empty() && first_.describe() == rival_.describe(),
            "two clients of one place must have one name, and have {} and {}",
            quote(first_.describe()), quote(rival_.describe()));
  }

  void contents() {
    const std::map<std::string, Bytes> bodies{{"empty", {}},
                                              {"zero", Bytes(1)},
                                              {"text.json", bytes_of(" {\"a\": 1}\r\n\n")},
                                              {"markup", bytes_of("<html>")},
                                              {"binary", patterned_bytes(70'001)}};
    for (const auto& [name, body] : bodies) {
      create("created/" + name, body);
      require_object("created/" + name, body, "the created object " + quote(name));
      put("put/" + name, body);
      require_object("put/" + name, body, "the put object " + quote(name));
    }
  }

  // SDKs upload a large object in another way, which may lose the condition.
  void largest_object() {
    Bytes body = patterned_bytes(kLargestObject);
    create("new", body);
    require_object("new", body, "an object of 64 MiB");
    create("taken", view_of("first"));
    require(!create("taken", body), "a create of 64 MiB says that it wrote a key that was taken");
    require_object("taken", view_of("first"), "an object after a second create of 64 MiB");
  }

  void limit() {
    const Bytes body = patterned_bytes(100'000);
    create("object", body);
    require(get("object", body.size()) == body, "get fails for an object of exactly the limit");
    require(throws(Code::kCorrupt, [&] { get("object", body.size() - 1); }),
            "get does not report an object that is over the limit");
  }

  void absence() {
    create("folder/object", view_of("x"));
    for (const char* name : {"other", "folder", "folder/obj", "folder/object/part"}) {
      require_absent(name, "a key that was never written");
    }
  }

  void keys() {
    const std::vector<std::string> names{"best",  "Best", "a.b_c-d", "a-b.c_d",
                                         "a/b",   "a_b",  "a-b",     "x/y",
                                         "x/z/y", "010",  "10.0",    std::string(200, 'n')};
    for (const std::string& name : names) put(name, view_of(name));
    for (const std::string& name : names) require_object(name, view_of(name), quote(name));
  }

  void create_once() {
    bool ever_true = false;
    for (const std::string body : {"first", ""}) {
      const std::string name = "object-" + body;
      ever_true = create(name, view_of(body)) || ever_true;
      for (Store* client : {&first_, &rival_}) {
        for (const std::string& again : {body, std::string("second")}) {
          require(!client->create(folder_ + name, view_of(again), cancel_),
                  "create says that it wrote a key that was taken");
          require_object(name, view_of(body), "an object after a second create");
        }
      }
    }
    require(ever_true, "create says that new keys are taken");
  }

  void racing_creates() {
    constexpr int kRaces = 20;
    for (int race = 0; race < kRaces; ++race) {
      const std::string name = std::to_string(race);
      const std::string key = key_to_write(name);
      std::latch start(kClientThreads);
      std::atomic<size_t> winners = 0;
      std::atomic<size_t> winner = 0;
      on_threads(kClientThreads, [&](size_t racer) {
        start.arrive_and_wait();
        if (!(racer % 2 == 0 ? first_ : rival_).create(key, Bytes(racer + 1), cancel_)) return;
        ++winners;
        winner = racer;
      });
      require(winners <= 1, "{} writers created one key; the test and the write must be one step",
              winners.load());
      if (winners == 1) require_object(name, Bytes(winner + 1), "the winner of a race");
    }
  }

  void fresh_reads() {
    require_absent("object", "a key that was never written");
    create("object", view_of("created"));
    require_object("object", view_of("created"), "an object that another client has just created");
    put("object", view_of("new"));
    require_object("object", view_of("new"), "an object that another client has just replaced");
    remove("object");
    require_absent("object", "an object that another client has just removed");
  }

  void whole_objects() {
    constexpr int kWrites = 6;
    const std::array bodies{patterned_bytes(300'000), patterned_bytes(200'000)};
    const auto read_during = [&](const std::function<void()>& write,
                                 const std::function<void()>& read) {
      std::future<void> writing = std::async(std::launch::async, write);
      while (writing.wait_for(Seconds(0)) != std::future_status::ready) read();
      writing.get();
    };
    put("replaced", bodies[1]);
    for (int turn = 0; turn < kWrites; ++turn) {
      read_during([&] { put("replaced", bodies[turn % 2]); },
                  [&] {
                    const std::optional<Bytes> seen = get("replaced");
                    require(seen == bodies[0] || seen == bodies[1],
                            "during a put, get gives neither the old object nor the new");
                  });
      const std::string name = std::to_string(turn);
      read_during([&] { create(name, bodies[0]); },
                  [&] {
                    const std::optional<Bytes> seen = get(name);
                    require(!seen || seen == bodies[0], "during a create, get gives a part");
                  });
    }
  }

  void removal() {
    for (const char* name : {"a/1", "a/10", "a/2"}) create(name, view_of(name));
    for (const char* name : {"a/1", "a/1", "never", "a"}) remove(name);
    require_absent("a/1", "a removed object");
    for (const char* name : {"a/10", "a/2"}) {
      require_object(name, view_of(name), "the neighbour of a removed object");
    }
    create("a/1", view_of("again"));
    require_object("a/1", view_of("again"), "a key that was removed and created again");
  }

  void listing() {
    require_listing("", {});
    const Sizes inside{{"data/a", 0}, {"data/b-c", 2}, {"data/b/c/d", 3}};
    Sizes all{{"data2", 4}, {"latest", 5}};
    all.insert(inside.begin(), inside.end());
    for (const auto& [key, size] : std::vector(all.rbegin(), all.rend())) create(key, Bytes(size));
    require_listing("", all);
    require_listing("data/", inside);
    remove("data/b/c/d");
    put("data/a", Bytes(7));
    require_listing("data/", {{"data/a", 7}, {"data/b-c", 2}});
    const std::vector<StoredObject> everything = rival_.list("", cancel_);
    require(
        std::any_of(everything.begin(), everything.end(),
                    [&](const StoredObject& object) { return object.key == folder_ + "latest"; }),
        "list leaves an object out if the prefix is empty");
  }

  // More than one page of most services' listings, written and read by several threads.
  void many_objects() {
    constexpr size_t kObjects = 1'050;
    constexpr size_t kReadBack = 100;
    const auto name_of = [](size_t index) { return fmt::format("{:04}", index); };
    on_threads(kObjects, [&](size_t index) { create(name_of(index), view_of(name_of(index))); });
    on_threads(kReadBack, [&](size_t index) {
      require_object(name_of(index), view_of(name_of(index)), "one of many objects in use at once");
    });
    Sizes all;
    for (size_t index = 0; index < kObjects; ++index) all[name_of(index)] = name_of(index).size();
    require_listing("", all);
  }

  void cancellation() {
    const Cancel cancelled;
    cancelled.cancel();
    const std::string key = key_to_write("object");
    const std::map<std::string, std::function<void()>> calls{
        {"get", [&] { second_.get(key, {}, cancelled); }},
        {"size", [&] { second_.size(key, cancelled); }},
        {"create", [&] { static_cast<void>(first_.create(key, {}, cancelled)); }},
        {"put", [&] { first_.put(key, {}, false, cancelled); }},
        {"remove", [&] { first_.remove(key, cancelled); }},
        {"list", [&] { first_.list(folder_, cancelled); }}};
    for (const auto& [name, call] : calls) {
      require(throws(Code::kCancelled, call), "{} ignores its Cancel", name);
    }
  }

  static bool throws(Code code, const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      if (error.code() != code) throw;
      return true;
    }
    return false;
  }

  Store& first_;
  Store& second_;
  Store& rival_;  // The second client, unless that can only read.
  Cancel cancel_;
  std::string root_ = "doctor/" + random_hex(8) + "/";
  std::string folder_ = root_;
  std::mutex mutex_;
  std::set<std::string> written_;
  std::vector<std::string> broken_;
};

}  // namespace

std::vector<std::string> broken_rules(Store& first, Store& second, const Cancel& cancel) {
  return ConformanceTest(first, second, cancel).run();
}

void check_store(Store& first, Store& second, const Cancel& cancel) {
  const std::vector<std::string> broken = broken_rules(first, second, cancel);
  if (broken.empty()) return;
  fail(Code::kUnsupported, "{} breaks these rules of a store:\n{}", first.describe(),
       fmt::join(broken, "\n"));
}

}  // namespace pulse
