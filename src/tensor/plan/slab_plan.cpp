#include "tensor/plan/slab_plan.hpp"

#include <algorithm>
#include <ostream>

#include "core/layout.hpp"

namespace sumexp::plan {
namespace {

bool writes_whole_sectors(const MapProblem& problem) {
  return problem.operands[0].strides[1] * size_of(problem.operands[0].dtype) % kSectorBytes == 0;
}

// Whether slabs are faster than what plan_map chose.
bool improves_on(const MapPlan& other, const MapProblem& problem) {
  if (other.strategy == MapStrategy::squares) {
    const bool has_short_runs = kPacketBytes << other.arguments.tile_bits.x <= 256;
    return has_short_runs && !writes_whole_sectors(problem);
  }
  return other.strategy == MapStrategy::tiles || size_of(problem.operands[0].dtype) <= 2;
}

// Equal parts of about `wanted`, which keep the alignment of a sector.
int even_part(int size, int wanted, int element_bytes) {
  const int parts = std::max((size + wanted / 2) / wanted, 1);
  return std::min(round_up(ceil_div(size, parts), kSectorBytes / element_bytes), size);
}

// A misaligned run of the result writes part of a sector at each end, which is slow. So it gets longer runs, and larger
// slabs.
SlabSizes choose_slab(const SlabPlan& plan, bool is_dense, bool writes_whole_sectors, const PlanHints& hints) {
  const int bytes = plan.element_bytes;
  const auto [x, y, others] = plan.whole.of;
  const int usual_bytes = writes_whole_sectors || x * bytes <= 128 ? 8 << 10 : 16 << 10;
  const int elements = std::clamp(hints.rows > 0 ? hints.rows : usual_bytes, 256, 32 << 10) / bytes;
  const int usual_x = (writes_whole_sectors ? 128 : 512) / bytes;
  const int slab_y = even_part(y, std::max(elements / std::min(x, hints.lanes > 0 ? hints.lanes : usual_x), 1), bytes);
  const int slab_x = even_part(x, std::max(elements / slab_y, 1), bytes);
  const bool takes_several = is_dense && slab_x == x && slab_y == y;
  return {{slab_x, slab_y, takes_several ? std::clamp(elements / (x * y), 1, others) : 1}};
}

// Returns the bytes of shared memory that the side takes.
int plan_side(const MapOperand& operand, int along, SlabPlan& plan) {
  SlabSide& side = plan.sides[along];
  const int run_bytes = plan.slab.of[along] * plan.element_bytes;
  const int runs = plan.slab.of[1 - along] * plan.slab.of[2];
  side.stride = operand.strides[1 - along] * plan.element_bytes;
  side.is_one_run =
      side.stride == run_bytes && plan.slab.of[along] == plan.whole.of[along] && run_bytes % kPacketBytes != 0;
  const bool is_aligned = operand.is_aligned(kPacketBytes / plan.element_bytes) &&
                          std::ranges::count_if(operand.strides, [&](std::int64_t stride) {
                            return stride * plan.element_bytes % kPacketBytes != 0;
                          }) == 1;
  const int lead = is_aligned ? 0 : kPacketBytes - plan.element_bytes;
  const int packets = ceil_div(lead + run_bytes * (side.is_one_run ? runs : 1), kPacketBytes);
  side.packets = FastDivisor(packets);
  // An odd number of packets spreads aligned runs over the banks.
  const int misalignment = static_cast<int>(side.stride & (kPacketBytes - 1));
  side.pitch = side.is_one_run ? run_bytes : (misalignment == 0 ? packets | 1 : packets) * kPacketBytes + misalignment;
  return side.is_one_run ? packets * kPacketBytes : round_up(runs * side.pitch + kPacketBytes, kPacketBytes);
}

}  // namespace

std::optional<SlabPlan> plan_slabs(const MapProblem& given, const MapPlan& other, const PlanHints& hints) {
  constexpr int kMostSharedBytes = 64 << 10;
  MapProblem problem = given;
  if (!problem.copies_bits() || !bring_crossing_second(problem)) return {};
  if (problem.operands[0].strides[0] != 1 || problem.operands[1].strides[1] != 1) return {};
  using enum PlanHints::Strategy;
  if (hints.strategy == automatic ? !improves_on(other, problem) : hints.strategy == block) return {};
  SlabPlan plan{};
  plan.element_bytes = size_of(problem.operands[0].dtype);
  const std::int64_t area = problem.shape[0] * problem.shape[1];
  plan.whole = {{static_cast<int>(problem.shape[0]), static_cast<int>(problem.shape[1]),
                 static_cast<int>(problem.shape.product() / area)}};
  bool is_dense = true;
  for (int i = 0; i < 2; ++i) {
    const MapOperand& operand = problem.operands[i];
    SlabSide& side = plan.sides[i];
    side.data = static_cast<std::byte*>(operand.data);
    side.indexer = {problem.shape, operand.strides, 2};
    is_dense = is_dense && operand.strides[1 - i] == problem.shape[i] && side.indexer.step_count == 0 &&
               side.indexer.stride == area;
  }
  plan.slab = choose_slab(plan, is_dense, writes_whole_sectors(problem), hints);
  for (int i = 0; i < 2; ++i) {
    plan.sides[i].shared_offset = plan.shared_bytes;
    plan.shared_bytes += plan_side(problem.operands[i], i, plan);
    plan.slabs[i] = FastDivisor(ceil_div(plan.whole.of[i], plan.slab.of[i]));
  }
  constexpr int kFewestElements = 128;  // that are worth a block
  if (plan.shared_bytes > kMostSharedBytes || plan.slab.of[0] * plan.slab.of[1] * plan.slab.of[2] < kFewestElements)
    return {};

  plan.goes_along_y = writes_whole_sectors(problem);
  plan.long_side = plan.slab.of[1] > plan.slab.of[0] ? 1 : 0;
  plan.strips = FastDivisor(ceil_div(plan.slab.of[plan.long_side], kSlabStrip));
  plan.short_size = FastDivisor(plan.slab.of[1 - plan.long_side]);
  plan.blocks = plan.slabs[0].divisor() * plan.slabs[1].divisor() * ceil_div(plan.whole.of[2], plan.slab.of[2]);
  const int strips = plan.strips.divisor() * plan.short_size.divisor() * plan.slab.of[2];
  plan.threads = std::min(
      round_up(hints.threads > 0 ? hints.threads : std::min(strips, plan.shared_bytes > 28 << 10 ? 256 : 128), 32),
      256);
  std::int64_t last = 0;
  for (int d = 0; d < problem.shape.size(); ++d) {
    last += (problem.shape[d] - 1) * std::max<std::int64_t>(problem.operands[1].strides[d], 0);
  }
  plan.input_end = plan.sides[1].data + (last + 1) * plan.element_bytes;
  return plan;
}

std::ostream& operator<<(std::ostream& stream, const SlabPlan& plan) {
  return stream << "slabs of " << plan.slab.of[0] << " x " << plan.slab.of[1] << " x " << plan.slab.of[2]
                << " through shared memory, " << plan.blocks << " blocks of " << plan.threads << " threads";
}

}  // namespace sumexp::plan
