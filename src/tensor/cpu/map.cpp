#include "tensor/cpu/map.hpp"

#include <algorithm>
#include <tuple>

#include "core/explain.hpp"
#include "core/index_walk.hpp"
#include "core/layout.hpp"
#include "ops/binary/math.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/threads.hpp"
#include "tensor/cpu/matrix.hpp"

namespace sumexp::host {
namespace {

constexpr int kTileBytes = 16 << 10;

// For the rare arithmetic in Int128, which no dtype holds.
void apply_to_integers(BinaryOp op, const std::array<Matrix, 3>& matrices, Extent extent) {
  const auto load = [](const Matrix& at) {
    const auto value = load_as<std::int64_t>(at.data, at.dtype, 0);
    return at.dtype == DType::uint64 ? Int128{static_cast<std::uint64_t>(value)} : Int128{value};
  };
  ops::visit_binary<Int128>(op, [&]<BinaryOp kOp>() {
    using Result = std::conditional_t<ops::is_comparison(kOp), bool, std::uint64_t>;
    for (int i = 0; i < extent.x * extent.y; ++i) {
      const auto at = [&](int operand) { return matrices[operand].from(i % extent.x, i / extent.x); };
      *static_cast<Result*>(at(0).data) = static_cast<Result>(ops::apply<kOp>(load(at(1)), load(at(2))));
    }
  });
}

// Computes one thread's tiles. Operands that the vector loops cannot take as they lie pass through its scratch.
class Worker {
 public:
  Worker(const MapProblem& problem, Extent largest)
      : problem_(problem),
        dtype_(visit_arithmetic(problem.arithmetic,
                                []<class C>(C) { return dtype_of<std::conditional_t<sizeof(C) <= 8, C, double>>; })),
        keeps_halves_(problem.op && ops::is_arithmetic(*problem.op) && dtype_ == DType::float32 &&
                      problem.operands[0].dtype != dtype_ && problem.operands[1].dtype == problem.operands[0].dtype &&
                      problem.operands[2].dtype == problem.operands[0].dtype),
        tile_bytes_(round_up<std::size_t>(std::size_t{1} * largest.x * largest.y * size_of(dtype_), kCacheLine)),
        scratch_(problem.op ? thread_scratch(3 * tile_bytes_) : nullptr) {}

  void compute(const std::array<Matrix, 3>& matrices, Extent extent) {
    if (!problem_.op) return copy_matrix(matrices[1], matrices[0], extent);
    if (problem_.arithmetic == Arithmetic::int128) return apply_to_integers(*problem_.op, matrices, extent);
    const bool is_short = extent.x < kShortestLine && extent.y > 1;
    const bool repeats_b = matrices[2].x_stride == 0 && (!is_short || matrices[2].y_stride == 0);
    // A line's tail of halves converts slowly.
    const DType dtype =
        keeps_halves_ && (is_short || extent.x >= 256 || extent.x % 16 == 0) ? matrices[0].dtype : dtype_;
    const DType result_dtype = ops::is_comparison(*problem_.op) ? DType::boolean : dtype;
    const bool writes_directly = matrices[0].dtype == result_dtype && matrices[0].has_long_lines(extent);
    const Matrix out = writes_directly ? matrices[0] : dense_matrix(scratch_, result_dtype, extent);
    const Matrix a = input(1, matrices[1], dtype, extent);
    Matrix b = input(2, matrices[2], repeats_b ? dtype_ : dtype,
                     repeats_b ? Extent{1, matrices[2].y_stride == 0 ? 1 : extent.y} : extent);
    if (repeats_b) b = {b, 0, matrices[2].y_stride == 0 ? 0 : b.y_stride};
    SUMEXP_FOR_TARGET(apply_to_matrices)(*problem_.op, problem_.arithmetic, a, b, out,
                                         is_short ? Extent{extent.x * extent.y, 1} : extent);
    if (!writes_directly) copy_matrix(out, matrices[0], extent);
  }

