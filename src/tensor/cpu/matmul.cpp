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

enum class Kernel : std::uint8_t { rows, dots, blas, pairs };

constexpr int kMostSkinnyRows = 16;

// The result is cut into tiles, each summed by one thread, a slice of the inner dimension at a time.
struct Tiles {
  Kernel kernel = Kernel::blas;
  DType dtype = DType::float32;   // of the sums
  DType staged = DType::float32;  // of inputs in scratch memory
  int m = 0;
  int n = 0;
  int k = 0;
  // Whether the operand passes through scratch memory, since the kernel cannot take its dtype or layout.
  bool stages_a = false;
  bool stages_b = false;
  bool stages_out = false;
};

// May transpose the problem.
Kernel choose_kernel(MatmulProblem& problem) {
  const bool may_be_ours = problem.epilogue.scale == 1;
  const bool has_tiny_b = problem.n <= kMostSkinnyRows && problem.k <= 64;
  if (may_be_ours && has_tiny_b && problem.n > 1 && problem.b.column_stride == 1) return Kernel::rows;
  if (may_be_ours && std::min(problem.m, problem.n) <= kMostSkinnyRows) {
    if (problem.m > problem.n) problem = problem.transposed();
    const bool has_dense_columns = problem.b.row_stride == 1 && (problem.k >= 16 || problem.n == 1);
    return has_dense_columns ? Kernel::dots : Kernel::rows;
  }
  if (problem.out.column_stride != 1 && problem.out.row_stride == 1) problem = problem.transposed();
  const bool has_pairs = problem.a.dtype == DType::bfloat16 && SUMEXP_FOR_TARGET(pair_multiplier)() != nullptr;
  return has_pairs ? Kernel::pairs : Kernel::blas;
}

int even_part(std::int64_t size, std::int64_t most, std::int64_t multiple = 32) {
  return static_cast<int>(std::min(size, round_up<std::int64_t>(ceil_div(size, ceil_div(size, most)), multiple)));
}

// The time that a product takes, as the bytes that a copy moves in that time.
std::int64_t cost_of(std::int64_t m, std::int64_t n, std::int64_t k, DType dtype) {
  const std::int64_t each_step = m + n + m * n / 8;
  const double elements = static_cast<double>(k) * static_cast<double>(each_step) + static_cast<double>(m * n);
  return static_cast<std::int64_t>(std::min(elements * size_of(dtype) + 512, 1e12));
}

