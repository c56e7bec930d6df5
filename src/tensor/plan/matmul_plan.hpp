#pragma once

#include <iosfwd>

#include "runtime/plan/device_limits.hpp"
#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"
#include "tensor/plan/indexer.hpp"

namespace sumexp::plan {

enum class MatmulStrategy : std::uint8_t {
  library,
  dots,  // for tiny matrices of any strides: a few lanes share each dot product
  rows,  // for a few rows of a: threads add up multiples of b's contiguous rows, each over a slice of them
};

inline constexpr int kRowsInFlight = 4;  // of b, for each thread
inline constexpr int kSumPadding = 8;    // between slices in shared memory, which spreads them over the banks

struct KernelMatrix {
  void* data;
  std::int64_t row_stride;
  std::int64_t column_stride;
  Indexer<std::int64_t> batch;
};

// A kernel's argument.
struct MatmulArguments {
  int m;
  int n;
  int k;
  std::uint32_t groups;       // dots: how many there are to compute, each of some rows
  std::uint32_t lane_bits;    // threads along the inner dimension for dots, and along the columns for rows
  std::uint32_t sharer_bits;  // rows: threads that add up the slices of one result
  FastDivisor across;         // groups or blocks along the columns
  FastDivisor down;
  KernelMatrix a;
  KernelMatrix b;
  KernelMatrix out;
};

struct MatmulPlan {
  MatmulStrategy strategy = MatmulStrategy::library;
  int rows = 1;   // a thread
  int width = 1;  // of a load, in elements
  unsigned blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  MatmulArguments arguments{};
};

constexpr int rows_width(int rows, int element_bytes) {
  return element_bytes == 2 && rows == 8 ? 4 : kPacketBytes / element_bytes;
}

// The strategy hint `block` asks for dots, `split` for rows, and `cluster` for the library.
MatmulPlan plan_matmul(const MatmulProblem& problem, const DeviceLimits& limits, const PlanHints& hints);

KernelMatrix kernel_matrix(const MatrixOperand& matrix, const Dims& batch);

std::ostream& operator<<(std::ostream& stream, const MatmulPlan& plan);

}  // namespace sumexp::plan
