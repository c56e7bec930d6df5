#pragma once

#include "rows/cuda/device/tile_row.cuh"

namespace sumexp::gpu {

// A lane's places of one row, as they came from global memory. It takes them in packs, as many as the tile needs.
template <class Variant>
class HeldPlaces {
 public:
  using Op = typename Variant::Op;
  using T = typename Variant::T;
  using Input = typename Variant::Input;
  using State = ops::State<Op, T>;

  // Hidden places are read too, so that these reads need not wait for the row's length or target.
  __device__ __forceinline__ HeldPlaces(const LaunchArguments<T>& arguments, const RowValues<Variant>& row, int lane,
                                        int places)
      : arguments_(arguments),
        map_(arguments.plan.map),
        lane_(lane),
        places_(places),
        turns_(row.position.exists ? turns_below(places) : 0) {
#pragma unroll
    for (int slot = 0; slot <= kSecond; ++slot) {
      const auto operand = static_cast<Slot>(slot);
      if (!Variant::reads(arguments.plan, operand)) continue;
      std::byte* address = row.address(operand, static_cast<unsigned>(lane));
      for_each_pack([&](int first) {
#pragma unroll
        for (int i = first; i < first + kPack; ++i, address += row.lane_step(operand)) {
          held_[slot][i] = i < turns_ ? *as_global<Input>(address) : Input{};
        }
      });
    }
  }

  __device__ __forceinline__ void hide_outside(plan::Range visible, int target) {
    visible_turns_ = bits_of({turns_below(visible.begin), turns_below(visible.end)});
    target_turn_ = target >= 0 && (target & (map_.lanes() - 1)) == lane_ ? target >> map_.lane_bits : -1;
  }

  [[nodiscard]] __device__ __forceinline__ State fold(const TileRow<Variant>& row) const {
    const ops::Scaling<T>& scaling = row.inputs.scaling;
    State state = row.first_state(arguments_.constants);
    for_each_pack([&](int first) {
      ops::Place<T> places[kPack];
      score(first, places, scaling);
      fold_places(state, places, scaling, arguments_.constants);
      pick_among(state, places);
    });
    return state;
  }

  template <class Finished>
  __device__ __forceinline__ void emit(const TileRow<Variant>& row, const Finished& finished,
                                       const State& state) const {
    for_each_pack([&](int first) {
      ops::Place<T> places[kPack];
      T values[kPack];
      score(first, places, row.inputs.scaling);
      emit_places(values, places, finished, state, row.inputs.scaling, arguments_.constants);
      store_directly(row.values, lane_ + (first << map_.lane_bits), values, turns_ - first);
    });
  }

 private:
  static constexpr int kPack = 8;

  [[nodiscard]] __device__ int turns_below(int place) const {
    return (place - lane_ + map_.lanes() - 1) >> map_.lane_bits;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pack(Body&& body) const {
#pragma unroll
    for (int first = 0; first < plan::kMostHeld; first += kPack) {
      if (first << map_.lane_bits < places_) body(first);
    }
  }

  __device__ __forceinline__ void score(int first, ops::Place<T> (&places)[kPack],
                                        const ops::Scaling<T>& scaling) const {
    load_places<Variant>(places, arguments_.plan, arguments_, scaling, [&](Input /*stored*/, Slot slot, auto&& keep) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) keep(i, held_[slot][first + i]);
    });
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      ops::hide<Op::kPeaks>(places[i], (visible_turns_ & 1U << (first + i)) == 0);
      places[i].is_target = Op::kHasTarget && first + i == target_turn_;
    }
  }

  const LaunchArguments<T>& arguments_;
  const plan::ThreadMap& map_;
  int lane_;
  int places_;
  int turns_;
  unsigned visible_turns_ = 0;  // a bit for each
  int target_turn_ = -1;
  Input held_[kSecond + 1][plan::kMostHeld];
};

}  // namespace sumexp::gpu