 private:
  Matrix input(int index, const Matrix& matrix, DType dtype, Extent extent) {
    if (matrix.dtype == dtype && matrix.has_long_lines(extent)) return matrix;
    const Matrix staged = dense_matrix(scratch_ + index * tile_bytes_, dtype, extent);
    // A broadcast operand is often the same from one tile to the next.
    if (staged_[index] != std::tuple(matrix.data, dtype, extent)) copy_matrix(matrix, staged, extent);
    staged_[index] = {matrix.data, dtype, extent};
    return staged;
  }

  const MapProblem& problem_;
  DType dtype_;
  bool keeps_halves_;
  std::size_t tile_bytes_;
  std::byte* scratch_;
  std::array<std::tuple<void*, DType, Extent>, 3> staged_{};
};

Extent tile_extent(const MapProblem& problem, bool is_crossed, int widest) {
  const auto cut = [&](int d, int most) { return std::min(most, even_part(problem.shape[d], most, 64)); };
  // A plain transposition needs no scratch memory, and gains from long runs on both sides.
  if (is_crossed && problem.copies_bits() && problem.operands[1].strides[1] == 1 &&
      std::min(problem.shape[0], problem.shape[1]) >= 64) {
    return {cut(0, 128), cut(1, 1024 / widest)};
  }
  // Tiles that pass through no scratch memory need not fit a cache, so they can be fewer.
  const auto is_plain = [&](const MapOperand& operand) {
    return operand.dtype == problem.operands[0].dtype && (operand.strides[0] == 1 || operand.strides[0] == 0);
  };
  const bool is_direct =
      problem.op && problem.shape[0] >= kShortestLine && std::ranges::all_of(problem.operands, is_plain);
  const int elements = (is_direct ? 4 : 1) * kTileBytes / (problem.op ? std::max(widest, 4) : widest);
  const int height = is_crossed ? static_cast<int>(std::min<std::int64_t>(problem.shape[1], 64)) : 1;
  const int x = cut(0, elements / height);
  return {x, static_cast<int>(std::min<std::int64_t>(problem.shape[1], elements / x))};
}

}  // namespace

void run_map(const MapProblem& given, const Context& context) {
  MapProblem problem = given;
  const bool is_crossed = bring_crossing_second(problem);
  if (problem.shape.size() == 1) problem.shape.push_back(1);  // strides beyond a rank are zero
  const Dims& shape = problem.shape;
  int widest = 0;
  for (int i = 0; i < problem.operand_count(); ++i) widest = std::max(widest, size_of(problem.operands[i].dtype));
  const Extent largest = tile_extent(problem, is_crossed, widest);
  if (explains(context, "elementwise on cpu: tiles of ", largest.x, " x ", largest.y)) return;
  const MapOperand& factor = problem.operands[2];
  if (problem.skips_unit_factor && load_as<double>(factor.data, factor.dtype, 0) == 1) return;

  Dims counts = shape;
  counts[0] = ceil_div<std::int64_t>(shape[0], largest.x);
  counts[1] = ceil_div<std::int64_t>(shape[1], largest.y);
  const std::int64_t tile_bytes = std::int64_t{2} * largest.x * largest.y * widest;
  parallel_for(counts.product(), tile_bytes, [&](std::int64_t begin, std::int64_t end) {
    Worker worker(problem, largest);
    for_each_index(counts, begin, end, [&](const Dims& index) {
      const std::int64_t x = index[0] * largest.x;
      const std::int64_t y = index[1] * largest.y;
      std::array<Matrix, 3> matrices{};
      for (int i = 0; i < problem.operand_count(); ++i) {
        const MapOperand& operand = problem.operands[i];
        matrices[i] = Matrix{operand, operand.strides[0], operand.strides[1]}.from(x, y).moved(
            offset_of(index, operand.strides, 2));
      }
      worker.compute(matrices, {static_cast<int>(std::min<std::int64_t>(largest.x, shape[0] - x)),
                                static_cast<int>(std::min<std::int64_t>(largest.y, shape[1] - y))});
    });
  });
}

}  // namespace sumexp::host
