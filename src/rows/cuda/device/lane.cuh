#pragma once

#include "rows/cuda/device/staged_row.cuh"
#include "rows/cuda/device/tile_row.cuh"

namespace sumexp::gpu {

// One thread's share of one row, which `Source` reads from shared or global memory. Places count from the start of the
// tile.
template <class Variant, class Source, bool kDropsMask = false>
class Lane {
 public:
  using Op = typename Variant::Op;
  using T = typename Variant::T;
  using State = ops::State<Op, T>;
  using Plan = std::conditional_t<Source::kIsStaged, plan::TilePlan, plan::LaunchPlan>;

  __device__ __forceinline__ Lane(const TileArguments<T, Plan>& arguments, const TileRow<Variant>& row,
                                  const Source& source, int lane, plan::Range visible, int target)
      : arguments_(arguments),
        plan_(arguments.plan),
        row_(row),
        source_(source),
        lane_(lane),
        visible_(visible),
        target_(target) {}

  [[nodiscard]] __device__ __forceinline__ State fold() const {
    State state = row_.first_state(arguments_.constants);
    ops::Place<T> target[1];
    const bool picks = Op::kPicks && lane_ == 0 && target_ >= 0;
    if (picks) load(Singly{}, target_, target);
    const auto for_each_loaded = [&]<Access kAccess>(Accessed<kAccess> access, auto&& take) {
      for_each_pack<kPack>(access, visible_, [&]<int N>(plan::PackSize<N>, int place) {
        ops::Place<T> places[N];
        load<!kScoresLate>(access, place, places);
        take(places);
      });
    };
    const auto fold_pack = [&](auto& places) {
      if constexpr (kScoresLate) {
        score_and_fold_places(state, places, row_.inputs.scaling, arguments_.constants);
      } else {
        fold_places(state, places, row_.inputs.scaling, arguments_.constants);
      }
    };
    if constexpr (kMayGroup) {
      groups().folds ? for_each_loaded(InGroups{}, fold_pack) : for_each_loaded(Singly{}, fold_pack);
    } else if constexpr (Source::kIsStaged && Op::kPeaks > 0 && Op::kGiven == 0) {
      // Another pass for the peaks costs less than the float64 exponentials that would raise them.
      for_each_loaded(Singly{}, [&](auto& places) { note_peaks(state, places); });
      make_peaks_finite(state);
      for_each_loaded(Singly{},
                      [&](auto& places) { add_places(state, places, row_.inputs.scaling, arguments_.constants); });
    } else {
      for_each_loaded(Singly{}, fold_pack);
    }
    if (picks) ops::pick(state, target[0].key);
    return state;
  }

  // A state with two peaks and no sums yet, from a pass over places whose only scoring is a gain.
  [[nodiscard]] __device__ __forceinline__ State peaks() const {
    Highest<typename Variant::Input> highest[2];
    const auto note_all = [&]<Access kAccess>(Accessed<kAccess> access) SUMEXP_INLINE_LAMBDA {
      for_each_pack<2 * kPack>(access, visible_, [&]<int N>(plan::PackSize<N>, int place) SUMEXP_INLINE_LAMBDA {
        source_.template note_highest<N, kAccess == Access::in_groups>(kScores, place, highest[0]);
        source_.template note_highest<N, kAccess == Access::in_groups>(kFirst, place, highest[1]);
      });
    };
    groups().folds ? note_all(InGroups{}) : note_all(Singly{});
    const T gain = row_.inputs.scaling.gain;
    const ops::Place<T> top[1] = {{highest[0].value() * gain, highest[1].value() * gain}};
    State state = State::empty();
    note_peaks(state, top);
    make_peaks_finite(state);
    return state;
  }

  // Folds under peaks that no place exceeds.
  template <bool kRough>
  __device__ __forceinline__ void add_to(State& state) const {
    const auto add_all = [&]<Access kAccess>(Accessed<kAccess> access) SUMEXP_INLINE_LAMBDA {
      constexpr int kLargest = kRough && kAccess == Access::in_groups ? 2 * kPack : kPack;
      for_each_pack<kLargest>(access, visible_, [&]<int N>(plan::PackSize<N>, int place) SUMEXP_INLINE_LAMBDA {
        ops::Place<T> places[N];
        load(access, place, places);
        add_places<false, kRough>(state, places, row_.inputs.scaling, arguments_.constants);
      });
    };
    groups().folds ? add_all(InGroups{}) : add_all(Singly{});
  }

