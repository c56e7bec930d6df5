#pragma once

#include "core/layout.hpp"
#include "rows/cuda/device/staged_tile.cuh"

namespace sumexp::gpu {

// Calls `visitor(PackSize<N>{}, PackSize<kSure>{})` with the first of the sizes that holds `count` places, and how many
// places it is then certain to have.
template <int kSure, int N, int... kLarger, class Visitor>
__device__ __forceinline__ void visit_pack_size(int count, Visitor&& visitor) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (count > N) return visit_pack_size<N + 1, kLarger...>(count, visitor);
  }
  visitor(plan::PackSize<N>{}, plan::PackSize<kSure>{});
}

// A thread's rows, each of `width` places: at most N, and at least kSure.
template <int N, int kSure, bool kGroups, class Variant, class T = typename Variant::T>
__device__ __forceinline__ void process_narrow_rows(const StagedTile<Variant>& block, const TileArguments<T>& arguments,
                                                    const ops::Constants<T>& constants, int width) {
  using Op = typename Variant::Op;
  const plan::TilePlan& plan = arguments.plan;
  const int count = kSure == N ? N : width;
  __builtin_assume(count >= kSure);
  SUMEXP_NO_UNROLL
  for (int index = plan.map.team_of(static_cast<int>(threadIdx.x)); index < plan.rows; index += plan.map.threads) {
    const StagedValues<Variant> values = block.values_of(index);
    if (!values.position.exists) continue;
    const TileRow<Variant> row(values, arguments.settings, constants);
    const StagedRow<Variant> staged = block.staged(values.position);
    const unsigned visible = bits_of(row.visible_among(0, count));
    const int target = row.target_among(0, count);
    ops::Place<T> places[N];
    load_places<Variant>(places, plan, arguments, row.inputs.scaling,
                         [&]<class Stored>(Stored, Slot slot, auto&& keep) {
                           staged.template fetch<Stored, N, kGroups>(slot, 0, keep, count);
                         });
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // NOLINTBEGIN(misc-redundant-expression): `count` is a constant only in some variants
      ops::hide<Op::kPeaks>(places[i],
                            Variant::may_have(kLengths) ? (visible & 1U << i) == 0 : i >= kSure && i >= count);
      // NOLINTEND(misc-redundant-expression)
      places[i].is_target = i == target;
    }
    ops::State<Op, T> state;
    fold_places<true, Variant::kTriesRough>(state, places, row.inputs.scaling, constants);
    if constexpr (Variant::kTriesRough) {
      if (!Op::complete(state.sums(), row.inputs.scaling))
        add_places<true>(state, places, row.inputs.scaling, constants);
    }
    pick_among(state, places);
    row.conclude(state, constants, true, 0, [&](const auto& finished) {
      T emitted[N];
      for_wanted_gradient<Op>(constants, [&](const ops::Constants<T>& known) SUMEXP_INLINE_LAMBDA {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if constexpr (!Variant::may_have(kLengths)) places[i].hidden = row.extent.ignored;
          emitted[i] = ops::emit_or_hide<Op>(finished, places[i], known);
        }
      });
      staged.template store<kGroups>(0, emitted, count);
    });
  }
}

// Rows so short that a thread holds one in registers, with no loop over its places and nothing to merge.
template <class Variant, class T = typename Variant::T>
__global__ void __launch_bounds__(Variant::kBoundThreads, Variant::kBoundBlocks)
    narrow_kernel(const __grid_constant__ TileArguments<T> arguments) {
  StagedTile<Variant> block(arguments);
  block.run([&](const ops::Constants<T>& constants) {
    const int width = arguments.plan.extents[plan::kAxis];
    const auto singly = [&]<int N, int kSure>(plan::PackSize<N>, plan::PackSize<kSure>) {
      process_narrow_rows<N, kSure, false>(block, arguments, constants, width);
    };
    if constexpr (sizeof(T) == 8) {
      visit_pack_size<1, 2, 3, 4, 6, plan::kMostHeldDoubles>(width, singly);
    } else if (arguments.plan.groups.emits) {
      visit_pack_size<4, 4, 8, 16, plan::kMostHeld>(
          width, [&]<int N, int kSure>(plan::PackSize<N>, plan::PackSize<kSure>) {
            process_narrow_rows<N, round_up(kSure, plan::kGroup), true>(block, arguments, constants, width);
          });
    } else {
      visit_pack_size<1, 2, 3, 5, 8, 12, 15, 19, plan::kMostHeld>(width, singly);
    }
  });
}

}  // namespace sumexp::gpu
