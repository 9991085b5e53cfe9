// Locations, the AWS settings and signing. Nothing here makes a request.
#include "base/sha256.h"
#include "store/aws/bucket.h"
#include "store/aws/credential_services.h"
#include "store/servers.h"

namespace pulse::testing {
namespace {

using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;

// The examples are from "Signature Calculations for the Authorization Header" in S3's reference.
std::string example_authorization(HttpRequest request, std::string_view path,
                                  const aws::Query& query = {}) {
  constexpr time_t k24May2013 = 1369353600;
  aws::sign(request, {"https", "examplebucket.s3.amazonaws.com", "", percent_encode(path, "/")},
            query, {"AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY"},
            {"s3", "us-east-1", to_hex(sha256(request.body)), k24May2013});
  return request.headers["authorization"];
}

TEST(SigV4, MatchesAmazonsExamples) {
  EXPECT_EQ(example_authorization({.headers = {{"range", "bytes=0-9"}}}, "/test.txt"),
            "AWS4-HMAC-SHA256 Credential=AKIAIOSFODNN7EXAMPLE/20130524/us-east-1/s3/aws4_request, "
            "SignedHeaders=host;range;x-amz-content-sha256;x-amz-date, "
            "Signature=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41");
  EXPECT_THAT(example_authorization({.method = "PUT",
                                     .headers = {{"date", "Fri, 24 May 2013 00:00:00 GMT"},
                                                 {"x-amz-storage-class", "REDUCED_REDUNDANCY"}},
                                     .body = view_of("Welcome to Amazon S3.")},
                                    "/test$file.text"),
              EndsWith("98ad721746da40c64f1a55b78f14c238d841ea1380cd77a1b5971af0ece108bd"));
  EXPECT_THAT(example_authorization({}, "", {{"lifecycle", ""}}),
              EndsWith("fea454ca298b7da1c68078a5d1bdbfbbe0d65c699e0f91ac7a200a0136783543"));
  EXPECT_THAT(example_authorization({}, "", {{"prefix", "J"}, {"max-keys", "2"}}),
              EndsWith("34b48302e7b5fa45bde8084f4b7868a86f0a534bc59db6670ed5711ef69dc6f7"));
}

TEST(Location, AFolderHasOneDescription) {
  for (const char* location : {"/runs/a b", "/runs/./a b/", "file:///runs/a%20b"}) {
    EXPECT_EQ(open_store(location)->describe(), "/runs/a b");
  }
  EXPECT_EQ(open_store("run:1")->describe(), fs::current_path() / "run:1");
}

TEST(Location, AMalformedOneIsRefusedWithoutShowingAPassword) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {"s3:/bucket/run", "lacks a slash"},
      {"az://bucket/run", "not supported"},
      {"gs://key:hunter2@bucket/run", "gs://bucket/prefix"},
      {"hf://org/model", "hf://buckets/OWNER/BUCKET"},
      {"hf://buckets/org", "hf://buckets/OWNER/BUCKET"},
      {"hf://buckets/../b/run", "hf://buckets/OWNER/BUCKET"},
      {"hf://buckets/org/b//run", "empty"},
      {"file://run", "absolute"},
      {"s3://", "s3://bucket/prefix"},
      {"s3://key:hunter2@localhost/run", "AWS_ENDPOINT_URL"},
      {"s3://bucket/a/../b", "'..'"},
      {"https://user:hunter2@localhost/run", "password"},
      {"https://localhost/run?token=hunter2", "'?'"}};
  for (const auto& entry : cases) {
    const auto open = [&] { open_store(entry.first); };
    EXPECT_TRUE(fails(open, Code::kInvalidArgument, entry.second)) << entry.first;
    EXPECT_THAT(message_of(open), Not(HasSubstr("hunter2")));
  }
}

class Settings : public ::testing::Test {
 protected:
  Environment with(Variables variables) {
    variables.emplace("HOME", home_.path());
    return Environment(std::move(variables));
  }
  void write_config(std::string_view text) { write_file(home_ / ".aws/config", view_of(text)); }
  std::string address(const std::string& location, Variables variables = {}) {
    const Environment environment = with(std::move(variables));
    const auto bucket =
        aws::Bucket::locate(location, environment, aws::Profile::selected(environment));
    return bucket.url("latest", bucket.region).text();
  }

  TempFolder home_;
};

TEST_F(Settings, AmazonIsAddressedByVirtualHostWhereItsCertificateAllows) {
  EXPECT_EQ(address("s3://runs/a b/"), "https://runs.s3.us-east-1.amazonaws.com/a%20b/latest");
  EXPECT_EQ(address("s3://my.runs", {{"AWS_DEFAULT_REGION", "cn-north-1"}}),
            "https://s3.cn-north-1.amazonaws.com.cn/my.runs/latest");
  EXPECT_EQ(address("s3://runs", {{"AWS_REGION", "eu-west-2\r"}, {"PULSE_S3_ADDRESSING", "path"}}),
            "https://s3.eu-west-2.amazonaws.com/runs/latest");
}

