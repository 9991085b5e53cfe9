// Stores, and the signed records that the roles of pulse_rl._rl.roles keep in them.
#include "store/store.h"

#include "python_store.h"
#include "store/other_stores.h"
#include "stream/signing.h"
#include "topics.h"

namespace pulse::python {
namespace {

class OpenStore {
 public:
  explicit OpenStore(const std::string& location) : store_(open_store(location)) {}

  [[nodiscard]] std::optional<nb::bytes> get(const std::string& key, uint64_t max_bytes,
                                             const Token& token) const {
    const ReadOptions options{.max_bytes = max_bytes, .fresh = true};
    const std::optional<Bytes> body =
        interruptible(token, [&] { return store_->get(key, options, token.get()); });
    return body ? std::optional(to_python(*body)) : std::nullopt;
  }

  [[nodiscard]] std::optional<uint64_t> size(const std::string& key, const Token& token) const {
    return interruptible(token, [&] { return store_->size(key, token.get()); });
  }

  [[nodiscard]] bool create(const std::string& key, const nb::bytes& body,
                            const Token& token) const {
    const ByteView view = view_of(body);
    return interruptible(token, [&] { return store_->create(key, view, token.get()); });
  }

  void put(const std::string& key, const nb::bytes& body, const Token& token) const {
    const ByteView view = view_of(body);
    interruptible(token, [&] { store_->put(key, view, false, token.get()); });
  }

  void remove(const std::string& key, const Token& token) const {
    interruptible(token, [&] { store_->remove(key, token.get()); });
  }

  [[nodiscard]] std::vector<std::string> keys(const std::string& prefix, const Token& token) const {
    return interruptible(token, [&] {
      std::vector<std::string> found;
      for (StoredObject& object : store_->list(prefix, token.get())) {
        found.push_back(std::move(object.key));
      }
      return found;
    });
  }

 private:
  std::shared_ptr<Store> store_;
};

void check_clients(const std::string& first, const std::string& second) {
  const std::shared_ptr<Store> first_client = open_store(first);
  const std::shared_ptr<Store> second_client = open_store(second);
  const Token token;
  interruptible(token, [&] { check_store(*first_client, *second_client, token.get()); });
}

std::vector<std::string> public_keys(const Path& file) {
  std::vector<std::string> keys;
  for (const PublicKey& key : PublicKey::load(file)) keys.push_back(key.hex());
  return keys;
}

std::optional<std::string> signer_of(const nb::bytes& record) {
  const std::optional<PublicKey> signer = verify_record(view_of(record));
  return signer ? std::optional(signer->hex()) : std::nullopt;
}

}  // namespace

void bind_store(nb::module_& module) {
  open_other_stores_with(open_python_store);
  module.def("is_built_in", is_built_in, "scheme"_a);
  module.def("check_store", check_clients, "first"_a, "second"_a);
  nb::class_<OpenStore>(module, "Store")
      .def(nb::init<const std::string&>(), "location"_a)
      .def("get", &OpenStore::get, "key"_a, "max_bytes"_a, "cancel"_a)
      .def("size", &OpenStore::size, "key"_a, "cancel"_a)
      .def("create", &OpenStore::create, "key"_a, "body"_a, "cancel"_a)
      .def("put", &OpenStore::put, "key"_a, "body"_a, "cancel"_a)
      .def("remove", &OpenStore::remove, "key"_a, "cancel"_a)
      .def("keys", &OpenStore::keys, "prefix"_a, "cancel"_a);
  nb::class_<SigningKey>(module, "SigningKey")
      .def_static("load", &SigningKey::load, "file"_a)
      .def("public_key", [](const SigningKey& key) { return key.public_key().hex(); })
      .def(
          "seal",
          [](const SigningKey& key, const std::string& json) {
            return to_python(sign_and_checksum(json, key));
          },
          "json"_a);
  module.def("public_keys", public_keys, "file"_a);
  module.def("signer_of", signer_of, "record"_a);
}

}  // namespace pulse::python
