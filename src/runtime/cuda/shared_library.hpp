#pragma once

#include <dlfcn.h>

#include <string>

#include "core/fail.hpp"

namespace sumexp::gpu {

// A library that is loaded at its first use and not linked, so that everything else works without it.
class SharedLibrary {
 public:
  // `complaint` starts the message if the file does not load.
  SharedLibrary(const std::string& file, const char* complaint) : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) fail(ErrorKind::runtime, complaint, ": ", dlerror());
  }

  [[nodiscard]] void* find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (symbol == nullptr) fail(ErrorKind::runtime, dlerror());
    return symbol;
  }

 private:
  void* handle_;
};

}  // namespace sumexp::gpu

// The function of that name in a SharedLibrary, looked up once.
#define SUMEXP_FUNCTION_IN(library, name)                                                    \
  [] {                                                                                       \
    static const auto function = reinterpret_cast<decltype(&(name))>((library).find(#name)); \
    return function;                                                                         \
  }()
