#include "tensor/cpu/matmul.hpp"

#include <algorithm>

#include "core/explain.hpp"
#include "core/index_walk.hpp"
#include "core/layout.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/threads.hpp"
#include "tensor/cpu/products.hpp"

namespace sumexp::host {
namespace {

enum class Strategy : std::uint8_t { rows, dots, blas, pairs };

constexpr int kMostSkinnyRows = 16;

// The result is cut into tiles, each summed by one thread, a slice of the inner dimension at a time.
struct Tiles {
  Strategy strategy = Strategy::blas;
  DType dtype = DType::float32;   // of the sums
  DType staged = DType::float32;  // of inputs in scratch memory
  int m = 0;
  int n = 0;
  int k = 0;
  // Whether the operand passes through scratch memory, since the strategy cannot take its dtype or layout.
  bool stages_a = false;
  bool stages_b = false;
  bool stages_out = false;
};

// May transpose the problem.
Strategy choose_strategy(MatmulProblem& problem) {
  const bool may_be_ours = problem.epilogue.scale == 1;
  const bool has_tiny_b = problem.n <= kMostSkinnyRows && problem.k <= 64;
  if (may_be_ours && has_tiny_b && problem.n > 1 && problem.b.column_stride == 1) return Strategy::rows;
  if (may_be_ours && std::min(problem.m, problem.n) <= kMostSkinnyRows) {
    if (problem.m > problem.n) problem = problem.transposed();
    const bool has_dense_columns = problem.b.row_stride == 1 && (problem.k >= 16 || problem.n == 1);
    return has_dense_columns ? Strategy::dots : Strategy::rows;
  }
  if (problem.out.column_stride != 1 && problem.out.row_stride == 1) problem = problem.transposed();
  const bool has_pairs = problem.a.dtype == DType::bfloat16 && SUMEXP_FOR_TARGET(pair_multiplier)() != nullptr;
  return has_pairs ? Strategy::pairs : Strategy::blas;
}

// A product's time, in the unit of parallel_for: the bytes that a copy moves meanwhile.
std::int64_t cost_of(std::int64_t m, std::int64_t n, std::int64_t k, DType dtype) {
  const std::int64_t each_step = m + n + m * n / 8;
  const double elements = static_cast<double>(k) * static_cast<double>(each_step) + static_cast<double>(m * n);
  return static_cast<std::int64_t>(std::min(elements * size_of(dtype) + 512, 1e12));
}

Tiles cut_into_tiles(const MatmulProblem& problem, Strategy strategy) {
  const auto& [m, n, k, batch, a, b, out, epilogue] = problem;
  Tiles tiles{strategy, a.dtype == DType::float64 ? DType::float64 : DType::float32};
  tiles.staged = strategy == Strategy::pairs ? a.dtype : tiles.dtype;
  const bool converts = a.dtype != tiles.dtype;
  tiles.stages_out = out.dtype != tiles.dtype || (out.column_stride != 1 && n > 1);
  if (strategy == Strategy::blas) {
    tiles.stages_a = converts || !blas_layout(m, k, a.row_stride, a.column_stride);
    tiles.stages_b = converts || !blas_layout(k, n, b.row_stride, b.column_stride);
    tiles.stages_out = tiles.stages_out || !blas_layout(m, n, out.row_stride, 1);
    const bool stages = tiles.stages_a || tiles.stages_b || tiles.stages_out;
    tiles.m = even_part(m, stages ? 1024 : 4096);
    tiles.n = even_part(n, stages ? 1024 : 4096);
    tiles.k = even_part(k, stages ? 384 : 1 << 30);
  } else if (strategy == Strategy::pairs) {
    tiles.stages_a = a.column_stride != 1;
    tiles.stages_b = b.column_stride != 1;
    tiles.m = even_part(m, 512);
    tiles.n = even_part(n, 512, kPanelColumns);
    tiles.k = even_part(k, 2048);
  } else {
    tiles.stages_a = converts || (strategy == Strategy::dots && a.column_stride != 1);
    tiles.stages_b = strategy == Strategy::rows && b.column_stride != 1 && n > 1;
    tiles.m = even_part(m, 128);
    tiles.n = even_part(n, tiles.stages_b ? 256 : std::max(8192 / std::max(tiles.m, 4), 32));
    tiles.k = even_part(k, tiles.stages_b ? 64 : 4096);
  }
  // Shrinks tiles until the threads get equal work. Cutting the longer side makes BLAS repeat the least packing.
  const int threads = threads_for(cost_of(m, n, k, tiles.dtype) * std::min<std::int64_t>(batch.product(), 1 << 20));
  const auto count = [&] {
    return batch.product() * ceil_div<std::int64_t>(m, tiles.m) * ceil_div<std::int64_t>(n, tiles.n);
  };
  while (count() < 4L * threads && count() % threads != 0 && std::max(tiles.m, tiles.n) > 32) {
    const bool cuts_rows = tiles.m > tiles.n;
    int& side = cuts_rows ? tiles.m : tiles.n;
    side = even_part(cuts_rows ? m : n, (side - 1) / 32 * 32);
  }
  return tiles;
}

Multiply multiplier_of(Strategy strategy) {
  switch (strategy) {
    case Strategy::rows: return SUMEXP_FOR_TARGET(multiply_by_rows);
    case Strategy::dots: return SUMEXP_FOR_TARGET(multiply_by_dots);
    case Strategy::pairs: return SUMEXP_FOR_TARGET(pair_multiplier)();
    default: return multiply_with_blas;
  }
}

// Multiplies one thread's tiles.
class Worker {
 public:
  Worker(const MatmulProblem& problem, const Tiles& tiles)
      : problem_(problem), tiles_(tiles), multiply_(multiplier_of(tiles.strategy)) {
    const auto bytes = [&](bool is_staged, std::size_t rows, std::size_t columns) {
      return is_staged ? round_up(rows * columns * size_of(tiles.dtype), kCacheLine) : 0;
    };
    const std::size_t a_bytes = bytes(tiles.stages_a, tiles.m, tiles.k);
    const std::size_t b_bytes = bytes(tiles.stages_b, tiles.k, tiles.n);
    const std::size_t out_bytes = bytes(tiles.stages_out, tiles.m, tiles.n);
    const std::size_t panel_bytes = bytes(tiles.strategy == Strategy::pairs, ceil_div(tiles.k, 2), kPanelColumns);
    a_ = thread_scratch(a_bytes + b_bytes + out_bytes + panel_bytes);
    b_ = a_ + a_bytes;
    out_ = b_ + b_bytes;
    panel_ = reinterpret_cast<float*>(out_ + out_bytes);
  }

