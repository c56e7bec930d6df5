#include "tensor/plan/map_plan.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <ostream>

#include "core/layout.hpp"
#include "ops/binary/math.hpp"
#include "runtime/plan/bits_to_cover.hpp"

namespace sumexp::plan {
namespace {

constexpr int kWarp = 32;
constexpr std::int64_t kMostElements = std::int64_t{1} << 30;

int arithmetic_bytes(Arithmetic arithmetic) {
  return visit_arithmetic(arithmetic, [](auto value) { return static_cast<int>(sizeof(value)); });
}

int threads_from(const PlanHints& hints, int usual, int most) {
  return hints.threads > 0 ? std::clamp(1 << bits_to_cover(hints.threads), kWarp, most) : usual;
}

KernelOperand kernel_operand(const MapProblem& problem, const MapOperand& operand, int first_dimension) {
  KernelOperand result{operand, Access::element, 0, 0, {problem.shape, operand.strides, first_dimension}, {}};
  if (!operand.is_number) return result;
  result.access = Access::number;
  visit_arithmetic(problem.arithmetic, [&]<class C>(C value) {
    visit(operand.dtype, [&]<class T>(T stored) {
      std::memcpy(&stored, operand.data, sizeof(T));
      if constexpr (ops::kReadsAs<C, T>) value = convert<C>(stored);
    });
    std::memcpy(result.number, &value, sizeof(C));
  });
  return result;
}

Access vector_access(const MapOperand& operand, const Indexer<std::int32_t>& indexer, int width) {
  if (indexer.step_count > 0 && indexer.steps[0].size.divisor() % width != 0) return Access::element;
  if (indexer.stride == 0) return Access::repeat;
  const bool stays_aligned = std::all_of(indexer.steps, indexer.steps + indexer.step_count,
                                         [&](const auto& step) { return step.jump % width == 0; });
  return indexer.stride == 1 && stays_aligned && operand.is_aligned(width) ? Access::vector : Access::element;
}

void plan_vectors(const MapProblem& problem, const PlanHints& hints, MapPlan& plan) {
  plan.width = kPacketBytes / plan.element_bytes;
  plan.threads = threads_from(hints, 128, 256);
  plan.blocks = ceil_div<unsigned>(plan.arguments.count, plan.threads * plan.width * kVectorsPerThread);

  // A result that cannot be written in vectors is written by neighbouring threads, so that the writes still coalesce.
  bool in_vectors = true;
  for (int i = 0; i < problem.operand_count(); ++i) {
    KernelOperand& operand = plan.arguments.operands[i] = kernel_operand(problem, problem.operands[i], 0);
    if (in_vectors && operand.access != Access::number)
      operand.access = vector_access(problem.operands[i], operand.indexer, plan.width);
    if (i == 0 && operand.access != Access::vector) {
      operand.access = Access::element;
      in_vectors = false;
    }
  }
  plan.arguments.thread_step = in_vectors ? plan.width : 1;
  plan.arguments.element_step = in_vectors ? 1 : plan.threads;
}

bool fits_squares(const MapProblem& problem, int width) {
  if (!problem.copies_bits()) return false;
  for (int i = 0; i < 2; ++i) {  // the result is dense along the first dimension, and the input along the second
    const MapOperand& operand = problem.operands[i];
    if (problem.shape[i] % width != 0 || problem.shape[i] < 2 * width || !operand.is_aligned(width)) return false;
    for (int d = 0; d < problem.shape.size(); ++d) {
      if (d == i ? operand.strides[d] != 1 : operand.strides[d] % width != 0) return false;
    }
  }
  return true;
}

// Cuts the first two dimensions, in units of `plan.width`, into tiles of at most 2^`bits` units.
void cut_into_tiles(const MapProblem& problem, int bits, int x_bits, MapPlan& plan) {
  const std::int64_t x = problem.shape[0] / plan.width;
  const std::int64_t y = problem.shape[1] / plan.width;
  const int y_bits = std::min(bits - std::min({x_bits, bits, bits_to_cover(x)}), bits_to_cover(y));
  x_bits = std::min(bits - y_bits, bits_to_cover(x));

  MapArguments& arguments = plan.arguments;
  arguments.extent = {static_cast<std::uint32_t>(x), static_cast<std::uint32_t>(y)};
  arguments.tile_bits = {static_cast<std::uint32_t>(x_bits), static_cast<std::uint32_t>(y_bits)};
  arguments.tiles_x = FastDivisor(ceil_div(x, std::int64_t{1} << x_bits));
  arguments.tiles_y = FastDivisor(ceil_div(y, std::int64_t{1} << y_bits));
  const auto others = static_cast<unsigned>(arguments.count / (problem.shape[0] * problem.shape[1]));
  plan.blocks = arguments.tiles_x.divisor() * arguments.tiles_y.divisor() * others;
  plan.threads = 1 << (x_bits + y_bits);
  for (int i = 0; i < problem.operand_count(); ++i) {
    const MapOperand& given = problem.operands[i];
    KernelOperand& operand = arguments.operands[i] = kernel_operand(problem, given, 2);
    operand.x_stride = static_cast<std::int32_t>(given.strides[0]);
    operand.y_stride = static_cast<std::int32_t>(given.strides[1]);
    if (i > 0 && crossing_dimension(problem, given) == 1) operand.access = Access::across;
  }
}

// Whether a transposing problem is better off without tiles.
bool gathers_well(const MapProblem& crossed, int element_bytes) {
  const std::int64_t x = crossed.shape[0];
  const std::int64_t y = crossed.shape[1];
  const bool has_few_streams = x <= 8;  // so a warp uses all of each sector that it loads
  const bool has_tiny_tiles = x * y < 128;
  const bool rereads_little = element_bytes == 2 && y <= 4 && x * y <= 4 << 20;  // a few times, from the cache
  return has_few_streams || has_tiny_tiles || rereads_little;
}

void plan_squares(const MapProblem& problem, const PlanHints& hints, MapPlan& plan) {
  plan.strategy = MapStrategy::squares;
  plan.element_bytes = size_of(problem.operands[0].dtype);
  cut_into_tiles(problem, bits_to_cover(threads_from(hints, 256, 256)),
                 hints.lanes > 0 ? bits_to_cover(hints.lanes) : 4, plan);
}

void plan_tiles(const MapProblem& problem, const PlanHints& hints, MapPlan& plan) {
  plan.strategy = MapStrategy::tiles;
  plan.width = 1;
  const int bytes = arithmetic_bytes(problem.arithmetic);
  const int threads = threads_from(hints, bytes > 8 || plan.element_bytes == 2 || problem.shape[1] <= 8 ? 128 : 256,
                                   bytes > 8 ? 128 : 256);
  const int each = tile_elements_per_thread(plan.element_bytes);
  cut_into_tiles(problem, bits_to_cover(std::int64_t{threads} * each), hints.lanes > 0 ? bits_to_cover(hints.lanes) : 6,
                 plan);
  plan.threads /= each;
  const Point bits = plan.arguments.tile_bits;
  plan.shared_bytes = ((1 << bits.x) + 1) * (1 << bits.y) * bytes;
}

}  // namespace

void for_each_part(const MapProblem& problem, const std::function<void(const MapProblem&)>& visitor) {
  int widest = 0;
  std::int64_t widest_reach = 0;
  bool fits = problem.shape.product() <= kMostElements;
  for (int i = 0; i < problem.operand_count(); ++i) {
    std::int64_t total = 0;
    for (int d = 0; d < problem.shape.size(); ++d) {
      const std::int64_t reach = (problem.shape[d] - 1) * std::abs(problem.operands[i].strides[d]);
      total += reach;
      if (reach > widest_reach) widest = d;
      widest_reach = std::max(widest_reach, reach);
    }
    fits = fits && total < 2 * kMostElements;
  }
  if (fits) return visitor(problem);

  const std::int64_t first = std::int64_t{1} << (bits_to_cover(problem.shape[widest]) - 1);  // keeps the alignment
  MapProblem part = problem;
  part.shape[widest] = first;
  for_each_part(part, visitor);
  part.shape[widest] = problem.shape[widest] - first;
  for (MapOperand& operand : std::span(part.operands.data(), part.operand_count())) {
    operand.data = static_cast<std::byte*>(operand.data) + first * operand.strides[widest] * size_of(operand.dtype);
  }
  for_each_part(part, visitor);
}

MapPlan plan_map(const MapProblem& problem, const PlanHints& hints) {
  MapPlan plan{};
  plan.arguments.is_binary = problem.op.has_value();
  plan.element_bytes = arithmetic_bytes(problem.arithmetic) > 4 ? 8 : 2;
  for (int i = 0; i < problem.operand_count(); ++i) {
    plan.element_bytes = std::max(plan.element_bytes, size_of(problem.operands[i].dtype));
  }
  plan.arguments.op = problem.op.value_or(BinaryOp::add);
  plan.arguments.count = static_cast<std::uint32_t>(problem.shape.product());

  MapProblem crossed = problem;
  if (bring_crossing_second(crossed) && !gathers_well(crossed, plan.element_bytes)) {
    plan.width = square_side(size_of(crossed.operands[0].dtype));
    (fits_squares(crossed, plan.width) ? plan_squares : plan_tiles)(crossed, hints, plan);
  } else {
    plan_vectors(problem, hints, plan);
  }
  return plan;
}

std::ostream& operator<<(std::ostream& stream, const MapPlan& plan) {
  const Point bits = plan.arguments.tile_bits;
  if (plan.strategy < MapStrategy::tiles) {
    stream << "vectors of " << plan.width;
  } else {
    stream << "tiles of " << (plan.width << bits.x) << " x " << (plan.width << bits.y)
           << (plan.strategy == MapStrategy::tiles ? " through shared memory" : " through registers");
  }
  return stream << ", " << plan.blocks << " blocks of " << plan.threads << " threads";
}

}  // namespace sumexp::plan
