#pragma once

#include <cstring>

#include "core/convert.hpp"
#include "select/cuda/keys.cuh"

namespace sumexp::gpu {

// plan::HeldType, as a kernel knows it. Scored places are held as ordinals.
template <class HeldAs, bool kIsScored>
struct Holding {
  using Held = HeldAs;
  using T = std::conditional_t<std::is_same_v<Held, double>, double, float>;
  static constexpr bool kScored = kIsScored;
};

template <class Visitor>
void visit_holding(plan::HeldType held, Visitor&& visitor) {
  if (!held.is_scored) return visit_floating(held.dtype, [&]<class Held>(Held) { visitor(Holding<Held, false>{}); });
  held.dtype == DType::float64 ? visitor(Holding<double, true>{}) : visitor(Holding<float, true>{});
}

template <class T>
using TopkState = ops::State<ops::LogSoftmax, T>;

// The state of no places, under the peak of a place with this rank.
template <class T>
__device__ __forceinline__ TopkState<T> state_under(ops::Rank<T> rank) {
  TopkState<T> state = TopkState<T>::empty();
  const T key = ops::key_of_rank<T>(rank);
  if (key > state.peaks()[0]) state.peaks()[0] = ops::finite_peak(key);
  return state;
}

// N places in registers. Halves stay in pairs. Those that the row lacks or leaves out are held as `nothing`.
template <class Holding, int N>
struct HeldPack {
  using Held = typename Holding::Held;
  using T = typename Holding::T;
  static constexpr int kPackets = N * sizeof(Held) / sizeof(uint4);

  __device__ __forceinline__ static Held nothing() {
    if constexpr (Holding::kScored) return ops::key_of_rank<T>(0);
    constexpr auto kMinusInfinity = Held(-ops::kInfinity);
    return kMinusInfinity;
  }

  __device__ __forceinline__ void assign(const Held (&values)[N]) { memcpy(words, values, sizeof(words)); }
  __device__ __forceinline__ void set_packet(int i, uint4 packet) {
    memcpy(words + i * (kWords / kPackets), &packet, sizeof(uint4));
  }
  [[nodiscard]] __device__ __forceinline__ uint4 packet(int i) const {
    uint4 packet;
    memcpy(&packet, words + i * (kWords / kPackets), sizeof(uint4));
    return packet;
  }

  [[nodiscard]] __device__ __forceinline__ ops::Rank<T> rank(int i, T gain) const { return rank_of(at(i), gain); }

  [[nodiscard]] __device__ __forceinline__ ops::Rank<T> best_rank(T gain) const {
    return rank_of(value_of(best(), 0), gain);
  }

  struct Taken {
    ops::Rank<T> rank;
    int count;
    unsigned position;  // of one of them
  };

  // Replaces the places with the best value by `nothing`. It may leave NaN.
  __device__ __forceinline__ Taken take_best(T gain) {
    const Word wanted = best();
    unsigned marks = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kIsHalf<Held>) {
        const unsigned equal = __heq2_mask(pair_of(words[i]), pair_of(wanted));
        marks |= equal & kInBothHalves << i;
        words[i] = (words[i] & ~equal) | (nothing().bits * kInBothHalves & equal);
      } else if (words[i] == wanted) {
        marks |= 1U << i;
        words[i] = nothing();
      }
    }
    const unsigned mark = 31 - __clz(static_cast<int>(marks));
    return {rank_of(value_of(wanted, 0), gain), __popc(marks), kIsHalf<Held> ? mark % 16 * 2 + mark / 16 : mark};
  }

  [[nodiscard]] __device__ __forceinline__ ops::Place<T> place(int i, const ops::Scaling<T>& scaling) const {
    if constexpr (Holding::kScored) return place_of_ordinal(at(i));
    ops::Place<T> place;
    place.key = at(i);
    ops::apply_gain(place, scaling);
    return place;
  }

 private:
  using Word = std::conditional_t<kIsHalf<Held>, std::uint32_t, Held>;
  using Pair = std::conditional_t<std::is_same_v<Held, Float16>, __half2, __nv_bfloat162>;
  static constexpr int kWords = N * sizeof(Held) / sizeof(Word);
  static constexpr unsigned kInBothHalves = 0x10001;

  __device__ __forceinline__ static Pair pair_of(Word word) { return reinterpret_cast<Pair&>(word); }

  __device__ __forceinline__ static T value_of(Word word, int half) {
    if constexpr (std::is_same_v<Held, BFloat16>) {
      return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
    } else if constexpr (std::is_same_v<Held, Float16>) {
      return half == 0 ? __low2float(pair_of(word)) : __high2float(pair_of(word));
    } else {
      return word;
    }
  }

  [[nodiscard]] __device__ __forceinline__ T at(int i) const { return value_of(words[i * kWords / N], i % 2); }

  __device__ __forceinline__ static ops::Rank<T> rank_of(T value, T gain) {
    if constexpr (Holding::kScored) return rank_of_ordinal(value);
    ops::Place<T> place;
    place.key = ops::fma(value, gain, T(0));
    // In single precision the GPU makes only the one positive NaN.
    return rank_of_ordinal(sizeof(T) == 4 ? place.key : ordinal_of(place));
  }

  // For halves, twice in one word.
  [[nodiscard]] __device__ __forceinline__ Word best() const {
    Word best = words[0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) best = better(best, words[i]);
    if constexpr (kIsHalf<Held>) best = better(best, best >> 16 | best << 16);
    return best;
  }

  __device__ __forceinline__ static Word better(Word a, Word b) {
    if constexpr (Holding::kScored) return rank_of_ordinal(b) > rank_of_ordinal(a) ? b : a;
    if constexpr (kIsHalf<Held>) {
      Pair higher = __hmax2_nan(pair_of(a), pair_of(b));
      return reinterpret_cast<Word&>(higher);
    }
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Held, float> && !Holding::kScored) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return b > a || b != b ? b : a;
  }

  Word words[kWords];
};

}  // namespace sumexp::gpu
