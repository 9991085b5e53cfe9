// The remote stores behind servers that misbehave.
#include "store/http/retry.h"
#include "store/servers.h"

namespace pulse::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

const Variables kImpatient = {{"PULSE_STORE_STALL_TIMEOUT", "0.3"}, {"PULSE_STORE_ATTEMPTS", "20"}};

// "object" exists, and the proxy has seen no request yet.
class S3Faults : public ::testing::Test {
 protected:
  explicit S3Faults(std::string service = "s3") : service_(std::move(service)) {
    direct_ = open_s3_store("s3://" + path_, settings_for(server_setting("AWS_ENDPOINT_URL")));
    direct_->put("object", body_, false, {});
  }
  std::shared_ptr<Store> open_s3(Variables changes = {}) {
    return open_at(service_, path_, std::move(changes));
  }
  std::shared_ptr<Store> open_http(Variables changes = {}) {
    return open_http_store(proxy_.url() + "/" + path_,
                           settings_for(proxy_.url(), std::move(changes)));
  }

  // The Hub's gateway serves no unsigned request.
  [[nodiscard]] bool has_public_address() const { return service_ != "hf"; }

  std::string service_;
  Mock proxy_{mock_of(service_)};
  Mock body_sender_{service_ == "hf" ? "PULSE_TEST_HUB_CDN" : mock_of(service_)};
  std::string path_ = server_setting("PULSE_TEST_PUBLIC_BUCKET") + "/" + random_hex(6);
  Bytes body_ = random_bytes(100'000, 1);
  std::shared_ptr<Store> direct_;
  std::shared_ptr<Store> store_ = open_s3();
};

class EveryService : public S3Faults, public ::testing::WithParamInterface<std::string> {
 protected:
  EveryService() : S3Faults(GetParam()) {}
};
const auto kServices = ::testing::Values("s3", "gs_token", "hf");
INSTANTIATE_TEST_SUITE_P(All, EveryService, kServices, [](const auto& test) { return test.param; });

class PassingFault : public S3Faults,
                     public ::testing::WithParamInterface<std::tuple<std::string, std::string>> {
 protected:
  PassingFault() : S3Faults(std::get<0>(GetParam())) {}
  std::string fault_ = std::get<1>(GetParam());
};

TEST_P(PassingFault, IsRetriedOnEveryCall) {
  const auto despite_fault = [&](const auto& call) {
    proxy_.reset();
    proxy_.inject(fault_, 2);
    call();
    EXPECT_EQ(proxy_.fired(), 2);
    EXPECT_EQ(proxy_.count(), 3);
  };
  despite_fault([&] { EXPECT_TRUE(store_->get("object", kAny, {}) == body_); });
  despite_fault([&] { EXPECT_EQ(store_->size("object", {}), body_.size()); });
  if (has_public_address()) {
    despite_fault([&] { EXPECT_TRUE(open_http()->get("object", kAny, {}) == body_); });
    despite_fault([&] { EXPECT_EQ(open_http()->size("object", {}), body_.size()); });
  }
  despite_fault([&] { EXPECT_TRUE(store_->create("new", body_, {})); });
  despite_fault([&] { store_->put("latest", body_, false, {}); });
  despite_fault([&] { store_->remove("object", {}); });
  despite_fault([&] { EXPECT_EQ(store_->list("", {}).size(), 2U); });
  EXPECT_TRUE(direct_->get("new", kAny, {}) == body_);
}

TEST_P(PassingFault, IsNeverTakenForSuccessOrAbsence) {
  proxy_.inject(fault_);
  EXPECT_TRUE(fails([&] { store_->get("object", kAny, {}); }, Code::kUnavailable, "tried 4 times"));
  const auto reader = has_public_address() ? open_http() : store_;
  EXPECT_TRUE(fails([&] { reader->get("object", kAny, {}); }, Code::kUnavailable, "/object"));
  EXPECT_TRUE(fails([&] { (void)store_->create("new", body_, {}); }, Code::kUnavailable, "/new"));
  EXPECT_TRUE(fails([&] { store_->remove("object", {}); }, Code::kUnavailable));
  EXPECT_TRUE(fails([&] { store_->list("", {}); }, Code::kUnavailable));
  EXPECT_EQ(proxy_.fired(), 5 * 4);
  store_->put("latest", body_, true, {});
  EXPECT_EQ(proxy_.fired(), 5 * 4 + 1);
}

INSTANTIATE_TEST_SUITE_P(Amazon, PassingFault,
                         ::testing::Combine(::testing::Values("s3"),
                                            ::testing::Values("409", "429", "500", "503", "reset",
                                                              "error_page", "error_document",
                                                              "throttled", "kms_throttled",
                                                              "prior_request")),
                         [](const auto& test) { return std::get<1>(test.param); });
INSTANTIATE_TEST_SUITE_P(Others, PassingFault,
                         ::testing::Combine(::testing::Values("gs", "hf"),
                                            ::testing::Values("409", "429", "500", "503", "reset",
                                                              "error_page", "error_document")),
                         [](const auto& test) {
                           return std::get<0>(test.param) + "_" + std::get<1>(test.param);
                         });

TEST_P(EveryService, ABodyThatEndsEarlyIsNeverReturned) {
  for (const auto& store : {store_, has_public_address() ? open_http() : store_}) {
    for (const char* fault : {"short_body", "short_body_without_length"}) {
      body_sender_.reset();
      body_sender_.inject(fault, 5);
      EXPECT_TRUE(fails([&] { store->get("object", kAny, {}); }, Code::kUnavailable, "cut short"));
      EXPECT_TRUE(store->get("object", kAny, {}) == body_);
      EXPECT_EQ(body_sender_.fired(), 5);
    }
  }
}

TEST_P(EveryService, AnUploadThatIsDamagedOnItsWayIsSentAgain) {
  proxy_.inject("corrupt_upload", 1, "PUT");
  EXPECT_TRUE(store_->create("new", body_, {}));
  EXPECT_EQ(proxy_.count("PUT"), 2);
  EXPECT_TRUE(direct_->get("new", kAny, {}) == body_);
}

TEST_P(EveryService, TheProbeFindsAProxyThatDropsTheCondition) {
  proxy_.inject("ignore_conditions");
  EXPECT_FALSE(honours_create_only(*store_, {}));
}

TEST_P(EveryService, ACreateThatMeetsItselfSaysThatTheKeyIsTaken) {
  for (const std::string fault : {"lost_reply", "late_write"}) {
    proxy_.reset();
    proxy_.inject(fault, fault == "lost_reply" ? 1 : 2, "PUT");
    EXPECT_FALSE(store_->create(fault, body_, {}));
    EXPECT_EQ(proxy_.fired(), 1);
    EXPECT_TRUE(store_->get(fault, kAny, {}) == body_);
  }
}

TEST_F(S3Faults, TheProbeFindsAStoreWithoutConditionalWrites) {
  for (const char* fault : {"ignore_conditions", "refuse_conditions"}) {
    proxy_.reset();
    proxy_.inject(fault);
    const auto store = open_s3();
    EXPECT_FALSE(honours_create_only(*store, {}));
    EXPECT_GE(proxy_.fired(), 1);
    EXPECT_TRUE(store->create(fault, body_, {}));  // For one who vouches for a single writer.
  }
}

TEST_P(EveryService, AStoreThatPassedTheProbeIsNeverWrittenWithoutTheCondition) {
  ASSERT_TRUE(honours_create_only(*store_, {}));
  proxy_.inject("refuse_conditions");
  EXPECT_TRUE(fails([&] { (void)store_->create("object", {}, {}); }, Code::kDenied, "501"));
  EXPECT_TRUE(direct_->get("object", kAny, {}) == body_);
}

TEST_F(S3Faults, ALargeObjectGoesUpOnceWhateverTheServerDemandsOrLacks) {
  const Bytes large = random_bytes(2 * kMiB, 2);
  for (const std::vector<std::string>& faults : std::vector<std::vector<std::string>>{
           {"refuse_conditions"},
           {"demand_checksum"},
           {"refuse_checksum"},
           {"requester_pays"},
           {"refuse_conditions", "demand_checksum", "requester_pays"}}) {
    SCOPED_TRACE(faults.front());
    proxy_.reset();
    for (const std::string& fault : faults) proxy_.inject(fault);
    const auto store = open_s3();
    std::vector<std::future<void>> uploads(3);
    for (auto& upload : uploads) {
      upload = std::async(std::launch::async, [&] {
        const std::string key = "data/" + random_hex(4);
        EXPECT_TRUE(store->create(key, large, {}));
        EXPECT_TRUE(direct_->get(key, kAny, {}) == large);
      });
    }
    for (auto& upload : uploads) upload.get();
    EXPECT_EQ(proxy_.count("PUT", "/data/"), 3);
    store->put("latest", body_, false, {});
    EXPECT_EQ(proxy_.count("PUT", "/latest"), 1);
    direct_->remove("probe", {});
  }
}

TEST_F(S3Faults, ABucketWithObjectLockStillRefusesASecondCreate) {
  proxy_.inject("demand_checksum");
  store_->put("latest", {}, true, {});
  EXPECT_EQ(direct_->size("latest", {}), 0U);
  EXPECT_TRUE(honours_create_only(*store_, {}));
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_F(S3Faults, AWriterWhoMayNotWriteTheProbeStillUploads) {
  proxy_.inject("403", 0, "PUT", "/probe$");
  EXPECT_TRUE(store_->create("large", Bytes(2 * kMiB), {}));
  EXPECT_GE(proxy_.fired(), 1);
}

TEST_F(S3Faults, ARequesterPaysBucketIsUsableUnlessPayingIsForbidden) {
  EXPECT_TRUE(store_->get("object", kAny, {}));
  proxy_.inject("requester_pays");  // The owner may turn it on at any time.
  EXPECT_TRUE(store_->get("object", kAny, {}) == body_);
  EXPECT_FALSE(store_->size("missing", {}));
  EXPECT_EQ(store_->list("", {}).size(), 1U);
  EXPECT_EQ(proxy_.fired(), 1);
  const auto forbidden = open_s3({{"PULSE_S3_REQUESTER_PAYS", "false"}});
  EXPECT_TRUE(fails([&] { forbidden->list("", {}); }, Code::kDenied, "AccessDenied"));
}

TEST_F(S3Faults, AServerThatRefusesTheOfferToPayGetsItOnce) {
  proxy_.inject("refuse_payer");
  proxy_.inject("no_list_permission");
  EXPECT_FALSE(store_->get("missing", kAny, {}));
  EXPECT_FALSE(store_->get("missing", kAny, {}));
  EXPECT_TRUE(store_->get("object", kAny, {}) == body_);
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_F(S3Faults, ARedirectedReadIsFollowedWithoutCredentials) {
  direct_->put("empty", {}, false, {});
  proxy_.inject("redirect_reads");
  EXPECT_TRUE(store_->get("object", kAny, {}) == body_);
  EXPECT_EQ(store_->size("object", {}), body_.size());
  EXPECT_EQ(store_->size("empty", {}), 0U);
  EXPECT_FALSE(store_->get("missing", kAny, {}));
  EXPECT_TRUE(fails([&] { store_->get("object", {.max_bytes = 10}, {}); }, Code::kCorrupt));
  EXPECT_EQ(proxy_.count("GET", "^/cdn/"), 4);
}

TEST_F(S3Faults, ARefusalAfterARedirectIsRetriedAndNeverTakenForAbsence) {
  for (const char* fault : {"403", "404_plain", "error_page", "reset"}) {
    proxy_.reset();
    proxy_.inject(fault, 0, "GET", "^/cdn/");
    proxy_.inject("redirect_reads");
    const auto read = [&] { store_->get("object", kAny, {}); };
    EXPECT_TRUE(fails(read, Code::kUnavailable, "tried 4 times")) << fault;
    EXPECT_THAT(message_of(read), Not(HasSubstr("secret-")));
  }
}

TEST_F(S3Faults, AnObjectWhoseKmsKeyIsDeniedIsNotTakenForAbsent) {
  for (const char* fault : {"403_kms", "403_kms_key"}) {
    proxy_.reset();
    proxy_.inject(fault, 0, "GET", "/object$");
    proxy_.inject("no_list_permission");
    EXPECT_FALSE(store_->get("missing", kAny, {}));
    EXPECT_TRUE(fails([&] { store_->get("object", kAny, {}); }, Code::kDenied)) << fault;
  }
}

TEST_F(S3Faults, ADirectoryBucketIsUsedThroughSessions) {
  path_.insert(path_.find('/'), "--use1-az4--x-s3");
  const auto store = open_s3();
  EXPECT_TRUE(store->get("object", kAny, {}) == body_);
  EXPECT_TRUE(honours_create_only(*store, {}));
  store->remove("probe", {});
  EXPECT_EQ(proxy_.count("GET", "session="), 1);
  proxy_.inject("expired_token", 1);
  EXPECT_EQ(store->list("", {}).size(), 1U);
  EXPECT_EQ(proxy_.count("GET", "session="), 2);
  proxy_.inject("403");
  EXPECT_TRUE(fails([&] { open_s3()->size("object", {}); }, Code::kDenied, "CreateSession"));
}

TEST_P(EveryService, ShortAndEmptyPagesAreFollowedToTheEnd) {
  for (int key = 0; key < 6; ++key) direct_->put(fmt::format("data/{}", key), {}, false, {});
  proxy_.inject("short_pages");
  EXPECT_EQ(store_->list("", {}).size(), 7U);
  EXPECT_GE(proxy_.fired(), 8);
}

TEST_F(S3Faults, WithoutListPermissionAMissingKeyCostsOneRequest) {
  proxy_.inject("no_list_permission");
  EXPECT_EQ(store_->get("missing", kAny, {}), std::nullopt);
  const int before = proxy_.count();
  EXPECT_EQ(store_->size("missing", {}), std::nullopt);
  EXPECT_EQ(open_http()->get("missing", kAny, {}), std::nullopt);
  EXPECT_EQ(proxy_.count() - before, 2);
  EXPECT_EQ(proxy_.fired(), proxy_.count());
  EXPECT_TRUE(store_->get("object", kAny, {}) == body_);
  EXPECT_TRUE(fails([&] { store_->list("", {}); }, Code::kDenied, "AccessDenied"));
}

TEST_F(S3Faults, WrongCredentialsAreNotTakenForAbsence) {
  proxy_.inject("no_list_permission");
  for (const char* name : {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"}) {
    const auto read = [&] { open_s3({{name, "mistyped"}})->get("missing", kAny, {}); };
    EXPECT_TRUE(fails(read, Code::kDenied, "credentials are wrong"));
    EXPECT_THAT(message_of(read), AllOf(Not(HasSubstr("mistyped")), Not(HasSubstr("testsecret"))));
  }
  EXPECT_EQ(proxy_.count(), 6);
}

TEST_P(EveryService, ARefusedReadOfAnObjectThatIsListedIsNotTakenForAbsence) {
  EXPECT_TRUE(store_->get("object", kAny, {}));
  proxy_.inject("403", 0, "GET", "/object$");
  EXPECT_TRUE(fails([&] { store_->get("object", kAny, {}); }, Code::kDenied, "AccessDenied"));
}

TEST_P(EveryService, WithdrawnAccessIsNotTakenForAbsence) {
  EXPECT_FALSE(store_->get("missing", kAny, {}));
  proxy_.inject("403");
  EXPECT_TRUE(fails([&] { store_->get("object", kAny, {}); }, Code::kDenied, "AccessDenied"));
}

TEST_P(EveryService, ALargeUploadThatIsRefusedEarlyGivesTheReason) {
  proxy_.inject("403_early", 0, "PUT", "/new$");
  EXPECT_TRUE(fails([&] { (void)store_->create("new", Bytes(16 * kMiB), {}); }, Code::kDenied));
}

TEST_P(EveryService, AHintThatIsWrittenTooOftenIsDropped) {
  proxy_.inject("one_write_a_second");
  for (int turn = 0; turn < 10; ++turn) store_->put("latest", view_of("1"), true, {});
  EXPECT_GE(proxy_.fired(), 1);
  EXPECT_EQ(proxy_.count(), 10);
}

TEST_P(EveryService, ClockSkewIsNamed) {
  proxy_.inject("skewed_clock");
  EXPECT_TRUE(
      fails([&] { store_->get("object", kAny, {}); }, Code::kDenied, "s behind the server"));
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_F(S3Faults, TheBucketsRegionIsLearnedOnce) {
  proxy_.inject("other_region");
  EXPECT_TRUE(store_->get("object", kAny, {}));
  EXPECT_TRUE(store_->create("new", {}, {}));
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_P(EveryService, AMissingBucketIsNotAnEmptyStream) {
  path_ = "no-such-bucket/run";
  EXPECT_TRUE(fails([&] { open_s3()->get("latest", kAny, {}); }, Code::kDenied, "does not exist"));
}

TEST_F(S3Faults, RetryAfterIsObeyed) {
  proxy_.inject("retry_after_a_second", 1);
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(store_->get("object", kAny, {}));
  EXPECT_GE(std::chrono::steady_clock::now() - start, Seconds(1));
}

TEST_P(EveryService, AStallIsCutOffAndRetried) {
  body_sender_.inject("stalled_body", 1);
  EXPECT_TRUE(open_s3(kImpatient)->get("object", kAny, {}) == body_);
  EXPECT_EQ(body_sender_.fired(), 1);
  proxy_.reset();
  proxy_.inject("stall");
  const auto store = open_s3({{"PULSE_STORE_STALL_TIMEOUT", "0.2"}, {"PULSE_STORE_ATTEMPTS", "1"}});
  EXPECT_TRUE(fails([&] { store->get("object", kAny, {}); }, Code::kUnavailable, "stalled"));
  EXPECT_TRUE(fails([&] { store->put("new", Bytes(16 * kMiB), false, {}); }, Code::kUnavailable,
                    "stalled"));
}

TEST_F(S3Faults, ASlowTransferIsNoStall) {
  direct_->put("large", Bytes(4 * kMiB), false, {});  // Two seconds on this link.
  const auto store = open_s3_store(
      "s3://" + path_,
      settings_for(server_setting("PULSE_TEST_SLOW_LINK"), {{"PULSE_STORE_STALL_TIMEOUT", "1.5"}}));
  const auto start = std::chrono::steady_clock::now();
  EXPECT_TRUE(store->get("large", kAny, {}) == Bytes(4 * kMiB));
  EXPECT_GE(std::chrono::steady_clock::now() - start, Seconds(2));
}

TEST_P(EveryService, CancellingEndsAStallAndABackoff) {
  const auto read = [&](const Cancel& cancel) { store_->get("object", kAny, cancel); };
  const auto write = [&](const Cancel& cancel) {
    store_->put("a", Bytes(8 * kMiB), false, cancel);
  };
  proxy_.inject("stall", 2);
  EXPECT_TRUE(stops_when_cancelled([&] { return proxy_.fired() == 1; }, read));
  EXPECT_TRUE(stops_when_cancelled([&] { return proxy_.fired() == 2; }, write));
  EXPECT_TRUE(store_->get("object", kAny, {}) == body_);
  proxy_.reset();
  proxy_.inject("503");
  store_ = open_s3({{"PULSE_STORE_BACKOFF", "100"}});
  EXPECT_TRUE(stops_when_cancelled([&] { return proxy_.fired() == 1; }, read));
}

TEST_F(S3Faults, ATimeoutEndsEveryCallInAStallOrABackoff) {
  const auto store = open_s3({{"PULSE_STORE_BACKOFF", "100"}});
  for (const char* fault : {"stall", "503"}) {
    proxy_.reset();
    proxy_.inject(fault);
    EXPECT_TRUE(times_out([&](const Cancel& cancel) { store->get("object", kAny, cancel); }));
    EXPECT_TRUE(times_out([&](const Cancel& cancel) { (void)store->create("a", {}, cancel); }));
    EXPECT_TRUE(times_out([&](const Cancel& cancel) { store->list("", cancel); }));
  }
  proxy_.reset();
  proxy_.inject("stall");
  EXPECT_TRUE(times_out([&](const Cancel& cancel) { store->put("latest", {}, true, cancel); }));
  EXPECT_TRUE(times_out([&](const Cancel& cancel) { open_http()->size("object", cancel); }));
}

TEST_F(S3Faults, FreshReadsGetPastACdnThatRemembersAbsence) {
  proxy_.inject("cache");
  const auto cdn = open_http();
  EXPECT_FALSE(cdn->get("late", kAny, {}));
  EXPECT_FALSE(cdn->get("late", kFresh, {}));
  EXPECT_FALSE(cdn->size("late", {}));
  EXPECT_TRUE(direct_->create("late", body_, {}));
  EXPECT_FALSE(cdn->get("late", kAny, {}));
  EXPECT_TRUE(cdn->get("late", kFresh, {}) == body_);
  EXPECT_EQ(cdn->size("late", {}), body_.size());
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_F(S3Faults, ACdnKeepsWhatIsCreatedButNotWhatIsPut) {
  proxy_.inject("cache");
  EXPECT_TRUE(direct_->create("data", body_, {}));
  for (const char* key : {"object", "object", "data", "data"}) open_http()->get(key, kAny, {});
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_F(S3Faults, ARetryGetsPastACdnThatKeptAnErrorPage) {
  proxy_.inject("cache");
  proxy_.inject("error_page", 1);
  for (int turn = 0; turn < 2; ++turn) EXPECT_TRUE(open_http()->get("object", kAny, {}) == body_);
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST_F(S3Faults, SizeNeedsNoSupportForRanges) {
  proxy_.inject("ignore_range");
  EXPECT_EQ(open_http()->size("object", {}), body_.size());
  EXPECT_EQ(proxy_.fired(), 1);
}

TEST(HttpStore, FollowsARedirect) {
  write_file(server_setting("PULSE_TEST_FOLDER") + "/my run/latest", view_of("7"));
  const auto store = open_store(server_setting("PULSE_TEST_STATIC") + "/moved/my run/");
  EXPECT_EQ(store->get("latest", kFresh, {}), bytes_of("7"));
}

TEST(Tls, AnUnknownAuthorityOrAnotherHostsCertificateIsRefused) {
  Mock proxy("PULSE_TEST_TLS_PROXY");
  const std::string other_host = "https://localhost" + proxy.url().substr(proxy.url().rfind(':'));
  const std::vector<std::pair<std::string, Variables>> cases = {
      {proxy.url(), {{"AWS_CA_BUNDLE", server_setting("PULSE_TEST_OTHER_CA")}}},
      {proxy.url(), {{"AWS_CA_BUNDLE", ""}}},
      {other_host, {}}};
  for (const auto& [url, changes] : cases) {
    const Environment settings = settings_for(url, changes);
    for (const auto& store :
         {open_s3_store(new_s3_location(), settings), open_http_store(url, settings)}) {
      EXPECT_TRUE(fails([&] { store->get("latest", kAny, {}); }, Code::kDenied, "certificate"));
    }
  }
  const auto store = open_http_store(proxy.url(), Environment(Variables{{"AWS_CA_BUNDLE", "/no"}}));
  EXPECT_TRUE(fails([&] { store->get("latest", kAny, {}); }, Code::kDenied, "CA bundle"));
  EXPECT_EQ(proxy.count(), 0);
}

TEST(Tls, AReadIsNeverRedirectedOutOfIt) {
  Mock proxy("PULSE_TEST_TLS_PROXY");
  const auto store = open_s3_store(new_s3_location(), settings_for(proxy.url()));
  store->put("latest", view_of("7"), false, {});
  proxy.inject("redirect_reads");
  EXPECT_EQ(store->get("latest", kAny, {}), bytes_of("7"));
  proxy.reset();
  proxy.inject("redirect_reads_to_http");
  EXPECT_TRUE(fails([&] { store->get("latest", kAny, {}); }, Code::kDenied, "from https://"));
}

TEST(Tls, TheBundleOfPythonsRequestsComesAfterAmazonsAndBeforeCurls) {
  const std::string right = server_setting("PULSE_TEST_CA");
  const std::string wrong = server_setting("PULSE_TEST_OTHER_CA");
  const TempFolder folder;
  fs::copy_file(right, folder / "authority.pem");
  ASSERT_EQ(std::system(fmt::format("openssl rehash '{}'", folder.path().string()).c_str()), 0);
  for (const Variables& variables : std::vector<Variables>{
           {{"AWS_CA_BUNDLE", right}, {"REQUESTS_CA_BUNDLE", wrong}},
           {{"AWS_CA_BUNDLE", ""}, {"REQUESTS_CA_BUNDLE", right}, {"CURL_CA_BUNDLE", wrong}},
           {{"AWS_CA_BUNDLE", ""}, {"REQUESTS_CA_BUNDLE", folder.path()}}}) {
    const Environment settings = settings_for(server_setting("PULSE_TEST_TLS_PROXY"), variables);
    EXPECT_TRUE(open_s3_store(new_s3_location(), settings)->create("a", {}, {}));
  }
}

TEST(Tls, AServerWithoutItIsNamed) {
  const std::string url = "https" + server_setting("AWS_ENDPOINT_URL").substr(4);
  const auto store =
      open_http_store(url, settings_for(url, {{"PULSE_STORE_CONNECT_TIMEOUT", "1"}}));
  EXPECT_TRUE(fails([&] { store->size("latest", {}); }, Code::kUnavailable, "only http://"));
}

TEST(Tls, AResetDuringAnUploadIsRetried) {
  Mock proxy("PULSE_TEST_TLS_PROXY");
  proxy.inject("reset", 2, "PUT", "/large$");
  const auto store = open_s3_store(new_s3_location(), settings_for(proxy.url()));
  EXPECT_TRUE(store->create("large", Bytes(8 * kMiB), {}));
  EXPECT_EQ(proxy.fired(), 2);
}

TEST(RetryPolicy, DelaysDoubleUpToALimitAndAreSpreadOut) {
  const RetryPolicy policy;
  for (const auto& [failures, ceiling] : {std::pair{1, 0.1}, {4, 0.8}, {999, 20.0}}) {
    std::set<double> delays;
    for (int draw = 0; draw < 20; ++draw) delays.insert(policy.delay_after(failures).count());
    EXPECT_GT(delays.size(), 10U);
    EXPECT_GE(*delays.begin(), ceiling / 2);
    EXPECT_LE(*delays.rbegin(), ceiling);
  }
}

}  // namespace
}  // namespace pulse::testing
