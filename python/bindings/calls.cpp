#include "calls.h"

#include <nanobind/stl/string.h>

#include <future>

#include "convert.h"

namespace pulse::python {
namespace {

constexpr std::chrono::milliseconds kSignalPoll{50};

bool on_main_thread() {
  const nb::object main = nb::module_::import_("threading").attr("main_thread")();
  return nb::cast<unsigned long>(main.attr("ident")) == PyThread_get_thread_ident();
}

void log_line(const char* level, const std::string& message) noexcept {
  try {
    call_python([&] {
      const nb::object logger = nb::module_::import_("logging").attr("getLogger")("pulse_rl");
      logger.attr(level)("%s", to_text(message));
    });
  } catch (...) {  // An observer must not throw, and has nowhere else to report.
  }
}

Code code_of(const nb::python_error& error) {
  const nb::object code = nb::getattr(error.value(), "code", nb::none());
  for (const Code known : {Code::kInvalidArgument, Code::kUnavailable, Code::kCancelled}) {
    if (code.equal(to_text(code_name(known)))) return known;
  }
  return Code::kIo;
}

void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object errors = nb::module_::import_("pulse_rl._errors");
    const nb::object kind = errors.attr("error_class")(to_text(code_name(error.code())));
    PyErr_SetObject(kind.ptr(), to_text(error.what()).ptr());
  }
}

}  // namespace

void Token::cancel_after(double seconds) { deadline_ = Clock::now() + Seconds(seconds); }

bool Token::poll() const {
  if (deadline_ && Clock::now() >= *deadline_) cancel_.cancel();
  return cancel_.cancelled();
}

void run_interruptibly(const Token& token, const std::function<void()>& work) {
  // Only the main thread handles signals, and others must not ask for the GIL during shutdown.
  const bool handles_signals = on_main_thread();
  std::optional<nb::python_error> interruption;
  std::future<void> done;
  {
    const nb::gil_scoped_release release;
    done = std::async(std::launch::async, work);
    while (done.wait_for(kSignalPoll) != std::future_status::ready) {
      (void)token.poll();
      if (!handles_signals || interruption) continue;
      const nb::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) {
        interruption.emplace();
        token.get().cancel();
      }
    }
  }
  if (interruption) throw nb::python_error(*interruption);
  done.get();
}

Observer logging_observer() {
  return {.on_note = [](const std::string& message) { log_line("info", message); },
          .on_warning = [](const std::string& message) { log_line("warning", message); }};
}

void call_python(const std::function<void()>& callback) {
  if (!nb::is_alive()) throw Error(Code::kCancelled, "Python is shutting down");
  const nb::gil_scoped_acquire acquire;
  if (!acquire) throw Error(Code::kCancelled, "Python is shutting down");
  try {
    callback();
  } catch (const nb::python_error& error) {
    throw Error(code_of(error), nb::str(error.value()).c_str());
  }
}

std::shared_ptr<nb::object> share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* shared) {
            const nb::gil_scoped_acquire acquire;
            if (!acquire) shared->release();
            delete shared;
          }};
}

void bind_calls(nb::module_& module) {
  nb::register_exception_translator(raise_in_python);
  nb::class_<Token>(module, "Cancel")
      .def(nb::init<>())
      .def("child", &Token::child)
      .def("cancel", [](const Token& token) { token.get().cancel(); })
      .def("cancel_after", &Token::cancel_after, nb::arg("seconds"))
      .def("cancelled", &Token::poll);
}

}  // namespace pulse::python
