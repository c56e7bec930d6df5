#include <cublas_v2.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>

#include "core/fail.hpp"
#include "core/layout.hpp"
#include "runtime/cuda/capture.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/cuda/memory.hpp"
#include "tensor/cuda/map.hpp"
#include "tensor/cuda/matmul.hpp"

namespace sumexp::gpu {
namespace {

constexpr std::int64_t kWorkspaceBytes = 32 << 20;  // what NVIDIA recommends for the largest chips
constexpr std::int64_t kMostAddresses = 1 << 18;    // of each operand, at a time
constexpr double kLongProduct = 4e9;                // multiply-adds that make a launch's cost negligible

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
  ThreadHandles& operator=(ThreadHandles&&) = delete;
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

// For layouts that BLAS takes, with the result by rows. A batch goes by its one stride, or by the list of addresses.
// cuBLAS stores by columns, so it is asked for the transposed b times the transposed a.
void multiply(cublasHandle_t handle, const MatmulProblem& problem, void* const* addresses = nullptr) {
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

// Copies the distinct matrices of `from` to `to`.
void copy_matrices(const MatrixOperand& from, const MatrixOperand& to, std::int64_t rows, std::int64_t columns,
                   const Dims& batch, Device device, const Context& context) {
  MapProblem copy{{}, {}, batch, {MapOperand{to, to.strides}, MapOperand{from, from.strides}}};
  for (int d = 0; d < batch.size(); ++d) {
    if (from.strides[d] == 0) copy.shape[d] = 1;
  }
  const auto add_dimension = [&](std::int64_t size, std::int64_t MatrixOperand::* stride) {
    copy.shape.push_back(size);
    copy.operands[0].strides.push_back(to.*stride);
    copy.operands[1].strides.push_back(from.*stride);
  };
  add_dimension(rows, &MatrixOperand::row_stride);
  add_dimension(columns, &MatrixOperand::column_stride);
  run_map(canonical_map(copy), device, context);
}

// Points `matrix` at new memory with aligned rows. What was broadcast stays so.
Tensor relocate(MatrixOperand& matrix, std::int64_t rows, std::int64_t columns, const Dims& batch, Device device,
                const Context& context) {
  matrix.column_stride = 1;
  matrix.row_stride = columns < 8 ? columns : round_up<std::int64_t>(columns, 8);
  std::int64_t size = round_up<std::int64_t>(rows * matrix.row_stride, 8);
  for (int d = 0; d < batch.size(); ++d) {
    if (matrix.strides[d] == 0) continue;
    matrix.strides[d] = size;
    size *= batch[d];
  }
  Tensor memory = scratch(size, matrix.dtype, device, context);
  matrix.data = memory.data();
  return memory;
}

bool needs_addresses(const MatmulProblem& problem) {
  return problem.batch.size() > 1 || std::min({problem.a.strides[0], problem.b.strides[0], problem.out.strides[0]}) < 0;
}

// Calls `visitor` with parts of the problem that have at most `length` of one batch dimension.
template <class Visitor>
void for_each_part(const MatmulProblem& problem, int dimension, std::int64_t length, Visitor&& visitor) {
  for (std::int64_t first = 0; first < problem.batch[dimension]; first += length) {
    MatmulProblem part = problem;
    part.batch[dimension] = std::min(length, problem.batch[dimension] - first);
    for (MatrixOperand* matrix : {&part.a, &part.b, &part.out}) {
      matrix->data =
          static_cast<std::byte*>(matrix->data) + first * matrix->strides[dimension] * size_of(matrix->dtype);
    }
    sort_and_merge(part.batch, std::array{&part.out.strides, &part.a.strides, &part.b.strides});
    visitor(part);
  }
}

void multiply_batch(cublasHandle_t handle, const MatmulProblem& problem, Device device, const Context& context) {
  if (!needs_addresses(problem)) return multiply(handle, problem);
  const auto multiply_part = [&](const MatmulProblem& part) { multiply_batch(handle, part, device, context); };
  // The library's best kernels take only strides, so long products go by a loop over the shortest dimension.
  const std::int64_t count = problem.batch.product();
  const auto shortest =
      static_cast<int>(std::min_element(problem.batch.begin(), problem.batch.end()) - problem.batch.begin());
  const std::int64_t results_a_call = count / problem.batch[shortest] * problem.m * problem.n;
  const double work = static_cast<double>(results_a_call) * static_cast<double>(problem.k);
  if (work >= kLongProduct) return for_each_part(problem, shortest, 1, multiply_part);
  if (count > kMostAddresses) {
    const int last = problem.batch.size() - 1;
    return for_each_part(problem, last, std::max<std::int64_t>(kMostAddresses * problem.batch[last] / count, 1),
                         multiply_part);
  }
  const Tensor addresses = scratch(3 * count, DType::int64, device, context);
  list_addresses(problem, static_cast<void**>(addresses.data()), device, context);
  multiply(handle, problem, static_cast<void**>(addresses.data()));
}

}  // namespace

void multiply_with_cublas(const MatmulProblem& given, Device device, const Context& context) {
  const auto out_layout = blas_layout(given.m, given.n, given.out.row_stride, given.out.column_stride);
  const MatmulProblem upright = out_layout && out_layout->is_transposed ? given.transposed() : given;
  MatmulProblem problem = upright;

  // An operand that the library cannot take passes through scratch memory.
  const auto stage = [&](MatrixOperand& matrix, std::int64_t rows, std::int64_t columns, bool is_read) {
    const auto layout = blas_layout(rows, columns, matrix.row_stride, matrix.column_stride);
    std::optional<Tensor> memory;
    // Given a list of addresses, cuBLAS cannot see their alignment, and assumes that of the pitch.
    const int alignment = layout ? std::min(layout->pitch & -layout->pitch, 16 / size_of(matrix.dtype)) : 1;
    if (layout && (!needs_addresses(upright) || matrix.is_aligned(alignment))) return memory;
    const MatrixOperand original = matrix;
    memory = relocate(matrix, rows, columns, problem.batch, device, context);
    if (is_read) copy_matrices(original, matrix, rows, columns, problem.batch, device, context);
    return memory;
  };
  const auto a = stage(problem.a, problem.m, problem.k, true);
  const auto b = stage(problem.b, problem.k, problem.n, true);
  const auto out = stage(problem.out, problem.m, problem.n, problem.epilogue.accumulates);
  const Tensor workspace = scratch(kWorkspaceBytes, DType::uint8, device, context);
  thread_local ThreadHandles handles;
  cublasHandle_t handle = handles.in(context_of(nullptr));
  check(SUMEXP_CUBLAS(cublasSetStream_v2)(handle, context.stream), "choosing the stream");
  check(SUMEXP_CUBLAS(cublasSetWorkspace_v2)(handle, workspace.data(), kWorkspaceBytes), "taking its workspace");
  multiply_batch(handle, problem, device, context);
  if (out) copy_matrices(problem.out, upright.out, problem.m, problem.n, problem.batch, device, context);
}

}  // namespace sumexp::gpu