  void multiply(const Dims& index, std::int64_t row, std::int64_t column) const {
    const auto matrix_of = [&](const MatrixOperand& operand) {
      return Matrix{operand, operand.column_stride, operand.row_stride}.moved(offset_of(index, operand.strides));
    };
    const int m = static_cast<int>(std::min<std::int64_t>(tiles_.m, problem_.m - row));
    const int n = static_cast<int>(std::min<std::int64_t>(tiles_.n, problem_.n - column));
    const Matrix out = matrix_of(problem_.out).from(column, row);
    const Matrix sums = tiles_.stages_out ? dense_matrix(out_, tiles_.dtype, {n, m}) : Matrix{out, 1, out.y_stride};
    Epilogue epilogue = problem_.epilogue;
    if (tiles_.stages_out && epilogue.accumulates) copy_matrix(out, sums, {n, m});
    for (std::int64_t first = 0; first < problem_.k; first += tiles_.k) {
      const int k = static_cast<int>(std::min<std::int64_t>(tiles_.k, problem_.k - first));
      const Matrix a = matrix_of(problem_.a).from(first, row);
      const Matrix b = matrix_of(problem_.b).from(column, first);
      multiply_({m, n, k, tiles_.stages_a ? stage(a, {k, m}, a_) : a, tiles_.stages_b ? stage(b, {n, k}, b_) : b, sums,
                 epilogue, panel_});
      epilogue.accumulates = true;
    }
    if (tiles_.stages_out) copy_matrix(sums, out, {n, m});
  }

 private:
  Matrix stage(const Matrix& matrix, Extent extent, std::byte* scratch) const {
    // BLAS takes either order, so it gets the one that costs no transposition.
    if (tiles_.strategy == Strategy::blas && matrix.y_stride == 1 && matrix.x_stride != 1) {
      return stage(matrix.transposed(), {extent.y, extent.x}, scratch).transposed();
    }
    const Matrix staged = dense_matrix(scratch, tiles_.staged, extent);
    copy_matrix(matrix, staged, extent);
    return staged;
  }

  const MatmulProblem& problem_;
  const Tiles& tiles_;
  Multiply multiply_;
  std::byte* a_;
  std::byte* b_;
  std::byte* out_;
  float* panel_;
};

}  // namespace

void run_matmul(const MatmulProblem& given, const Context& context) {
  MatmulProblem problem = given;
  const Strategy strategy = choose_strategy(problem);
  const Tiles tiles = cut_into_tiles(problem, strategy);
  static constexpr std::array kNames = {"sums of rows", "dot products", "BLAS", "bfloat16 pairs"};
  if (explains(context, "matmul on cpu: ", problem, ", ", kNames.at(static_cast<int>(tiles.strategy)), " in tiles of ",
               tiles.m, " x ", tiles.n)) {
    return;
  }
  const std::int64_t across = ceil_div<std::int64_t>(problem.n, tiles.n);
  const std::int64_t each = across * ceil_div<std::int64_t>(problem.m, tiles.m);
  const std::int64_t cost = cost_of(tiles.m, tiles.n, problem.k, tiles.dtype);
  parallel_for(each * problem.batch.product(), cost, [&](std::int64_t begin, std::int64_t end) {
    const Worker worker(problem, tiles);
    std::optional<BlasTurn> turn;  // after the worker has allocated, which a fork would block
    if (strategy == Strategy::blas) turn.emplace();
    std::int64_t first = begin / each * each;
    for_each_index(problem.batch, begin / each, ceil_div(end, each), [&](const Dims& index) {
      for (std::int64_t tile = std::max<std::int64_t>(begin - first, 0); tile < std::min(each, end - first); ++tile) {
        worker.multiply(index, tile / across * tiles.m, tile % across * tiles.n);
      }
      first += each;
    });
  });
}

}  // namespace sumexp::host
