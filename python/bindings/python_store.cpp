#include "python_store.h"

#include <future>
#include <thread>

#include "store/http/retry.h"
#include "store/key.h"
#include "store/listing.h"
#include "topics.h"

namespace pulse::python {
namespace {

// A call of `pulse_rl._stores.calls.call`. It owns its arguments, since its caller may stop
// waiting.
struct StoreRequest {
  std::shared_ptr<nb::object> caller;
  const char* method;
  std::string key;
  Bytes body;
  uint64_t limit;
  // Gets the reply, under the GIL, and then the request is deleted. The reply is null if Python ran
  // out of memory.
  std::function<void(nb::handle)> finish;
};

// Python ends a thread that wants the GIL while the interpreter shuts down, by unwinding its stack.
// So this uses Python's C API, and no object whose destructor would run then or forbid it.
void run_store_request(StoreRequest* request) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  PyObject* body =
      PyBytes_FromStringAndSize(text_of(request->body).data(), std::ssize(request->body));
  request->body = Bytes();
  PyObject* reply =
      PyObject_CallFunction(request->caller->ptr(), "ssNK", request->method, request->key.c_str(),
                            body, static_cast<unsigned long long>(request->limit));
  PyErr_Clear();
  request->finish(reply);
  Py_XDECREF(reply);
  delete request;
  PyGILState_Release(gil);
}

// `reply` is an error's code and message, or "" and the result.
template <typename Result>
Result result_of(nb::handle reply) {
  if (!reply) fail(Code::kUnavailable, "Python could not make the call");
  const auto code = nb::cast<std::string>(reply[0]);
  if (!code.empty()) {
    for (const Code known : {Code::kUnavailable, Code::kInvalidArgument}) {
      if (code == code_name(known)) throw Error(known, nb::cast<std::string>(reply[1]));
    }
    throw Error(Code::kDenied, nb::cast<std::string>(reply[1]));
  }
  if constexpr (std::is_same_v<Result, std::optional<Bytes>>) {
    if (reply[1].is_none()) return std::nullopt;
    return to_bytes(nb::cast<nb::bytes>(reply[1]));
  } else {
    return nb::cast<Result>(reply[1]);
  }
}

// Nothing can interrupt Python code on another thread. So each call gets a thread of its own, which
// is left to finish alone if the caller is cancelled or runs out of time.
class PythonStore final : public Store {
 public:
  PythonStore(nb::object caller, const std::string& url, std::string prefix,
              const Environment& environment)
      : caller_(share(std::move(caller))),
        url_(url + "/" + prefix),
        prefix_(std::move(prefix)),
        retries_(RetryPolicy::from(environment)),
        time_limit_(seconds_setting(environment, "PULSE_STORE_CALL_TIMEOUT", Seconds(600))) {
    check_prefix(prefix_);
    url_.pop_back();
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options,
                           const Cancel& cancel) override {
    check_key(key);
    // One byte more than is allowed shows that the object is too large.
    const uint64_t limit = std::min(options.max_bytes, kGiB * kGiB) + 1;
    auto body = retrying<std::optional<Bytes>>("get", key, {}, limit, cancel);
    if (body && body->size() > options.max_bytes) {
      fail(Code::kCorrupt, "{}/{} is over the limit of {} bytes", url_, key, options.max_bytes);
    }
    return body;
  }

  std::optional<uint64_t> size(const std::string& key, const Cancel& cancel) override {
    check_key(key);
    return retrying<std::optional<uint64_t>>("size", key, {}, 0, cancel);
  }

  bool create(const std::string& key, ByteView body, const Cancel& cancel) override {
    check_key(key);
    return retrying<bool>("create", key, body, 0, cancel);
  }

  void put(const std::string& key, ByteView body, bool best_effort, const Cancel& cancel) override {
    check_key(key);
    if (!best_effort) {
      retrying<Nothing>("put", key, body, 0, cancel);
      return;
    }
    try {
      call<Nothing>("put", key, body, 0, cancel.child(kBestEffortTime));
    } catch (const Error&) {
      cancel.check();
    }
  }

  void remove(const std::string& key, const Cancel& cancel) override {
    check_key(key);
    retrying<Nothing>("remove", key, {}, 0, cancel);
  }

  std::vector<StoredObject> list(const std::string& prefix, const Cancel& cancel) override {
    check_prefix(prefix);
    std::vector<StoredObject> found;
    using Entries = std::vector<std::pair<std::string, uint64_t>>;
    for (auto& [key, bytes] : retrying<Entries>("list", prefix, {}, 0, cancel)) {
      found.push_back({std::move(key), bytes});
    }
    return objects_under(prefix_, prefix, found);
  }

  [[nodiscard]] bool writable() const override { return true; }
  [[nodiscard]] std::string describe() const override { return url_; }

 private:
  using Nothing = std::optional<bool>;  // What Python's None converts to.

  template <typename Result>
  Result retrying(const char* method, const std::string& key, ByteView body, uint64_t limit,
                  const Cancel& cancel) {
    return with_context(fmt::format("{}/{}", url_, key), [&] {
      return with_retries(retries_, cancel,
                          [&] { return call<Result>(method, key, body, limit, cancel); });
    });
  }

  template <typename Result>
  Result call(const char* method, const std::string& key, ByteView body, uint64_t limit,
              const Cancel& cancel) {
    cancel.check();
    auto task = std::make_shared<std::packaged_task<Result(nb::handle)>>(result_of<Result>);
    std::future<Result> result = task->get_future();
    start({caller_, method, prefix_ + key, bytes_of(body), limit,
           [task](nb::handle reply) { (*task)(reply); }});
    const Cancel deadline = Cancel().child(time_limit_);
    while (result.wait_for(Seconds(0.025)) != std::future_status::ready) {
      cancel.check();
      if (Py_IsInitialized() == 0) wait_for_exit(cancel);
      if (deadline.cancelled()) {
        fail(Code::kUnavailable, "{} did not return in {} s (PULSE_STORE_CALL_TIMEOUT sets that)",
             method, time_limit_.count());
      }
    }
    return result.get();
  }

  static void start(StoreRequest request) {
    auto owned = std::make_unique<StoreRequest>(std::move(request));
    try {
      std::thread(run_store_request, owned.get()).detach();
    } catch (const std::system_error& error) {
      fail(Code::kUnavailable, "no thread can be started for the call: {}", error.what());
    }
    static_cast<void>(owned.release());
  }

  // An error would send a daemon thread back into Python, which then aborts the process.
  [[noreturn]] static void wait_for_exit(const Cancel& cancel) {
    cancel.sleep(Seconds(30));
    fail(Code::kCancelled, "Python is shutting down");
  }

  std::shared_ptr<nb::object> caller_;
  std::string url_;
  std::string prefix_;  // Empty, or ends in '/'.
  RetryPolicy retries_;
  Seconds time_limit_;
};

}  // namespace

std::shared_ptr<Store> open_python_store(const std::string& location) {
  std::shared_ptr<Store> store;
  call_python([&] {
    const nb::object opened =
        nb::module_::import_("pulse_rl._stores.opening").attr("open_location")(to_text(location));
    store =
        std::make_shared<PythonStore>(opened[0], nb::cast<std::string>(opened[1]),
                                      nb::cast<std::string>(opened[2]), Environment::of_process());
  });
  return store;
}

}  // namespace pulse::python
