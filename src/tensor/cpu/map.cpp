#include "tensor/cpu/map.hpp"

#include <algorithm>
#include <tuple>

#include "core/explain.hpp"
#include "core/index_walk.hpp"
#include "core/layout.hpp"
#include "ops/binary/math.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/threads.hpp"
#include "tensor/cpu/sheet.hpp"

namespace sumexp::host {
namespace {

constexpr int kSheetBytes = 16 << 10;
constexpr int kShortestLine = 32;  // shorter ones are gathered, and computed as one

// For the rare arithmetic in Int128, which no dtype holds.
void apply_to_integers(BinaryOp op, const std::array<Sheet, 3>& sheets, Extent extent) {
  const auto load = [](const Sheet& at) {
    const auto value = load_as<std::int64_t>(at.data, at.dtype, 0);
    return at.dtype == DType::uint64 ? Int128{static_cast<std::uint64_t>(value)} : Int128{value};
  };
  ops::visit_binary<Int128>(op, [&]<BinaryOp kOp>() {
    using Result = std::conditional_t<ops::is_comparison(kOp), bool, std::uint64_t>;
    for (int i = 0; i < extent.x * extent.y; ++i) {
      const auto at = [&](int operand) { return sheets[operand].from(i % extent.x, i / extent.x); };
      *static_cast<Result*>(at(0).data) = static_cast<Result>(ops::apply<kOp>(load(at(1)), load(at(2))));
    }
  });
}

// Computes one thread's sheets. Operands that the vector loops cannot take as they lie pass through its scratch.
class Worker {
 public:
  Worker(const MapProblem& problem, Extent largest)
      : problem_(problem),
        dtype_(visit_arithmetic(problem.arithmetic,
                                []<class C>(C) { return dtype_of<std::conditional_t<sizeof(C) <= 8, C, double>>; })),
        keeps_halves_(problem.op && ops::is_arithmetic(*problem.op) && dtype_ == DType::float32 &&
                      problem.operands[0].dtype != dtype_ && problem.operands[1].dtype == problem.operands[0].dtype &&
                      problem.operands[2].dtype == problem.operands[0].dtype),
        sheet_bytes_(round_up<std::size_t>(std::size_t{1} * largest.x * largest.y * size_of(dtype_), kCacheLine)),
        scratch_(problem.op ? thread_scratch(3 * sheet_bytes_) : nullptr) {}

  void compute(const std::array<Sheet, 3>& sheets, Extent extent) {
    if (!problem_.op) return copy_sheet(sheets[1], sheets[0], extent);
    if (problem_.arithmetic == Arithmetic::int128) return apply_to_integers(*problem_.op, sheets, extent);
    const bool is_short = extent.x < kShortestLine && extent.y > 1;
    const bool repeats_b = sheets[2].x_stride == 0 && (!is_short || sheets[2].y_stride == 0);
    // A line's tail of halves converts slowly.
    const DType dtype = keeps_halves_ && (is_short || extent.x >= 256 || extent.x % 16 == 0) ? sheets[0].dtype : dtype_;
    const DType result_dtype = ops::is_comparison(*problem_.op) ? DType::boolean : dtype;
    const bool writes_directly = is_usable(sheets[0], result_dtype, extent);
    const Sheet out = writes_directly ? sheets[0] : dense_sheet(scratch_, result_dtype, extent);
    const Sheet a = input(1, sheets[1], dtype, extent);
    Sheet b = input(2, sheets[2], repeats_b ? dtype_ : dtype,
                    repeats_b ? Extent{1, sheets[2].y_stride == 0 ? 1 : extent.y} : extent);
    if (repeats_b) b = {b, 0, sheets[2].y_stride == 0 ? 0 : b.y_stride};
    SUMEXP_FOR_TARGET(apply_to_sheets)(*problem_.op, problem_.arithmetic, a, b, out,
                                       is_short ? Extent{extent.x * extent.y, 1} : extent);
    if (!writes_directly) copy_sheet(out, sheets[0], extent);
  }