  // `width` covers the hidden places too.
  template <class Finished>
  __device__ __forceinline__ void emit(const Finished& finished, const State& state, int width) {
    const auto emit_all = [&]<Access kAccess>(Accessed<kAccess> access) {
      for_each_pack<kPack>(access, visible_, [&]<int N>(plan::PackSize<N>, int place) {
        ops::Place<T> places[N];
        T values[N];
        load(access, place, places);
        emit_places(values, places, finished, state, row_.inputs.scaling, arguments_.constants);
        store(access, place, values);
      });
      if constexpr (Variant::may_have(kLengths) || Variant::may_have(kTarget)) fill_hidden(access, width);
    };
    const bool is_direct = plan_.staging[kOut].method == plan::CopyMethod::direct;
    if (kMayGroup && groups().emits) {
      out_row_ = is_direct ? row_.values.address(kOut) : source_.out_row();
      return emit_all(InGroups{});
    }
    is_direct ? emit_all(ToGlobal{}) : emit_all(Singly{});
  }

 private:
  using Reading = std::conditional_t<kDropsMask, typename Variant::Maskless, Variant>;
  [[nodiscard]] __device__ plan::Grouping groups() const { return kDropsMask ? plan_.maskless_groups : plan_.groups; }

  enum class Access : std::uint8_t { singly, in_groups, to_global };
  template <Access kAccess>
  using Accessed = std::integral_constant<Access, kAccess>;
  static constexpr bool kMayGroup = Source::kIsStaged && sizeof(T) == 4;
  static constexpr bool kScoresLate = !Variant::offers(plan::kSpans) && sizeof(T) == 4 && Op::kGiven == 0;
  using Singly = Accessed<Access::singly>;
  using InGroups = Accessed<kMayGroup ? Access::in_groups : Access::singly>;
  using ToGlobal = Accessed<Access::to_global>;

  // Packs are as large as the registers and the instruction cache allow.
  static constexpr bool kHasOneInput =
      !Variant::may_have(kBias) && !Reading::may_have(kMask) && !Variant::kGeneral && Op::kOperands == 0;
  static constexpr int kPack = (kHasOneInput ? 16 : 8) / (sizeof(T) == 8 ? 2 : 1);

  template <int kLargest, Access kAccess, class Take>
  __device__ __forceinline__ void for_each_pack(Accessed<kAccess> /*access*/, plan::Range range, Take&& take) const {
    if constexpr (kAccess == Access::in_groups) {
      plan::for_each_pack_of_groups<kLargest>(plan_.map.lane_bits, lane_, range, source_.phase(), take);
    } else {
      plan::for_each_pack<Variant::kGeneral ? plan::kGroup : kLargest>(plan_.map.lane_bits, lane_, range, take);
    }
  }

  template <bool kIsScored = true, Access kAccess, int N>
  __device__ __forceinline__ void load(Accessed<kAccess> /*access*/, int place, ops::Place<T> (&places)[N]) const {
    constexpr bool kGroups = kAccess == Access::in_groups;
    load_places<Reading, kIsScored>(places, plan_, arguments_, row_.inputs.scaling,
                                    [&]<class Stored>(Stored, Slot slot, auto&& keep) {
                                      source_.template fetch<Stored, N, kGroups>(slot, place, keep);
                                    });
    if constexpr (Op::kHasTarget) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int in_group = kGroups ? i % plan::kGroup : 0;
        places[i].is_target =
            target_ - place - plan::place_in_pack(kGroups, plan_.map.lane_bits, i - in_group) == in_group;
      }
    }
  }

  template <Access kAccess, int N>
  __device__ __forceinline__ void store(Accessed<kAccess> /*access*/, int place, const T (&values)[N]) const {
    if constexpr (kAccess == Access::to_global) {
      store_directly(row_.values, place, values, N);
    } else if constexpr (kAccess == Access::singly) {
      source_.template store<false>(place, values);
    } else {
      Variant::template visit_storage<kOut>(plan_, [&]<class Stored>(Stored) {
        Stored* const first = reinterpret_cast<Stored*>(out_row_) + static_cast<unsigned>(place);
        if constexpr (N == 1) *first = convert<Stored>(values[0]);
#pragma unroll
        for (int i = 0; i + plan::kGroup <= N; i += plan::kGroup) {
          const unsigned offset = plan::place_in_pack(true, plan_.map.lane_bits, i);
          *reinterpret_cast<Group<Stored>*>(first + offset) = Group<Stored>::from(values + i);
        }
      });
    }
  }

  template <Access kAccess>
  __device__ __forceinline__ void fill_hidden(Accessed<kAccess> access, int width) const {
    SUMEXP_NO_UNROLL
    for (plan::Range range = {visible_.end, width}, next = {0, visible_.begin}; range.begin < range.end || next.end > 0;
         range = next, next = {}) {
      for_each_pack<plan::kGroup>(access, range, [&]<int N>(plan::PackSize<N>, int place) {
        T values[N];
        for (T& value : values) value = static_cast<T>(Op::kHiddenValue);
        store(access, place, values);
      });
    }
  }

  const TileArguments<T, Plan>& arguments_;
  const Plan& plan_;
  const TileRow<Variant>& row_;
  const Source& source_;
  int lane_;
  plan::Range visible_;
  int target_;
  std::byte* out_row_ = nullptr;  // groups go to shared or global memory by the same instructions
};

}  // namespace sumexp::gpu
