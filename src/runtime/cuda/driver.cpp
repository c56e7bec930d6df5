#include "runtime/cuda/driver.hpp"

#include "runtime/plan/compatibility.hpp"

namespace sumexp::gpu {
namespace {

const SharedLibrary& library() {
  static const SharedLibrary loaded("libcuda.so.1", "no NVIDIA driver was found");
  return loaded;
}

CUcontext handle_of_context(CUstream stream) {
  CUcontext context = nullptr;
  check(SUMEXP_DRIVER(cuStreamGetCtx)(stream, &context), "inspecting the stream");
  return context;
}

}  // namespace

const SharedLibrary& driver() {
  static const SharedLibrary& started = []() -> const SharedLibrary& {
    if (const auto obstacle = plan::driver_obstacle(driver_version(), CUDA_VERSION))
      fail(ErrorKind::runtime, *obstacle);
    check(SUMEXP_FUNCTION_IN(library(), cuInit)(0), "starting the driver");
    return library();
  }();
  return started;
}

int driver_version() {
  int version = 0;
  check(SUMEXP_FUNCTION_IN(library(), cuDriverGetVersion)(&version), "asking for the driver's version");
  return version;
}

void check(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  SUMEXP_FUNCTION_IN(library(), cuGetErrorString)(status, &text);
  fail(status == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::memory : ErrorKind::runtime, "CUDA failed while ", doing, ": ",
       text != nullptr ? text : "error " + std::to_string(status));
}

ContextId context_of(CUstream stream) {
  unsigned long long id = 0;
  check(SUMEXP_DRIVER(cuCtxGetId)(handle_of_context(stream), &id), "inspecting the stream");
  return ContextId{id};
}

CUgreenCtx green_context_of(CUstream stream) {
  constexpr int kFirstWithGreenContexts = 12040;
  if (driver_version() < kFirstWithGreenContexts) return nullptr;
  CUgreenCtx green = nullptr;
  check(SUMEXP_DRIVER(cuStreamGetGreenCtx)(stream, &green), "inspecting the stream");
  return green;
}

void push_context(CUcontext context) { check(SUMEXP_DRIVER(cuCtxPushCurrent)(context), "selecting a context"); }

// NOLINTNEXTLINE(bugprone-exception-escape): the push has loaded the driver
void pop_context() noexcept {
  CUcontext popped = nullptr;
  SUMEXP_DRIVER(cuCtxPopCurrent)(&popped);
}

StreamContextGuard::StreamContextGuard(CUstream stream) { push_context(handle_of_context(stream)); }

}  // namespace sumexp::gpu
