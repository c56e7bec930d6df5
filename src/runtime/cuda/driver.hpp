#pragma once

#include <cuda.h>

#include "runtime/cuda/shared_library.hpp"

// CUDA's driver interface. Unlike the runtime's, it starts a context only when asked to.
namespace sumexp::gpu {

// Throws unless the machine has a driver that is new enough for this build. The first call starts it.
const SharedLibrary& driver();

// As CUDA writes it: 12040 is 12.4.
int driver_version();

void check(CUresult status, const char* doing);

// Unlike a context's handle, an id is never reused.
enum class ContextId : unsigned long long {};

// The context that a stream's work runs in. For the null stream that is the current one.
ContextId context_of(CUstream stream);

// Null unless that context is a green one, which has only some of the GPU's multiprocessors.
CUgreenCtx green_context_of(CUstream stream);

// Makes a context current, until the one before it is brought back.
void push_context(CUcontext context);
void pop_context() noexcept;

// Makes a stream's context current for a scope.
class StreamContextGuard {
 public:
  explicit StreamContextGuard(CUstream stream);
  StreamContextGuard(StreamContextGuard&&) = delete;
  ~StreamContextGuard() { pop_context(); }
};

}  // namespace sumexp::gpu

#define SUMEXP_DRIVER(name) SUMEXP_FUNCTION_IN(::sumexp::gpu::driver(), name)
