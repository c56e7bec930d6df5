#include "rows/plan/tiles.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "core/layout.hpp"
#include "rows/plan/box_layout.hpp"
#include "rows/row_ops.hpp"

namespace sumexp::plan {
namespace {

// Groups need every operand's places adjacent, and equally far from a group's boundary in each row.
bool can_take_groups(const TilePlan& plan, const RowProblem& problem, Slot lead, unsigned slots) {
  const auto in_elements = [&](int slot, std::int64_t bytes) {
    return bytes >> std::countr_zero(static_cast<unsigned>(plan.staging[slot].element_bytes));
  };
  const auto first = [&](int slot) { return in_elements(slot, reinterpret_cast<std::intptr_t>(plan.data[slot])); };
  std::int64_t differences = 0;
  std::int64_t misalignment = first(lead) | plan.extents[kAxis];
  for (int slot = 0; slot < kPlaceSlots; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (!operand || (slots >> slot & 1U) == 0) continue;
    if (operand.axis_stride != 1 || plan.staging[slot].element_bytes * kGroup > kPacketBytes) return false;
    differences |= first(slot) - first(lead);
    for (int d = 0; d < problem.rows.size(); ++d) {
      differences |= operand.strides[d] - problem[lead].strides[d];
      misalignment |= operand.strides[d];
    }
  }
  // Places before the first group and after the last go singly, which only a long share makes up for.
  const int least_share = misalignment % kGroup == 0 ? kGroup : plan.kernel == KernelKind::narrow ? kMostHeld + 1 : 24;
  return differences % kGroup == 0 && plan.map.columns.divisor() == 1 &&
         plan.extents[kAxis] >> plan.map.lane_bits >= least_share;
}

std::int64_t reach_of(const RowProblem& problem, Slot slot) {
  std::int64_t reach = size_of(problem[slot].dtype);
  for (int d = 0; d <= problem.rows.size(); ++d) {
    reach += std::max<std::int64_t>(byte_stride(problem, slot, d), 0) * (extent_of(problem, d) - 1);
  }
  return reach;
}

// The other reads wait for a scan, so it pays only for a mask that pads, or that many rows share and find in the cache.
// It is scanned in words, so its places must be adjacent.
bool is_worth_scanning(const RowProblem& problem) {
  constexpr int kLeastSharers = 16;
  const RowOperand& mask = problem[kMask];
  if (!mask || (mask.axis_stride != 0 && mask.axis_stride != 1)) return false;
  // The losses' kernels have no code to skip places.
  if (!ops::visit(problem.op, []<class Op>(Op) { return Op::kIsSoftmaxFamily; })) return false;
  std::int64_t sharers = 1;
  for (int d = 0; d <= problem.rows.size(); ++d)
    sharers *= byte_stride(problem, kMask, d) == 0 ? extent_of(problem, d) : 1;
  return sharers >= (mask.strides[0] == 0 ? 2 : kLeastSharers);
}

// Memory moves in sectors of 32 bytes and more, so only longer spans are worth skipping.
bool is_worth_clipping(const RowProblem& problem, const Geometry& geometry) {
  const int run_bytes = geometry.extents[geometry.columns ? kInner : kAxis] * size_of(problem.lead().dtype);
  const bool skips_rows = problem[kTarget] && ops::visit(problem.op, []<class Op>(Op) { return Op::kSkipsRows; });
  const bool hides_spans = problem.has_spans() || skips_rows || is_worth_scanning(problem);
  return hides_spans && geometry.kernel != KernelKind::narrow && run_bytes >= (geometry.columns ? 64 : kLongRun);
}

Clip clip_for(const Staging& staging, const TilePlan& plan, bool columns) {
  if (staging.method == CopyMethod::elements || staging.reversed) return Clip::none;
  if (columns) return staging.loops[0].dim == kAxis || staging.loops[1].dim == kAxis ? Clip::whole_runs : Clip::none;
  const auto varies = [&](int d) { return plan.extents[d] == 1 || staging.strides[d] != 0; };
  return staging.run_dims == 1 << kAxis && varies(kInner) && varies(kOuter) ? Clip::within_runs : Clip::none;
}

// A warp's own writes are coalesced if it takes adjacent places or rows. Whole lines leave sooner that way than through
// a box. Shorter pieces still save a second buffer, or the loose ends of many short runs.
bool is_better_emitted_directly(const TilePlan& plan, const Staging& out) {
  const bool columns = plan.map.columns.divisor() > 1 || (plan.map.lanes() == 1 && (out.run_dims & 1 << kAxis) == 0);
  const int together = std::min(columns ? std::min(plan.map.teams, plan.extents[kInner]) : plan.map.lanes(), kWarp);
  const int piece = together * (plan.maskless_groups.emits ? kGroup : 1) * out.element_bytes;
  const bool is_adjacent = std::abs(plan.strides[columns ? kInner : kAxis][kOut]) == out.element_bytes;
  if (plan.kernel == KernelKind::narrow || !is_adjacent || piece < 32) return false;
  // Halves would leave one at a time.
  if (out.method == CopyMethod::bulk && out.element_bytes == 2 && columns && out.offset != 0) return false;
  const bool has_many_ends = out.loose_elements * 16 > plan.rows * plan.extents[kAxis];
  const bool needs_own_buffer = out.offset == 0 && (plan.rows == 1 || !plan.maskless_groups.emits);
  return has_many_ends || needs_own_buffer || piece >= (out.aligned ? 64 : kLongRun);
}

// Rows of a dense tile may start in the same banks. Lets the warps take them in turn, or pads them. Returns how many
// dimensions a run may then span.
int resolve_bank_conflicts(TilePlan& plan, Slot lead, bool columns, const DeviceLimits& limits) {
  ThreadMap& map = plan.map;
  if (plan.rows == 1 || (columns ? plan.extents[kOuter] == 1 : map.lanes() >= kWarp)) return kTileDims;
  const Staging dense = lay_out_box(plan, lead, kTileDims, limits);
  // A padded input's result is dense, and may collide where it does not.
  const bool differs = plan.has(kOut) && plan.strides[kInner][kOut] != plan.strides[kInner][lead];
  const Staging other = differs ? lay_out_box(plan, kOut, kTileDims, limits) : dense;
  const auto cost = [&] { return std::max(bank_cost(plan, dense), differs ? bank_cost(plan, other) / 2 : 0); };
  const int conflicts = cost();
  if (conflicts == 1) return kTileDims;
  if (!columns && std::has_single_bit(static_cast<unsigned>(map.threads)))
    map.interleave_bits = std::countr_zero(static_cast<unsigned>(map.threads / kWarp));
  const int interleaved = cost();
  // Padding makes each row, or each slab of columns, a run of its own, which costs little if it is aligned or long.
  const int row_bytes = plan.extents[kAxis] * (columns ? plan.extents[kInner] : 1) * dense.element_bytes;
  const bool can_pad = row_bytes >= kLongRun || (row_bytes >= 2 * kPacketBytes && row_bytes % kPacketBytes == 0);
  const bool pads = can_pad && std::min(conflicts, interleaved) > (row_bytes >= kLongRun && !columns ? 1 : 2);
  if (pads || interleaved >= conflicts) map.interleave_bits = 0;
  return !pads ? kTileDims : columns ? 2 : 1;
}

}  // namespace

void plan_staging(TilePlan& plan, const RowProblem& problem, const Geometry& geometry, const DeviceLimits& limits) {
  plan.clips = is_worth_clipping(problem, geometry);
  plan.scans_mask = plan.clips && is_worth_scanning(problem);
  const Slot lead = lead_slot(problem);
  const auto grouping = [&](unsigned slots) {
    const bool emits = can_take_groups(plan, problem, lead, slots);
    return Grouping{emits || can_take_groups(plan, problem, lead, slots & ~(1U << kOut)), emits};
  };
  plan.groups = grouping(~0U);
  plan.maskless_groups = plan.scans_mask ? grouping(~(1U << kMask)) : plan.groups;
  plan.shares_mask = plan.scans_mask && (plan.extents[kInner] == 1 || plan.strides[kInner][kMask] == 0) &&
                     (plan.extents[kOuter] == 1 || plan.strides[kOuter][kMask] == 0);
  const int run_dims = plan.clips ? 1 : resolve_bank_conflicts(plan, lead, geometry.columns, limits);
  if (plan.clips) {
    plan.range_stride = geometry.columns ? 0 : 1;
    plan.ranges_offset = plan.shared_bytes;
    plan.shared_bytes += round_up((plan.rows + 1) * kRangeBytes, kPacketBytes);
  }

  for (int index = 0; index < kStagedSlots; ++index) {
    const auto slot = static_cast<Slot>(index);
    // What a row has one of is staged too, so that its read does not wait for the places, unless they wait for it.
    if (!problem[slot] ||
        (slot > kOut && (plan.clips || (slot != kTarget && plan.rows < kWarp && plan.kernel != KernelKind::narrow))))
      continue;
    Staging& staging = plan.staging[slot] = lay_out_box(plan, slot, slot <= kOut ? run_dims : kTileDims, limits);
    if (slot == kMask && staging.strides[kAxis] > staging.element_bytes) plan.scans_mask = plan.shares_mask = false;
    if (slot != kOut) {
      plan.staged_inputs |= 1U << slot;
      staging.reach = reach_of(problem, slot);
      if (plan.clips && !(slot == kMask && plan.scans_mask)) staging.clip = clip_for(staging, plan, geometry.columns);
    }
    for (int input = 0; slot == kOut && input < kOut && staging.offset == 0; ++input) {
      const Staging& other = plan.staging[input];
      if (problem.operands[input] && std::ranges::equal(other.strides, staging.strides) &&
          can_share_buffer(problem, static_cast<Slot>(input))) {
        staging.offset = other.offset;
      }
    }
    if (slot == kOut && is_better_emitted_directly(plan, staging)) {
      staging = {.lane_step = staging.lane_step, .element_bytes = staging.element_bytes, .method = CopyMethod::direct};
      continue;
    }
    if (staging.offset != 0) continue;
    // The copy engine writes whole lines of shared memory fastest.
    staging.offset = round_up(plan.shared_bytes, kBanks * kBankBytes);
    plan.shared_bytes = staging.offset + staging.bytes;
  }
}

}  // namespace sumexp::plan
