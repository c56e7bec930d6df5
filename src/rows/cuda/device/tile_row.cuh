#pragma once

#include "rows/cuda/device/places.cuh"
#include "runtime/cuda/async_copy.cuh"
#include "runtime/cuda/dependent_launch.cuh"

namespace sumexp::gpu {

// Where a row of a tile has its elements in global memory.
template <class Variant>
struct RowValues {
  const plan::LaunchPlan& plan;
  std::byte* const* origins;
  plan::RowPosition position;
  int parts_on = 0;  // from the origins

  [[nodiscard]] __device__ __forceinline__ bool has(Slot slot) const {
    return Variant::may_have(slot) && plan.has(slot);
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t offset(Slot slot) const {
    // Unsigned factors multiply with fewer instructions.
    const auto times = [](int index, std::int64_t stride) { return static_cast<unsigned>(index) * stride; };
    const bool has_axis = slot < kPlaceSlots || slot >= kStatesIn;
    return reinterpret_cast<std::intptr_t>(origins[slot]) + times(position.inner, plan.strides[plan::kInner][slot]) +
           times(position.outer, plan.strides[plan::kOuter][slot]) +
           (has_axis ? times(parts_on, plan.part_strides[slot]) : 0);
  }
  template <class Value = std::byte, class Index = unsigned>
  [[nodiscard]] __device__ __forceinline__ Value* address(Slot slot, Index along_axis = 0) const {
    return as_global<Value>(reinterpret_cast<std::byte*>(offset(slot) + along_axis * plan.strides[plan::kAxis][slot]));
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t lane_step(Slot slot) const {
    return plan.strides[plan::kAxis][slot] * plan.map.lanes();
  }
  template <class Value>
  [[nodiscard]] __device__ __forceinline__ Value load(Slot slot) const {
    return load_as<Value>(address(slot), plan.dtypes[slot], 0);
  }
};

// Prefetches one place of each sector. That covers a dense row, and part of a strided one.
template <class Variant>
__device__ __forceinline__ void prefetch_row(const RowValues<Variant>& row, int lane, int places) {
  constexpr int kSectorPlaces = 32 / sizeof(typename Variant::Input);
  SUMEXP_NO_UNROLL
  for (int place = lane * kSectorPlaces; place < places; place += kSectorPlaces << row.plan.map.lane_bits) {
#pragma unroll
    for (const Slot slot : {kScores, kFirst, kSecond}) {
      if (Variant::reads(row.plan, slot)) prefetch_line(row.address(slot, static_cast<unsigned>(place)));
    }
  }
}

// Writes the first `count` of a lane's values, from `place` on, straight to global memory.
template <class Variant, class T, int N>
__device__ __forceinline__ void store_directly(const RowValues<Variant>& row, unsigned place, const T (&values)[N],
                                               int count) {
  Variant::template visit_storage<kOut>(row.plan, [&]<class Stored>(Stored) {
    std::byte* address = row.address(kOut, place);
#pragma unroll
    for (int i = 0; i < N; ++i, address += row.lane_step(kOut)) {
      if (i < count) *as_global<Stored>(address) = convert<Stored>(values[i]);
    }
  });
}

// A row of a tile, with what it has besides its places.
template <class Variant>
struct TileRow {
  using Op = typename Variant::Op;
  using T = typename Variant::T;
  using State = ops::State<Op, T>;

  // `values` are RowValues, which may load from elsewhere. `constants` come from call_constants.
  template <class Values>
  __device__ __forceinline__ TileRow(const Values& values, const RowSettings& settings,
                                     const ops::Constants<T>& constants)
      : values(values),
        extent(ops::read_extent(values, settings)),
        inputs(ops::read_inputs(values, extent, settings, constants)) {}

  // What a lane folds its places into.
  [[nodiscard]] __device__ __forceinline__ State first_state(const ops::Constants<T>& constants) const {
    if constexpr (Op::kGiven > 0) {
      using Prior = ops::State<typename Op::Prior, T>;
      if (values.position.exists)
        return Op::start(*as_global<Prior>(reinterpret_cast<std::byte*>(values.offset(kPrior))), constants);
    }
    return State::empty();
  }

  // The visible span of a part with so many places from `first` on.
  [[nodiscard]] __device__ __forceinline__ plan::Range visible_among(std::int64_t first, int places) const {
    if (!values.position.exists || extent.ignored) return {0, 0};
    return Variant::may_have(kLengths) ? extent.among(first, places) : plan::Range{0, places};
  }

  // Which of those places is the target, or -1.
  [[nodiscard]] __device__ __forceinline__ int target_among(std::int64_t first, int places) const {
    const std::int64_t target = extent.target - first;
    return Op::kHasTarget && target >= 0 && target < places ? static_cast<int>(target) : -1;
  }

  // Hands the row's state on, or finishes it and calls `emit(finished)` if there is anything to emit.
  // One of the threads that share the row `writes` what there is one of: a state for each part, or results.
  template <class Emit>
  __device__ __forceinline__ void conclude(const State& state, const ops::Constants<T>& constants, bool writes,
                                           int part, Emit&& emit) const {
    const plan::LaunchPlan& plan = values.plan;
    if (values.has(kStatesOut)) {
      if (writes && (!plan.merges_parts() || part == 0)) *values.template address<State>(kStatesOut) = state;
      return;
    }
    const auto finished = Op::finish(state, inputs, constants);
    if constexpr (Op::kResults > 0) {
#pragma unroll
      for (int i = 0; i < Op::kResults; ++i) {
        const auto slot = static_cast<Slot>(kResult + i);
        if (!writes || part != 0 || !plan.has(slot)) continue;
        store_floating(values.address(slot), plan.dtypes[slot], 0, extent.ignored ? T(0) : finished.results[i]);
      }
    }
    if constexpr (Op::kEmits) {
      if (plan.has(kOut)) emit(finished);
    }
  }

  RowValues<Variant> values;
  ops::RowExtent extent;
  ops::RowInputs<T> inputs;
};

template <class Op, class T, class Plan>
__device__ __forceinline__ bool has_nothing_to_do(const TileArguments<T, Plan>& arguments) {
  if (!Op::kHasTarget || !arguments.settings.skip_if_unit_upstream) return false;
  await_previous_kernel();
  const auto scalar = [&](Slot slot) { return load_as<T>(arguments.plan.data[slot], arguments.plan.dtypes[slot], 0); };
  return scalar(kUpstream) ==
         (arguments.plan.has(kSecondUpstream) ? scalar(kSecondUpstream) : arguments.settings.unit_upstream);
}

// Reads what earlier kernels may have written.
template <class Op, class T, class Plan>
__device__ __forceinline__ ops::Constants<T> call_constants(const TileArguments<T, Plan>& arguments) {
  ops::Constants<T> constants = arguments.constants;
  if constexpr (Op::kHasUpstream) constants.factor = ops::divided_factor(constants.factor, arguments.settings);
  return constants;
}

}  // namespace sumexp::gpu
