#include "tensor/cuda/cublas.hpp"

#include <cublas_v2.h>

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/fail.hpp"
#include "runtime/cuda/capture.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/memory.hpp"

namespace sumexp::gpu {
namespace {

constexpr std::int64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for the largest chips

const SharedLibrary& library() {
  static const SharedLibrary loaded("libcublas.so." + std::to_string(CUBLAS_VER_MAJOR),
                                    "this product needs cuBLAS, which did not load");
  return loaded;
}

#define SUMEXP_CUBLAS(name) SUMEXP_FUNCTION_IN(library(), name)

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::memory : ErrorKind::runtime, "cuBLAS failed while ", doing,
       ": ", SUMEXP_CUBLAS(cublasGetStatusString)(status));
}

// A handle belongs to the context that was current when it was made.
// Destroying one waits for the device, so a thread that ends leaves its handles for the next.
class ThreadHandles {
 public:
  ThreadHandles() = default;
  ThreadHandles(const ThreadHandles&) = delete;
  ThreadHandles& operator=(const ThreadHandles&) = delete;
  ~ThreadHandles() {
    const std::scoped_lock lock(spare().mutex);
    spare().handles.merge(own_);
  }

  cublasHandle_t in(ContextId context) {
    if (const auto found = own_.find(context); found != own_.end()) return found->second;
    const std::scoped_lock lock(spare().mutex);
    if (auto left = spare().handles.extract(context)) return own_.insert(std::move(left)).position->second;
    const RelaxedCapture relaxed;
    cublasHandle_t handle = nullptr;
    check(SUMEXP_CUBLAS(cublasCreate_v2)(&handle), "starting");
    check(SUMEXP_CUBLAS(cublasSetMathMode)(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "starting");
    return own_[context] = handle;
  }

 private:
  struct Spare {
    std::mutex mutex;
    std::multimap<ContextId, cublasHandle_t> handles;
  };

  static Spare& spare() {
    static auto* const all = new Spare;
    return *all;
  }

  std::map<ContextId, cublasHandle_t> own_;
};

cudaDataType type_of(const Buffer& buffer) {
  constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F, CUDA_R_64F};
  return kTypes.at(static_cast<int>(buffer.dtype));
}

}  // namespace

Cublas::Cublas(Device device, const Context& context)
    : workspace_(scratch(kWorkspaceBytes, DType::uint8, device, context)) {
  thread_local ThreadHandles handles;
  cublasHandle_t handle = handles.in(context_of(nullptr));
  check(SUMEXP_CUBLAS(cublasSetStream_v2)(handle, context.stream), "choosing the stream");
  check(SUMEXP_CUBLAS(cublasSetWorkspace_v2)(handle, workspace_.data(), kWorkspaceBytes), "taking its workspace");
  handle_ = handle;
}

// cuBLAS stores by columns, so it is asked for the transposed b times the transposed a.
void Cublas::multiply(const MatmulProblem& problem, void* const* addresses) const {
  const auto& [m, n, k, batch, a, b, out, epilogue] = problem;
  const BlasLayout left = blas_layout(m, k, a.row_stride, a.column_stride).value();
  const BlasLayout right = blas_layout(k, n, b.row_stride, b.column_stride).value();
  const int out_pitch = blas_layout(m, n, out.row_stride, out.column_stride).value().pitch;
  const cublasOperation_t left_op = left.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  const cublasOperation_t right_op = right.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;

  const bool is_double = out.dtype == DType::float64;
  const std::array doubles{epilogue.scale, epilogue.accumulates ? 1.0 : 0.0};
  const std::array floats{static_cast<float>(doubles[0]), static_cast<float>(doubles[1])};
  const auto factor = [&](int i) { return is_double ? static_cast<const void*>(&doubles.at(i)) : &floats.at(i); };
  const cublasComputeType_t sums = is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  auto* const handle = static_cast<cublasHandle_t>(handle_);
  const std::int64_t count = batch.product();

  const RelaxedCapture relaxed;  // the library may load kernels and set itself up
  cublasStatus_t status{};
  if (addresses != nullptr) {
    status = SUMEXP_CUBLAS(cublasGemmBatchedEx_64)(handle, right_op, left_op, n, m, k, factor(0), addresses + count,
                                                   type_of(b), right.pitch, addresses, type_of(a), left.pitch,
                                                   factor(1), addresses + 2 * count, type_of(out), out_pitch, count,
                                                   sums, CUBLAS_GEMM_DEFAULT);
  } else if (count > 1) {
    status = SUMEXP_CUBLAS(cublasGemmStridedBatchedEx_64)(handle, right_op, left_op, n, m, k, factor(0), b.data,
                                                          type_of(b), right.pitch, b.strides[0], a.data, type_of(a),
                                                          left.pitch, a.strides[0], factor(1), out.data, type_of(out),
                                                          out_pitch, out.strides[0], count, sums, CUBLAS_GEMM_DEFAULT);
  } else {
    status = SUMEXP_CUBLAS(cublasGemmEx_64)(handle, right_op, left_op, n, m, k, factor(0), b.data, type_of(b),
                                            right.pitch, a.data, type_of(a), left.pitch, factor(1), out.data,
                                            type_of(out), out_pitch, sums, CUBLAS_GEMM_DEFAULT);
  }
  check(status, "multiplying");
}

}  // namespace sumexp::gpu
