#include "store/http/file_fetcher.h"

#include "store/servers.h"

namespace pulse::testing {
namespace {

class Fetching : public ::testing::Test {
 protected:
  Fetching() { write_file(server_setting("PULSE_TEST_FOLDER") + path_, file_); }

  Bytes part(uint64_t offset, std::optional<uint64_t> length) {
    Bytes bytes;
    const auto keep = [&](ByteView piece) {
      bytes.insert(bytes.end(), piece.begin(), piece.end());
    };
    fetcher_.read(web_.url() + "/moved" + path_, offset, length, keep, {});
    return bytes;
  }
  Bytes expected(uint64_t offset, uint64_t length) {
    return bytes_of(ByteView(file_).subspan(offset, length));
  }
  [[nodiscard]] std::string by_way_of(const Mock& first, const Mock& second) const {
    return fmt::format("{}/redirect?to={}", first.url(), percent_encode(second.url() + path_));
  }

  Mock web_{"PULSE_TEST_STATIC"};
  Mock tls_{"PULSE_TEST_TLS_STATIC"};
  std::string path_ = "/" + random_hex(6);
  Bytes file_ = random_bytes(1'500'000, 1);
  FileFetcher fetcher_{settings_for(web_.url()), "secret-token"};
};

TEST_F(Fetching, GivesAnyRangeWhetherOrNotTheServerSupportsRanges) {
  for (const bool ranges : {true, false}) {
    if (!ranges) web_.inject("ignore_range");
    EXPECT_TRUE(part(0, std::nullopt) == file_);
    EXPECT_TRUE(part(700'001, 600'000) == expected(700'001, 600'000));
    EXPECT_TRUE(part(1'499'990, std::nullopt) == expected(1'499'990, 10));
    EXPECT_TRUE(part(file_.size(), std::nullopt).empty());
    EXPECT_TRUE(fails([&] { part(1'499'990, 11); }, Code::kCorrupt, "only 1500000 bytes"));
    EXPECT_TRUE(fails([&] { part(2'000'000, 1); }, Code::kCorrupt, "only 1500000 bytes"));
  }
}

TEST_F(Fetching, GoesOnFromWhereATransferBrokeForAsLongAsBytesArrive) {
  web_.inject("short_body", 9, "GET", "^" + path_);
  EXPECT_TRUE(part(0, std::nullopt) == file_);
  EXPECT_EQ(web_.fired(), 9);
}

TEST_F(Fetching, NeverTakesAFaultForTheFile) {
  for (const char* fault : {"503", "error_page", "reset", "short_body_without_length"}) {
    web_.reset();
    web_.inject(fault, 0, "GET", "^" + path_);
    EXPECT_TRUE(fails([&] { part(0, std::nullopt); }, Code::kUnavailable, "4 times")) << fault;
  }
  web_.reset();
  EXPECT_TRUE(fails([&] { fetcher_.get(web_.url() + "/absent", kMiB, {}); }, Code::kNotFound));
  EXPECT_TRUE(fails([&] { fetcher_.get(web_.url() + path_, kMiB, {}); }, Code::kCorrupt, "limit"));
  web_.inject("403");
  EXPECT_TRUE(fails([&] { part(0, 1); }, Code::kDenied));
}

TEST_F(Fetching, KeepsTheTokenFromAnotherServer) {
  web_.inject("demand_authorization");
  tls_.inject("refuse_authorization");
  EXPECT_TRUE(part(0, 5) == expected(0, 5));
  EXPECT_TRUE(fetcher_.get(by_way_of(web_, tls_), kGiB, {}) == file_);
  EXPECT_EQ(web_.fired() + tls_.fired(), 0);
  EXPECT_TRUE(fails([&] { fetcher_.get(tls_.url() + path_, kGiB, {}); }, Code::kDenied));
}

TEST_F(Fetching, RefusesARedirectOutOfTlsOrWithoutEnd) {
  EXPECT_TRUE(
      fails([&] { fetcher_.get(by_way_of(tls_, web_), kGiB, {}); }, Code::kDenied, "https"));
  EXPECT_EQ(web_.count(), 0);
  const std::string far = web_.url() + "/moved/moved/moved/moved/moved/moved" + path_;
  EXPECT_TRUE(fails([&] { fetcher_.get(far, kGiB, {}); }, Code::kDenied, "more than 5"));
}

}  // namespace
}  // namespace pulse::testing
