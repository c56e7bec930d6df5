#pragma once

#include "cuda/device/group.cuh"
#include "cuda/device/tile_row.cuh"

namespace sumexp::gpu {

// One thread's share of one staged row. Places count from the start of the tile.
template <class Variant>
class Lane {
 public:
  using Op = typename Variant::Op;
  using T = typename Variant::T;
  using State = ops::State<Op, T>;

  // `target` is negative if it is not among the visible places.
  __device__ __forceinline__ Lane(const TileArguments<T>& arguments, const int (&origins)[kPlaceSlots],
                                  const plan::RowPosition& row, int lane, plan::Range visible, int target,
                                  const ops::Scaling<T>& scaling)
      : arguments_(arguments),
        plan_(arguments.plan),
        scaling_(scaling),
        lane_(lane),
        visible_(visible),
        target_(target) {
#pragma unroll
    for (int slot = 0; slot < kPlaceSlots; ++slot)
      rows_[slot] = plan::row_address(plan_.staging[slot], origins[slot], row);
  }

  [[nodiscard]] __device__ __forceinline__ State fold() const {
    State state = State::empty();
    for_each_pack([&]<int N>(int place, ops::Place<T>(&places)[N]) {
      load(place, places);
      fold_places(state, places, scaling_, arguments_.constants);
    });
    if constexpr (Op::kPicks) {
      if (lane_ == 0 && target_ >= 0) {
        ops::Place<T> target[1];
        load(target_, target);
        ops::pick(state, target[0].key);
      }
    }
    return state;
  }

  // `width` covers the hidden places too.
  template <class Row>
  __device__ __forceinline__ void emit(const Row& row, const State& state, int width) const {
    for_each_pack([&]<int N>(int place, ops::Place<T>(&places)[N]) {
      load(place, places);
      T values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        ops::weigh(places[i], state, scaling_);
        values[i] = ops::emit_or_hide<Op>(row, places[i], arguments_.constants);
      }
      Variant::visit_storage(plan_.dtypes[kOut], [&]<class Stored>(Stored) { store<Stored>(place, values); });
    });
    if constexpr (Variant::may_have(kLengths) || Op::kHasTarget) {
      if (visible_.end - visible_.begin == width) return;
      Variant::visit_storage(plan_.dtypes[kOut], [&]<class Stored>(Stored) {
        const auto hidden = convert<Stored>(static_cast<T>(Op::kHiddenValue));
        const int lanes = plan_.map.lanes();
        SUMEXP_NO_UNROLL
        for (int place = lane_; place < visible_.begin; place += lanes) *at<Stored>(kOut, place) = hidden;
#pragma unroll 4
        for (int place = visible_.end + lane_; place < width; place += lanes) *at<Stored>(kOut, place) = hidden;
      });
    }
  }

  // Of every `lanes`-th place, those from the first that the mask keeps to the last. Empty if it keeps none.
  [[nodiscard]] __device__ __forceinline__ plan::Range kept_by_mask() const {
    const int lanes = plan_.map.lanes();
    int first = lane_;
    int last = lane_ + ((visible_.end - 1 - lane_) & -lanes);
    visit_word(plan_.staging[kMask].element_bytes, [&]<class Word>(Word) {
      const Word bits = value_bits<Word>(plan_.dtypes[kMask]);
      while (last >= first && (*at<Word>(kMask, last) & bits) == 0) last -= lanes;
      while (first < last && (*at<Word>(kMask, first) & bits) == 0) first += lanes;
    });
    return last < first ? plan::Range{} : plan::Range{first, last + 1};
  }

 private:
  static constexpr int kPack = sizeof(T) == 8 ? 4 : Variant::kGeneral || Op::kOperands > 0 ? 8 : 16;

  template <class Stored>
  [[nodiscard]] __device__ __forceinline__ Stored* at(Slot slot, int place) const {
    return shared_at<Stored>(rows_[slot] + place * plan_.staging[slot].strides[plan::kAxis]);
  }

  template <class Stored, int N>
  [[nodiscard]] __device__ __forceinline__ Group<Stored>* group_at(Slot slot, int place, int i) const {
    const int offset = place + plan::place_in_pack<N>(true, plan_.map.lane_bits, i);
    return shared_at<Group<Stored>>(rows_[slot] + offset * static_cast<int>(sizeof(Stored)));
  }

  template <class Stored, int N, class Keep>
  __device__ __forceinline__ void fetch(Slot slot, int place, Keep&& keep) const {
    if (N >= plan::kGroup && plan_.groups) {
#pragma unroll
      for (int first = 0; first + plan::kGroup <= N; first += plan::kGroup) {
        const Group<Stored> group = *group_at<Stored, N>(slot, place, first);
#pragma unroll
        for (int i = 0; i < plan::kGroup; ++i) keep(first + i, group[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        keep(i, *at<Stored>(slot, place + plan::place_in_pack<N>(false, plan_.map.lane_bits, i)));
    }
  }

  template <class Stored, int N>
  __device__ __forceinline__ void store(int place, const T (&values)[N]) const {
    if (N >= plan::kGroup && plan_.groups) {
#pragma unroll
      for (int first = 0; first + plan::kGroup <= N; first += plan::kGroup) {
        *group_at<Stored, N>(kOut, place, first) = Group<Stored>::from(values + first);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        *at<Stored>(kOut, place + plan::place_in_pack<N>(false, plan_.map.lane_bits, i)) = convert<Stored>(values[i]);
      }
    }
  }

  template <int N>
  __device__ __forceinline__ void load(int place, ops::Place<T> (&places)[N]) const {
    load_places<Variant>(places, plan_, arguments_.settings.softcap != 0, scaling_, arguments_.constants,
                         [&]<class Stored>(Stored, Slot slot, auto&& keep) { fetch<Stored, N>(slot, place, keep); });
    if constexpr (Op::kHasTarget) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        places[i].is_target = target_ - place == plan::place_in_pack<N>(plan_.groups, plan_.map.lane_bits, i);
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_pack(Body&& body) const {
    constexpr Slot kLead = Op::kPeaks > 0 ? kScores : kFirst;
    const int phase = Variant::kGeneral ? rows_[kLead] >> (__ffs(plan_.staging[kLead].element_bytes) - 1)
                                        : static_cast<int>(rows_[kLead] / sizeof(typename Variant::Storage));
    plan::for_each_pack<kPack>(plan_, lane_, visible_, phase, [&]<int N>(std::integral_constant<int, N>, int place) {
      ops::Place<T> places[N];
      body(place, places);
    });
  }

  const TileArguments<T>& arguments_;
  const plan::TilePlan& plan_;
  const ops::Scaling<T>& scaling_;
  int lane_;
  plan::Range visible_;
  int target_;
  int rows_[kPlaceSlots];  // where each operand's row is staged
};

}  // namespace sumexp::gpu
