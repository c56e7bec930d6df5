#pragma once

#include "cuda/device/places.cuh"
#include "cuda/tile_arguments.hpp"
#include "plan/tile_index.hpp"

namespace sumexp::gpu {

// One thread works out each slot's addresses for the whole block. A barrier follows.
__device__ __forceinline__ void locate_tile(const plan::TilePlan& plan, plan::Tile& tile) {
  const int slot = static_cast<int>(threadIdx.x);
  if (slot < kSlots && (slot == 0 || plan.has(static_cast<Slot>(slot)))) {
    plan::locate(plan, static_cast<int>(blockIdx.x), slot, tile);
  }
}

// The values that a row of a tile has in global memory, one in each slot.
template <class Variant>
struct RowValues {
  const plan::TilePlan& plan;
  std::byte* const* origins;
  plan::RowPosition position;

  [[nodiscard]] __device__ __forceinline__ bool has(Slot slot) const {
    return Variant::may_have(slot) && plan.has(slot);
  }
  [[nodiscard]] __device__ __forceinline__ std::int64_t offset(Slot slot) const {
    return reinterpret_cast<std::intptr_t>(origins[slot]) + position.inner * plan.strides[plan::kInner][slot] +
           position.outer * plan.strides[plan::kOuter][slot];
  }
  [[nodiscard]] __device__ __forceinline__ std::byte* address(Slot slot, std::int64_t along_axis = 0) const {
    auto* const pointer = reinterpret_cast<std::byte*>(offset(slot) + along_axis * plan.strides[plan::kAxis][slot]);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
  template <class Value>
  [[nodiscard]] __device__ __forceinline__ Value load(Slot slot) const {
    return load_as<Value>(address(slot), plan.dtypes[slot], 0);
  }
};

}  // namespace sumexp::gpu
