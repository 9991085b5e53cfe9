#include "fixture.h"
#include "stream/records.h"

namespace pulse::testing {
namespace {

class Trusting : public StreamTest {
 protected:
  static PublisherOptions signed_by(const SigningKey& key, uint64_t anchor_every = 0) {
    PublisherOptions options;
    options.key = key;
    options.anchor_every = anchor_every;
    return options;
  }
  Bytes stored(const std::string& key) { return *store_->get(key, {kGiB}, {}); }

  const SigningKey key_ = SigningKey::generate();
  const SigningKey other_ = SigningKey::generate();
  const Trust trust_{{key_.public_key()}};
};

TEST_F(Trusting, KeysSurviveFilesAndAreNeverOverwritten) {
  key_.save(temp_ / "key");
  EXPECT_EQ(SigningKey::load(temp_ / "key").public_key(), key_.public_key());
  EXPECT_EQ(PublicKey::load(temp_ / "key.pub"), trust_.keys);
  EXPECT_EQ(fs::status(temp_ / "key").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(
      fails([&] { other_.save(temp_ / "key"); }, Code::kInvalidArgument, "never overwritten"));
  EXPECT_TRUE(
      fails([&] { SigningKey::load(temp_ / "key.pub"); }, Code::kInvalidArgument, "public key"));
  EXPECT_TRUE(
      fails([&] { PublicKey::load(temp_ / "key"); }, Code::kInvalidArgument, "private key"));
}

TEST_F(Trusting, OnlyWhatATrustedKeySignedIsAccepted) {
  publish_versions(2, signed_by(key_));
  EXPECT_EQ(fetch({}, trust_), models_[1]);
  EXPECT_TRUE(fails([&] { fetch({}, {trust_.keys, "00"}); }, Code::kUntrusted, "id"));
  store_->put(keys::manifest(1), Manifest::decode(stored(keys::manifest(1))).encode({}), false, {});
  EXPECT_TRUE(fails([&] { fetch({}, trust_); }, Code::kUntrusted, "not signed"));
  publish_versions(1, signed_by(other_));
  EXPECT_TRUE(fails([&] { fetch({}, trust_); }, Code::kUntrusted, other_.public_key().hex()));
}

TEST_F(Trusting, AnEditWithAFreshChecksumBreaksTheSignature) {
  publish_versions(1, signed_by(key_));
  std::string text(text_of(stored(keys::manifest(0))));
  text.replace(text.find("\"step\":0"), 8, "\"step\":7");
  text.resize(text.find(",\"checksum\""));
  store_->put(keys::manifest(0), sign_and_checksum(text + "}", {}), false, {});
  EXPECT_TRUE(fails([&] { fetch({}, trust_); }, Code::kUntrusted, "signature is wrong"));
}

TEST_F(Trusting, ANewKeyBringsAnAnchor) {
  for (const SigningKey& key : {other_, key_}) {
    PublisherOptions options = signed_by(key);
    options.state = temp_ / "state";
    publish_versions(2, options);
  }
  EXPECT_FALSE(Manifest::decode(stored(keys::manifest(2))).full());
  EXPECT_EQ(fetch({}, trust_), models_[3]);
  EXPECT_EQ(fetch({1}, {{key_.public_key(), other_.public_key()}}), models_[1]);
}

TEST_F(Trusting, RecordsFromAnotherStreamOrPlaceAreRefused) {
  publish_versions(4, signed_by(key_, 2));
  const auto earlier = store_->edit([](auto& objects) { return std::exchange(objects, {}); });
  publish_versions(3, signed_by(key_, 2));
  Subscriber subscriber(stream_, {{trust_}});
  subscriber.stage({}, kNoWait)->commit();
  store_->edit([&](auto& objects) { objects.insert(earlier.begin(), earlier.end()); });
  EXPECT_TRUE(fails([&] { subscriber.stage({}, kNoWait); }, Code::kStreamReplaced));
  EXPECT_TRUE(fails([&] { fetch({}, trust_); }, Code::kCorrupt, "does not follow"));

  store_->put(keys::manifest(3), stored(keys::manifest(1)), false, {});
  EXPECT_TRUE(
      fails([&] { subscriber.stage({}, kNoWait); }, Code::kCorrupt, "really that of version 1"));

  const auto anchor = VersionRecord::decode(stored(keys::anchor(2)), VersionRecord::Kind::kAnchor);
  for (const Bytes& record : {anchor.encode({}), earlier.at(keys::anchor(2))}) {
    store_->put(keys::anchor(2), record, false, {});
    EXPECT_EQ(Subscriber(stream_, {{trust_}}).stage({2}, kNoWait)->arrival().anchor, 0);
  }
}

TEST_F(Trusting, ASignerRebuildsItsMirrorOnlyFromWhatItSigned) {
  publish_versions(1);
  publish_versions(1, signed_by(key_));
  publish_versions(1, signed_by(key_));
  EXPECT_TRUE(Manifest::decode(stored(keys::manifest(1))).full());
  EXPECT_FALSE(Manifest::decode(stored(keys::manifest(2))).full());
}

TEST_F(Trusting, AFolderIsRecalledOnlyIfWholeAndTrusted) {
  publish_versions(2, signed_by(key_));
  const fs::path folder = temp_ / "model";
  const VersionInfo pulled = Puller(stream_, folder).pull()->info;
  store_->requests = 0;
  const VersionInfo recalled = Puller(stream_, folder, {trust_}).recall().value().info;
  EXPECT_EQ(std::tie(recalled.version, recalled.digest, recalled.time),
            std::tie(pulled.version, pulled.digest, pulled.time));
  EXPECT_FALSE(Puller(stream_, folder, {{{other_.public_key()}}}).recall());
  EXPECT_FALSE(Puller(stream_, folder, {{{}, "00"}}).recall());
  flip_bit(folder / "model.safetensors");
  EXPECT_FALSE(Puller(stream_, folder).recall());
  EXPECT_EQ(store_->requests, 0);
}

TEST_F(Trusting, APinMustBeSignedToo) {
  publish_versions(2, signed_by(key_));
  pin(stream_, 0, "best");
  EXPECT_TRUE(fails([&] { fetch({{}, {}, "best"}, trust_); }, Code::kUntrusted, "pin"));
  pin(stream_, 0, "best", key_);
  EXPECT_EQ(fetch({{}, {}, "best"}, trust_), models_[0]);
}

TEST_F(Trusting, AWrongSha256OrDigestIsNeverServed) {
  PublisherOptions options;
  options.sha256 = true;
  publish_versions(2, options);
  Manifest manifest = Manifest::decode(stored(keys::manifest(1)));
  (*manifest.sha256)[0] ^= 1;
  store_->put(keys::manifest(1), manifest.encode({}), false, {});
  EXPECT_TRUE(fails([&] { fetch(); }, Code::kCorrupt, "SHA-256"));
  EXPECT_TRUE(fails([&] { Puller(stream_, temp_ / "model").pull(); }, Code::kCorrupt, "SHA-256"));
  EXPECT_FALSE(fs::exists(temp_ / "model"));
}

TEST_F(Trusting, SaysOnceThatAStreamIsNotAuthenticated) {
  publish_versions(2);
  SubscriberOptions options;
  options.reader.observer = observer();
  Subscriber subscriber(stream_, options);
  subscriber.stage({0}, kNoWait);
  EXPECT_THAT(heard(), HasSubstr("not authenticated"));
  subscriber.stage({1}, kNoWait);
  EXPECT_EQ(heard(), "");
}

TEST_F(Trusting, AManifestRefusesEveryFlipAndCutAndIgnoresNewFields) {
  publish_versions(2, signed_by(key_));
  const Bytes good = stored(keys::manifest(1));
  for (size_t at = 0; at < good.size(); ++at) {
    Bytes flipped = good;
    flipped[at] ^= 1 << at % 8;
    ASSERT_TRUE(fails([&] { Manifest::decode(flipped); }, Code::kCorrupt)) << at;
    ASSERT_TRUE(fails([&] { Manifest::decode(ByteView(good).first(at)); }, Code::kCorrupt)) << at;
  }
  const auto edited = [&](std::string_view from, std::string_view to) {
    std::string text(text_of(good));
    text.replace(text.find(from), from.size(), to);
    return Manifest::decode(sign_and_checksum(text.substr(0, text.find(",\"key\"")) + "}", {}));
  };
  EXPECT_EQ(edited("\"step\"", "\"later\":[{}],\"step\"").step, 1);
  EXPECT_TRUE(fails([&] { edited("\"format\":1", "\"format\":2"); }, Code::kCorrupt, "base_model"));
  EXPECT_TRUE(
      fails([&] { edited("\"format\":1", "\"format\":3"); }, Code::kUnsupported, "upgrade"));
  EXPECT_TRUE(fails([&] { edited("context", "future"); }, Code::kUnsupported, "upgrade"));
  EXPECT_TRUE(fails([&] { edited("\"folder\":\"", "\"folder\":\"../"); }, Code::kCorrupt, "../"));
  EXPECT_TRUE(
      fails([&] { edited("[{\"bytes\":", "[{\"bytes\":99999999"); }, Code::kCorrupt, "bytes"));
}

}  // namespace
}  // namespace pulse::testing
