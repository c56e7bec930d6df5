#pragma once

#include "rows/cuda/device/group.cuh"
#include "rows/cuda/device/highest.cuh"
#include "rows/cuda/device/places.cuh"

namespace sumexp::gpu {

// Reads and writes packs of a row's places in shared memory. plan::place_in_pack says which places a pack has.
template <class Variant>
class StagedRow {
 public:
  using T = typename Variant::T;

  static constexpr bool kIsStaged = true;

  // `origins` are the boxes'.
  __device__ __forceinline__ StagedRow(const plan::TilePlan& plan, const int* origins, const plan::RowPosition& row)
      : plan_(plan) {
#pragma unroll
    for (int slot = 0; slot < kPlaceSlots; ++slot)
      rows_[slot] = shared_address(shared_at<void>(origins[slot])) + plan::row_offset(plan.staging[slot], row);
  }

  // The first place's position within an aligned group.
  [[nodiscard]] __device__ __forceinline__ int phase() const {
    constexpr Slot kLead = Variant::kLead;
    const int bytes = Variant::kGeneral ? plan_.staging[kLead].element_bytes : sizeof(typename Variant::Input);
    return static_cast<int>(rows_[kLead] >> (__ffs(bytes) - 1));
  }

  // Calls `keep(i, value)` for each of N places from `place` on. It reads only the first `count`.
  template <class Stored, int N, bool kGroups, class Keep>
  __device__ __forceinline__ void fetch(Slot slot, int place, Keep&& keep, int count = N) const {
    if constexpr (kGroups && N >= plan::kGroup) {
#pragma unroll
      for (int first = 0; first < N; first += plan::kGroup) {
        const Group<Stored> group = first < count ? *group_at<Stored>(slot, place, first) : Group<Stored>{};
#pragma unroll
        for (int i = 0; i < plan::kGroup; ++i) keep(first + i, group[i]);
      }
    } else {
      unsigned address = address_of(slot, place);
#pragma unroll
      for (int i = 0; i < N; ++i, address += plan_.staging[slot].lane_step) {
        keep(i, i < count ? *from_shared_address<Stored>(address) : Stored{});
      }
    }
  }

  template <int N, bool kGroups, class Stored>
  __device__ __forceinline__ void note_highest(Slot slot, int place, Highest<Stored>& highest) const {
    if constexpr (kGroups && N >= plan::kGroup) {
#pragma unroll
      for (int first = 0; first < N; first += plan::kGroup) highest.note(*group_at<Stored>(slot, place, first));
    } else {
      fetch<Stored, N, false>(slot, place, [&](int /*i*/, Stored value) SUMEXP_INLINE_LAMBDA { highest.note(value); });
    }
  }

  template <bool kGroups, int N>
  __device__ __forceinline__ void store(int place, const T (&values)[N], int count = N) const {
    Variant::template visit_storage<kOut>(plan_, [&]<class Stored>(Stored) {
      if constexpr (kGroups && N >= plan::kGroup) {
#pragma unroll
        for (int first = 0; first < N; first += plan::kGroup) {
          if (first < count) *group_at<Stored>(kOut, place, first) = Group<Stored>::from(values + first);
        }
      } else {
        unsigned address = address_of(kOut, place);
#pragma unroll
        for (int i = 0; i < N; ++i, address += plan_.staging[kOut].lane_step) {
          if (i < count) *from_shared_address<Stored>(address) = convert<Stored>(values[i]);
        }
      }
    });
  }

  [[nodiscard]] __device__ __forceinline__ std::byte* out_row() const {
    return from_shared_address<std::byte>(rows_[kOut]);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ unsigned address_of(Slot slot, int place) const {
    return rows_[slot] + place * plan_.staging[slot].strides[plan::kAxis];
  }

  template <class Stored>
  [[nodiscard]] __device__ __forceinline__ Group<Stored>* group_at(Slot slot, int place, int first) const {
    return from_shared_address<Group<Stored>>(rows_[slot] + place * static_cast<int>(sizeof(Stored)) +
                                              first * plan_.staging[slot].lane_step);
  }

  const plan::TilePlan& plan_;
  unsigned rows_[kPlaceSlots];
};

}  // namespace sumexp::gpu
