#pragma once

#include <dlfcn.h>

#include <string>

#include "base/fail.h"

namespace pulse::cuda {

// A library that is opened at run time and never closed, so that one build serves machines with
// and without it. What is missing throws kUnsupported.
class SharedLibrary {
 public:
  explicit SharedLibrary(const std::string& name) : handle_(::dlopen(name.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) fail(Code::kUnsupported, "{}", ::dlerror());
  }

  // One of its C functions.
  template <typename Result, typename... Arguments>
  struct Function {
    Function(const SharedLibrary& library, const char* symbol)
        : name(symbol), call(reinterpret_cast<decltype(call)>(::dlsym(library.handle_, symbol))) {
      if (call == nullptr) fail(Code::kUnsupported, "{}", ::dlerror());
    }

    const char* name;
    Result (*call)(Arguments...);
  };

 private:
  void* handle_;
};

// CUDA's functions return 0, or the number of an error.
template <typename... Arguments>
using Call = SharedLibrary::Function<int, Arguments...>;

}  // namespace pulse::cuda
