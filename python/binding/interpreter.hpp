#pragma once

#include <nanobind/nanobind.h>

// What a call needs to be safe beside the interpreter's other threads, its exit and its forks.
namespace sumexp::python {

namespace nb = nanobind;

// Marks a thread as inside the extension. Made and destroyed with the GIL.
// Python ends a daemon thread by unwinding its stack when it next asks for the GIL, which aborts in C++ code, and the
// libraries are then unloaded under any that still compute. So exit waits for calls, and stops their threads here.
class InCall {
 public:
  InCall();
  InCall(const InCall&) = delete;
  InCall& operator=(const InCall&) = delete;
  ~InCall();
};

// Releases the GIL for work that ends by itself.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  InCall call_;
};

// For a callback on a call's own thread, which may be within a WithoutGil.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();

 private:
  bool was_released_;
};

// Drops a reference from any thread, with or without the GIL.
void release_object(nb::handle object) noexcept;

// A fork waits for this, since the child would find the module half made and locked.
nb::module_ import_module(const char* name);

}  // namespace sumexp::python