TEST_F(Settings, ADirectoryBucketIsAddressedInItsZone) {
  EXPECT_EQ(address("s3://my--runs--usw2-az1--x-s3/a",
                    {{"AWS_REGION", "us-west-2"}, {"PULSE_S3_ADDRESSING", "path"}}),
            "https://my--runs--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com/a/latest");
}

TEST_F(Settings, TheMostSpecificEndpointWins) {
  write_config(
      "[default]\nendpoint_url = http://localhost:1/\n"
      "[profile b]\nendpoint_url = http://localhost:1\nservices = own\n"
      "s3 =\n  addressing_style = virtual\n"
      "[services own]\ns3 =\n  endpoint_url = http://localhost:2\n");
  EXPECT_EQ(address("s3://runs"), "http://localhost:1/runs/latest");
  EXPECT_EQ(address("s3://runs", {{"AWS_PROFILE", "b"}}), "http://runs.localhost:2/latest");
  Variables variables = {{"AWS_ENDPOINT_URL", "https://localhost:443/s3"}};
  EXPECT_EQ(address("s3://runs", variables), "https://localhost/s3/runs/latest");
  variables["AWS_ENDPOINT_URL_S3"] = "http://[::1]:4";
  EXPECT_EQ(address("s3://runs", variables), "http://[::1]:4/runs/latest");
}

TEST_F(Settings, AnEndpointThatEndsInTheBucketIsRefused) {
  EXPECT_TRUE(fails(
      [&] {
        address("s3://runs/a", {{"AWS_ENDPOINT_URL", "http://localhost/runs/"}});
      },
      Code::kInvalidArgument, "ends in the bucket's name"));
}

TEST_F(Settings, ABadValueIsNamed) {
  for (const auto& variable : Variables{{"AWS_ENDPOINT_URL", "localhost:9000"},
                                        {"PULSE_S3_REQUESTER_PAYS", "no"},
                                        {"PULSE_STORE_ATTEMPTS", "0"},
                                        {"PULSE_STORE_BACKOFF", "-1"},
                                        {"PULSE_STORE_STALL_TIMEOUT", "30s"},
                                        {"PULSE_STORE_CONNECT_TIMEOUT", "nan"}}) {
    EXPECT_TRUE(fails([&] { open_s3_store("s3://runs", with({variable})); }, Code::kInvalidArgument,
                      variable.first));
  }
  for (const char* name : {"AWS_REGION", "AWS_PROFILE", "PULSE_S3_ADDRESSING"}) {
    EXPECT_TRUE(fails(
        [&] {
          address("s3://runs", {{name, "a/b"}});
        },
        Code::kInvalidArgument, "'a/b'"));
  }
}

TEST_F(Settings, AFileAsEditorsSaveItReadsLikeACleanOne) {
  const std::string clean = "[profile a]\nregion = auto\naws_secret_access_key = x/+=#y\n";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : clean) utf16 += {letter, '\0'};
  for (const std::string& text : std::vector<std::string>{
           clean, "\xEF\xBB\xBF" + clean, utf16,
           "[profile a]\r\nregion = auto\r\n\r\naws_secret_access_key = x/+=#y",
           "[profile a]\rregion = auto\raws_secret_access_key = x/+=#y\r",
           "# Mine\n[ profile  'a' ]\n\tRegion=auto # R2\n\tAWS_SECRET_ACCESS_KEY: 'x/+=#y' "}) {
    write_config(text);
    EXPECT_EQ(aws::Profile::load(with({}), "a").settings,
              (Variables{{"region", "auto"}, {"aws_secret_access_key", "x/+=#y"}}))
        << text;
  }
}

TEST_F(Settings, AMalformedLineIsNamedByItsNumberOnly) {
  write_config("[default]\naws_secret_access_key =\nhunter2\n");
  const auto load = [&] { aws::Profile::selected(with({})); };
  EXPECT_TRUE(fails(load, Code::kInvalidArgument, "config': line 3"));
  EXPECT_THAT(message_of(load), Not(HasSubstr("hunter2")));
}

TEST(ContainerAgent, GetsItsTokenOnlyOverTlsOrNearby) {
  EXPECT_TRUE(aws::is_container_agent({"http", "127.0.0.1"}));
  EXPECT_TRUE(aws::is_container_agent({"https", "agent.invalid"}));
  EXPECT_FALSE(aws::is_container_agent({"http", "agent.invalid"}));
  EXPECT_FALSE(aws::is_container_agent({"http", "127.0.0.1.invalid"}));
}

}  // namespace
}  // namespace pulse::testing