Tiles cut_into_tiles(const MatmulProblem& problem, Kernel kernel) {
  const auto& [m, n, k, batch, a, b, out, epilogue] = problem;
  Tiles tiles{kernel, a.dtype == DType::float64 ? DType::float64 : DType::float32};
  tiles.staged = kernel == Kernel::pairs ? a.dtype : tiles.dtype;
  const bool converts = a.dtype != tiles.dtype;
  tiles.stages_out = out.dtype != tiles.dtype || (out.column_stride != 1 && n > 1);
  if (kernel == Kernel::blas) {
    tiles.stages_a = converts || !blas_layout(m, k, a.row_stride, a.column_stride);
    tiles.stages_b = converts || !blas_layout(k, n, b.row_stride, b.column_stride);
    tiles.stages_out = tiles.stages_out || !blas_layout(m, n, out.row_stride, 1);
    const bool stages = tiles.stages_a || tiles.stages_b || tiles.stages_out;
    tiles.m = even_part(m, stages ? 1024 : 4096);
    tiles.n = even_part(n, stages ? 1024 : 4096);
    tiles.k = even_part(k, stages ? 384 : 1 << 30);
  } else if (kernel == Kernel::pairs) {
    tiles.stages_a = a.column_stride != 1;
    tiles.stages_b = b.column_stride != 1;
    tiles.m = even_part(m, 512);
    tiles.n = even_part(n, 512, kPanelColumns);
    tiles.k = even_part(k, 2048);
  } else {
    tiles.stages_a = converts || (kernel == Kernel::dots && a.column_stride != 1);
    tiles.stages_b = kernel == Kernel::rows && b.column_stride != 1 && n > 1;
    tiles.m = even_part(m, 128);
    tiles.n = even_part(n, tiles.stages_b ? 256 : std::max(8192 / std::max(tiles.m, 4), 32));
    tiles.k = even_part(k, tiles.stages_b ? 64 : 4096);
  }
  // Halving the longer side repeats the least packing.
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

Multiply multiplier_of(Kernel kernel) {
  switch (kernel) {
    case Kernel::rows: return SUMEXP_FOR_TARGET(multiply_by_rows);
    case Kernel::dots: return SUMEXP_FOR_TARGET(multiply_by_dots);
    case Kernel::pairs: return SUMEXP_FOR_TARGET(pair_multiplier)();
    default: return multiply_with_blas;
  }
}

// Multiplies one thread's tiles.
class Worker {
 public:
  Worker(const MatmulProblem& problem, const Tiles& tiles)
      : problem_(problem), tiles_(tiles), multiply_(multiplier_of(tiles.kernel)) {
    const auto bytes = [&](bool is_staged, std::size_t rows, std::size_t columns) {
      return is_staged ? round_up(rows * columns * size_of(tiles.dtype), kCacheLine) : 0;
    };
    const std::size_t a_bytes = bytes(tiles.stages_a, tiles.m, tiles.k);
    const std::size_t b_bytes = bytes(tiles.stages_b, tiles.k, tiles.n);
    const std::size_t out_bytes = bytes(tiles.stages_out, tiles.m, tiles.n);
    const std::size_t panel_bytes = bytes(tiles.kernel == Kernel::pairs, ceil_div(tiles.k, 2), kPanelColumns);
    a_ = thread_scratch(a_bytes + b_bytes + out_bytes + panel_bytes);
    b_ = a_ + a_bytes;
    out_ = b_ + b_bytes;
    panel_ = reinterpret_cast<float*>(out_ + out_bytes);
  }

  void multiply(const Dims& index, std::int64_t row, std::int64_t column) const {
    const auto sheet_of = [&](const MatrixOperand& matrix) {
      return Sheet{matrix, matrix.column_stride, matrix.row_stride}.moved(offset_of(index, matrix.strides));
    };
    const int m = static_cast<int>(std::min<std::int64_t>(tiles_.m, problem_.m - row));
    const int n = static_cast<int>(std::min<std::int64_t>(tiles_.n, problem_.n - column));
    const Sheet out = sheet_of(problem_.out).from(column, row);
    const Sheet sums = tiles_.stages_out ? dense_sheet(out_, tiles_.dtype, {n, m}) : Sheet{out, 1, out.y_stride};
    Epilogue epilogue = problem_.epilogue;
    if (tiles_.stages_out && epilogue.accumulates) copy_sheet(out, sums, {n, m});
    for (std::int64_t first = 0; first < problem_.k; first += tiles_.k) {
      const int k = static_cast<int>(std::min<std::int64_t>(tiles_.k, problem_.k - first));
      const Sheet a = sheet_of(problem_.a).from(first, row);
      const Sheet b = sheet_of(problem_.b).from(column, first);
      multiply_({m, n, k, tiles_.stages_a ? stage(a, {k, m}, a_) : a, tiles_.stages_b ? stage(b, {n, k}, b_) : b, sums,
                 epilogue, panel_});
      epilogue.accumulates = true;
    }
    if (tiles_.stages_out) copy_sheet(sums, out, {n, m});
  }

 private:
  Sheet stage(const Sheet& sheet, Extent extent, std::byte* scratch) const {
    // BLAS takes either order, so it gets the one that costs no transposition.
    if (tiles_.kernel == Kernel::blas && sheet.y_stride == 1 && sheet.x_stride != 1) {
      return stage(sheet.transposed(), {extent.y, extent.x}, scratch).transposed();
    }
    const Sheet staged = dense_sheet(scratch, tiles_.staged, extent);
    copy_sheet(sheet, staged, extent);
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
  const Kernel kernel = choose_kernel(problem);
  const Tiles tiles = cut_into_tiles(problem, kernel);
  static constexpr std::array kNames = {"sums of rows", "dot products", "BLAS", "bfloat16 pairs"};
  if (explains(context, "matmul on cpu: ", problem, ", ", kNames.at(static_cast<int>(tiles.kernel)), " in tiles of ",
               tiles.m, " x ", tiles.n)) {
    return;
  }
  const std::int64_t across = ceil_div<std::int64_t>(problem.n, tiles.n);
  const std::int64_t each = across * ceil_div<std::int64_t>(problem.m, tiles.m);
  const std::int64_t cost = cost_of(tiles.m, tiles.n, problem.k, tiles.dtype);
  parallel_for(each * problem.batch.product(), cost, [&](std::int64_t begin, std::int64_t end) {
    const Worker worker(problem, tiles);
    std::optional<BlasTurn> turn;  // after the worker has allocated, which a fork would block
    if (kernel == Kernel::blas) turn.emplace();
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
