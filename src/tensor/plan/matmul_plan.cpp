#include "tensor/plan/matmul_plan.hpp"

#include <algorithm>
#include <bit>
#include <ostream>

#include "core/layout.hpp"
#include "runtime/plan/bits_to_cover.hpp"

namespace sumexp::plan {
namespace {

constexpr int kWarp = 32;
constexpr int kMostSkinnyRows = 8;
constexpr double kMostThreads = 0x1p31;

int lanes_for(std::int64_t items) { return 1 << bits_to_cover(std::min<std::int64_t>(items, kWarp)); }

// Whether lines of `length` along a unit stride, `pitch` apart, can be loaded `width` elements at a time.
bool loads_in_vectors(const MatrixOperand& matrix, std::int64_t length, std::int64_t stride, std::int64_t pitch,
                      int width) {
  return stride == 1 && length % width == 0 && pitch % width == 0 && matrix.is_aligned(width);
}

MatmulPlan plan_for(const MatmulProblem& problem, MatmulStrategy strategy) {
  MatmulPlan plan{strategy};
  plan.arguments.m = static_cast<int>(problem.m);
  plan.arguments.n = static_cast<int>(problem.n);
  plan.arguments.k = static_cast<int>(problem.k);
  plan.arguments.a = kernel_matrix(problem.a, problem.batch);
  plan.arguments.b = kernel_matrix(problem.b, problem.batch);
  plan.arguments.out = kernel_matrix(problem.out, problem.batch);
  return plan;
}

int skinny_rows(std::int64_t m) { return m == 1 ? 1 : m <= 4 ? 4 : kMostSkinnyRows; }

bool fits_rows(const MatmulProblem& problem) {
  const MatrixOperand& b = problem.b;
  return problem.m <= kMostSkinnyRows && loads_in_vectors(b, problem.n, b.column_stride, b.row_stride,
                                                          rows_width(skinny_rows(problem.m), size_of(b.dtype)));
}

MatmulPlan plan_rows(const MatmulProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  MatmulPlan plan = plan_for(problem, MatmulStrategy::rows);
  const int bytes = size_of(problem.b.dtype);
  plan.rows = skinny_rows(problem.m);
  plan.width = rows_width(plan.rows, bytes);
  const std::int64_t vectors = problem.n / plan.width;
  const auto blocks_of = [&](int lanes) { return problem.batch.product() * ceil_div<std::int64_t>(vectors, lanes); };

  // Narrow blocks spread a small product over the chip, down to one sector of each row.
  int lanes = lanes_for(vectors);
  while (lanes * plan.width * bytes > 32 && blocks_of(lanes) < (lanes > 8 ? 4 : 0.7) * limits.multiprocessors)
    lanes /= 2;
  if (hints.lanes > 0) lanes = lanes_for(hints.lanes);
  const bool fills_chip = blocks_of(lanes) >= 4L * limits.multiprocessors;
  const int most_threads = hints.threads > 0 ? std::min(hints.threads, 512) : fills_chip ? 128 : 512;
  const int results = plan.rows * lanes * plan.width;
  const int slice_bytes = (results + kSumPadding) * std::max(bytes, 4);
  const int slices = static_cast<int>(
      std::min<std::int64_t>({ceil_div<std::int64_t>(problem.k, kRowsInFlight), std::max(most_threads / lanes, 1),
                              limits.shared_bytes_per_block / slice_bytes - kWarp / lanes}));
  plan.threads = round_up(slices * lanes, kWarp);
  plan.shared_bytes = plan.threads / lanes * slice_bytes;
  plan.blocks = static_cast<unsigned>(blocks_of(lanes));
  plan.arguments.lane_bits = bits_to_cover(lanes);
  plan.arguments.sharer_bits = bits_to_cover(std::bit_floor<unsigned>(std::clamp(plan.threads / results, 1, kWarp)));
  plan.arguments.across = FastDivisor(ceil_div<std::int64_t>(vectors, lanes));
  return plan;
}

int dots_width(const MatmulProblem& problem) {
  const auto& [m, n, k, batch, a, b, out, epilogue] = problem;
  const int width = kPacketBytes / size_of(a.dtype);
  return loads_in_vectors(a, k, a.column_stride, m == 1 ? 0 : a.row_stride, width) &&
                 loads_in_vectors(b, k, b.row_stride, n == 1 ? 0 : b.column_stride, width)
             ? width
             : 1;
}

MatmulPlan plan_dots(const MatmulProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  MatmulPlan plan = plan_for(problem, MatmulStrategy::dots);
  plan.width = dots_width(problem);
  const std::int64_t steps = problem.k / plan.width;
  const std::int64_t columns = problem.batch.product() * problem.n;
  const std::int64_t chip = std::int64_t{limits.multiprocessors} * limits.threads_per_multiprocessor / 2;
  const bool is_tiny = columns * problem.m * std::min<std::int64_t>(steps, kWarp) <= chip && steps <= 4 * kWarp;
  plan.rows = problem.m == 1 || (hints.rows > 0 ? hints.rows == 1 : is_tiny) ? 1 : 4;
  const std::int64_t down = ceil_div<std::int64_t>(problem.m, plan.rows);
  const std::int64_t groups = columns * down;

  // Several lanes share a dot product where that makes their reads coalesce, or else only to fill the chip.
  const int most_lanes = lanes_for(steps);
  int lanes = problem.b.row_stride == 1 ? lanes_for(ceil_div<std::int64_t>(steps, 4)) : 1;
  while (lanes < most_lanes && groups * lanes * 2 <= chip) lanes *= 2;
  if (hints.lanes > 0) lanes = lanes_for(hints.lanes);
  plan.threads = 128;
  plan.blocks = static_cast<unsigned>(ceil_div<std::int64_t>(groups * lanes, plan.threads));
  plan.arguments.groups = static_cast<std::uint32_t>(groups);
  plan.arguments.lane_bits = bits_to_cover(lanes);
  plan.arguments.across = FastDivisor(problem.n);
  plan.arguments.down = FastDivisor(down);
  return plan;
}

// Where our kernels beat cuBLAS, for a problem with m <= n.
MatmulStrategy fastest(const MatmulProblem& problem) {
  const auto results = static_cast<double>(problem.batch.product() * problem.m * problem.n);
  const auto k = static_cast<double>(problem.k);
  const bool is_too_deep = k > 4096 && k > results;  // the library splits such sums over blocks
  if (is_too_deep) return MatmulStrategy::library;
  // With tensor cores, the library streams skinny halves as fast as memory allows. It is slow on many small matrices.
  const bool is_half = size_of(problem.a.dtype) == 2;
  const bool has_many = problem.batch.product() >= 512;
  const bool has_small_b = has_many && k * static_cast<double>(problem.n) <= 2048;
  if (fits_rows(problem) && problem.n >= 32 && k >= 8 && (!is_half || has_small_b)) return MatmulStrategy::rows;

  const bool is_skinny = problem.m <= kMostSkinnyRows;
  const bool reads_along = dots_width(problem) > 1;
  const double most_work = (reads_along ? (is_skinny ? 8e6 : 2e6) : k <= 512 ? 4e5 : 0) / (is_half ? 2 : 1);
  const bool is_tiny = (problem.n <= 8 && (k <= 512 || (results >= k && !is_half))) || (is_skinny && k <= 8) ||
                       (has_many && static_cast<double>(problem.m * problem.n) * k <= 2048);
  const bool streams_b = reads_along && (is_half ? has_small_b && is_skinny : problem.m <= 4);
  return results * k <= most_work || is_tiny || streams_b ? MatmulStrategy::dots : MatmulStrategy::library;
}

}  // namespace

KernelMatrix kernel_matrix(const MatrixOperand& matrix, const Dims& batch) {
  return {matrix.data, matrix.row_stride, matrix.column_stride, {batch, matrix.strides}};
}

MatmulPlan plan_matmul(const MatmulProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  const bool is_plain =
      problem.epilogue.scale == 1 && !problem.epilogue.accumulates && problem.out.dtype == problem.a.dtype;
  const auto results = static_cast<double>(problem.batch.product() * problem.m * problem.n);
  if (!is_plain || results >= kMostThreads || problem.k >= 1 << 30) return {};
  const MatmulProblem wide = problem.m <= problem.n ? problem : problem.transposed();
  const MatmulStrategy strategy = hints.strategy == PlanHints::Strategy::automatic ? fastest(wide)
                                  : hints.strategy == PlanHints::Strategy::cluster ? MatmulStrategy::library
                                  : hints.strategy == PlanHints::Strategy::split && fits_rows(wide)
                                      ? MatmulStrategy::rows
                                      : MatmulStrategy::dots;
  if (strategy == MatmulStrategy::library) return {};
  if (strategy == MatmulStrategy::rows) return plan_rows(wide, limits, hints);
  // Neighbouring groups write along the columns, which matters where the sums are short.
  return plan_dots(problem.k <= 16 ? problem : wide, limits, hints);
}

std::ostream& operator<<(std::ostream& stream, const MatmulPlan& plan) {
  if (plan.strategy == MatmulStrategy::library) return stream << "cuBLAS";
  return stream << (plan.strategy == MatmulStrategy::dots ? "dot products" : "sums of rows") << ", " << plan.rows
                << " rows a thread, " << (1 << plan.arguments.lane_bits) << " lanes, loads of " << plan.width << ", "
                << plan.blocks << " blocks of " << plan.threads << " threads";
}

}  // namespace sumexp::plan
