// What is particular to Google Cloud Storage and to Hugging Face's buckets.
#include "store/aws/bucket.h"
#include "store/servers.h"

namespace pulse::testing {
namespace {

class Services : public ::testing::Test {
 protected:
  // With AWS's own keys in the variables, and a home folder that has `profiles`.
  Variables beside_aws(std::string_view profiles) {
    write_file(home_ / ".aws/credentials", view_of(profiles));
    return {{"HOME", home_.path()},
            {"AWS_ACCESS_KEY_ID", "AKIAFORAMAZON"},
            {"AWS_SECRET_ACCESS_KEY", "secret-for-amazon"},
            {"AWS_SESSION_TOKEN", "session-for-amazon"},
            {"AWS_PROFILE", "absent"},
            {"AWS_REGION", "eu-west-2"},
            {"PULSE_S3_ADDRESSING", "virtual"}};
  }
  std::shared_ptr<Store> with_token_from(const std::string& command) {
    return open_at("gs_token", path_, {{"PULSE_GCS_TOKEN_COMMAND", command}});
  }

  Mock amazon_{"PULSE_TEST_PROXY"};
  Mock google_{"PULSE_TEST_GOOGLE"};
  Mock hub_{"PULSE_TEST_HUB"};
  Mock cdn_{"PULSE_TEST_HUB_CDN"};
  TempFolder home_;
  std::string path_ = server_setting("PULSE_TEST_BUCKET") + "/" + random_hex(6);
};

TEST_F(Services, HaveTheirOwnAddressesWhateverIsSetForAws) {
  const Environment settings = settings_for(amazon_.url(), beside_aws(""));
  for (const auto& [location, address] : std::map<std::string, std::string>{
           {"gs://my_bucket/a b", "https://storage.googleapis.com/my_bucket/a%20b/key"},
           {"gs://my.bucket", "https://storage.googleapis.com/my.bucket/key"},
           {"hf://buckets/Org/Org/run", "https://s3.hf.co/Org/Org/run/key"}}) {
    const auto bucket = aws::Bucket::locate(location + "/", settings, {});
    EXPECT_EQ(bucket.url("key", bucket.region).text(), address);
    EXPECT_EQ(bucket.describe(), location);
  }
}

TEST_F(Services, UseTheirOwnProfilesBesideAwsKeys) {
  Variables settings = beside_aws(
      "[hf]\naws_access_key_id=HFAKWRITE\naws_secret_access_key=secret-for-writing\n"
      "[worker]\naws_access_key_id=HFAKREAD\naws_secret_access_key=secret-for-reading\n"
      "[gcs]\naws_access_key_id=GOOG1TESTKEY\naws_secret_access_key=secret-for-google\n");
  EXPECT_TRUE(open_at("hf", path_, settings)->create("a", {}, {}));
  EXPECT_TRUE(open_at("gs", path_, settings)->create("b", {}, {}));
  settings["PULSE_HF_PROFILE"] = "worker";
  EXPECT_EQ(open_at("hf", path_, settings)->list("", {}).size(), 2U);
  EXPECT_TRUE(fails([&] { open_at("hf", path_, settings)->remove("a", {}); }, Code::kDenied));
  settings["PULSE_HF_PROFILE"] = "mistyped";
  EXPECT_TRUE(fails([&] { open_at("hf", path_, settings); }, Code::kInvalidArgument, "mistyped"));
  EXPECT_EQ(amazon_.count(), 0);
}

TEST_F(Services, TheHubNeverGetsAwsKeys) {
  const Variables settings =
      beside_aws("[default]\naws_access_key_id=A\naws_secret_access_key=B\n");
  EXPECT_TRUE(fails([&] { open_at("hf", path_, settings)->size("a", {}); }, Code::kDenied,
                    "Generate S3 credentials"));
  EXPECT_EQ(hub_.count(), 0);
}

TEST_F(Services, WrongCredentialsAreNamedAndNotShown) {
  const Variables wrong{{"AWS_SECRET_ACCESS_KEY", "mistyped"}};
  for (const auto& store : {open_at("gs", path_, wrong), open_at("hf", path_, wrong),
                            with_token_from("echo mistyped")}) {
    const auto read = [&] { store->get("missing", kAny, {}); };
    EXPECT_TRUE(fails(read, Code::kDenied, "credentials are wrong"));
    EXPECT_THAT(message_of(read), ::testing::Not(::testing::HasSubstr("mistyped")));
  }
}

TEST_F(Services, NeverDropTheCondition) {
  google_.inject("refuse_conditions");
  hub_.inject("refuse_conditions");
  for (const char* service : {"gs", "hf"}) {
    const auto store = open_at(service, path_);
    EXPECT_TRUE(fails([&] { (void)store->create("a", {}, {}); }, Code::kDenied, "501"));
    EXPECT_FALSE(store->size("a", {}));
  }
}

TEST_F(Services, GoogleHasNoCreateOnlyWriteForAnS3Client) {
  const auto store =
      open_s3_store("s3://" + path_,
                    settings_for(google_.url(), {{"AWS_ACCESS_KEY_ID", "GOOG1TESTKEY"},
                                                 {"AWS_SECRET_ACCESS_KEY", "secret-for-google"}}));
  EXPECT_FALSE(honours_create_only(*store, {}));
}

TEST_F(Services, ATokenIsKeptUntilGoogleRefusesIt) {
  const fs::path token = home_ / "token";
  write_file(token, view_of("ya29.expired\n"));
  const auto store = with_token_from("cat " + token.string());
  EXPECT_TRUE(fails([&] { store->size("a", {}); }, Code::kDenied, "expired"));
  write_file(token, view_of("\xEF\xBB\xBFya29.secret-token\r\n"));
  EXPECT_FALSE(store->size("a", {}));
  fs::remove(token);
  EXPECT_FALSE(store->size("a", {}));
}

TEST_F(Services, WhatIsNoTokenIsNeitherSentNorShown) {
  for (const char* command : {"exit 1", "true", "/no/such/program 2>/dev/null",
                              "echo '{\"private_key\": \"hunter2\"}'", "echo a; echo hunter2"}) {
    const auto read = [&] { with_token_from(command)->size("a", {}); };
    EXPECT_TRUE(fails(read, Code::kDenied, "PULSE_GCS_TOKEN_COMMAND")) << command;
    EXPECT_THAT(message_of(read), ::testing::Not(::testing::HasSubstr("hunter2")));
  }
  EXPECT_EQ(google_.count(), 0);
}

TEST_F(Services, NoCredentialsFollowARedirect) {
  open_at("gs", path_)->put("a", view_of("7"), false, {});
  // The target of each redirect refuses a request that has credentials.
  google_.inject("redirect_reads");
  for (const char* service : {"gs", "gs_token", "hf"}) {
    EXPECT_EQ(open_at(service, path_)->get("a", kAny, {}), bytes_of("7"));
  }
  EXPECT_EQ(google_.count("GET", "^/cdn/"), 2);
  EXPECT_EQ(cdn_.count(), 1);
}

TEST_F(Services, AFreshReadGetsPastGooglesCache) {
  const auto store = open_at("gs", path_);
  google_.inject("cache", 0, "GET");
  for (const char* body : {"old", "newer"}) {
    store->remove("pin", {});
    EXPECT_TRUE(store->create("pin", view_of(body), {}));
    EXPECT_EQ(store->get("pin", kAny, {}), bytes_of("old"));
    EXPECT_EQ(store->get("pin", kFresh, {}), bytes_of(body));
    EXPECT_EQ(store->size("pin", {}), std::strlen(body));
  }
}

}  // namespace
}  // namespace pulse::testing