 private:
  static bool is_usable(const Sheet& sheet, DType dtype, Extent extent) {
    return sheet.dtype == dtype && sheet.x_stride == 1 &&
           (extent.x >= kShortestLine || extent.y == 1 || sheet.y_stride == extent.x);
  }

  Sheet input(int index, const Sheet& sheet, DType dtype, Extent extent) {
    if (is_usable(sheet, dtype, extent)) return sheet;
    const Sheet staged = dense_sheet(scratch_ + index * sheet_bytes_, dtype, extent);
    // A broadcast operand is often the same from one sheet to the next.
    if (staged_[index] != std::tuple(sheet.data, dtype, extent)) copy_sheet(sheet, staged, extent);
    staged_[index] = {sheet.data, dtype, extent};
    return staged;
  }

  const MapProblem& problem_;
  DType dtype_;
  bool keeps_halves_;
  std::size_t sheet_bytes_;
  std::byte* scratch_;
  std::array<std::tuple<void*, DType, Extent>, 3> staged_{};
};

// Cuts a size into equal parts of at most `most`, where that keeps vectors whole.
int even_part(std::int64_t size, int most) {
  if (size <= most) return static_cast<int>(size);
  return std::min(most, round_up(static_cast<int>(ceil_div(size, ceil_div<std::int64_t>(size, most))), 64));
}

Extent sheet_extent(const MapProblem& problem, bool is_crossed, int widest) {
  // A plain transposition needs no scratch memory, and gains from long runs on both sides.
  if (is_crossed && problem.copies_bits() && problem.operands[1].strides[1] == 1 &&
      std::min(problem.shape[0], problem.shape[1]) >= 64) {
    return {even_part(problem.shape[0], 128), even_part(problem.shape[1], 1024 / widest)};
  }
  // Sheets that pass through no scratch memory need not fit a cache, so they can be fewer.
  const auto is_plain = [&](const MapOperand& operand) {
    return operand.dtype == problem.operands[0].dtype && (operand.strides[0] == 1 || operand.strides[0] == 0);
  };
  const bool is_direct =
      problem.op && problem.shape[0] >= kShortestLine && std::ranges::all_of(problem.operands, is_plain);
  const int elements = (is_direct ? 4 : 1) * kSheetBytes / (problem.op ? std::max(widest, 4) : widest);
  const int height = is_crossed ? static_cast<int>(std::min<std::int64_t>(problem.shape[1], 64)) : 1;
  const int x = even_part(problem.shape[0], elements / height);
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
  const Extent largest = sheet_extent(problem, is_crossed, widest);
  if (explains(context, "elementwise on cpu: tiles of ", largest.x, " x ", largest.y)) return;
  const MapOperand& factor = problem.operands[2];
  if (problem.skips_unit_factor && load_as<double>(factor.data, factor.dtype, 0) == 1) return;

  Dims counts = shape;
  counts[0] = ceil_div<std::int64_t>(shape[0], largest.x);
  counts[1] = ceil_div<std::int64_t>(shape[1], largest.y);
  const std::int64_t sheet_bytes = std::int64_t{2} * largest.x * largest.y * widest;
  parallel_for(counts.product(), sheet_bytes, [&](std::int64_t begin, std::int64_t end) {
    Worker worker(problem, largest);
    for_each_index(counts, begin, end, [&](const Dims& index) {
      const std::int64_t x = index[0] * largest.x;
      const std::int64_t y = index[1] * largest.y;
      std::array<Sheet, 3> sheets{};
      for (int i = 0; i < problem.operand_count(); ++i) {
        const MapOperand& operand = problem.operands[i];
        sheets[i] = Sheet{operand, operand.strides[0], operand.strides[1]}.from(x, y).moved(
            offset_of(index, operand.strides, 2));
      }
      worker.compute(sheets, {static_cast<int>(std::min<std::int64_t>(largest.x, shape[0] - x)),
                              static_cast<int>(std::min<std::int64_t>(largest.y, shape[1] - y))});
    });
  });
}

}  // namespace sumexp::host
