#pragma once

#include <cstring>

#include "core/convert.hpp"
#include "cuda/topk/keys.cuh"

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

// N places in registers. Halves stay in pairs. Those that the row lacks or leaves out are held as kNothing.
template <class Holding, int N>
struct HeldPack {
  using Held = typename Holding::Held;
  using T = typename Holding::T;
  static constexpr int kVectors = N * sizeof(Held) / sizeof(uint4);

  __device__ __forceinline__ static Held nothing() {
    if constexpr (Holding::kScored) return ops::key_of_rank<T>(0);
    constexpr auto kMinusInfinity = Held(-ops::kInfinity);
    return kMinusInfinity;
  }

  __device__ __forceinline__ void assign(const Held (&values)[N]) { memcpy(words, values, sizeof(words)); }
  __device__ __forceinline__ void set_vector(int i, uint4 vector) {
    memcpy(words + i * sizeof(uint4) / sizeof(Word), &vector, sizeof(uint4));
  }
  [[nodiscard]] __device__ __forceinline__ uint4 vector(int i) const {
    uint4 vector;
    memcpy(&vector, words + i * sizeof(uint4) / sizeof(Word), sizeof(uint4));
    return vector;
  }

  [[nodiscard]] __device__ __forceinline__ ops::Rank<T> rank(int i, T gain) const { return rank_of(at(i), gain); }

  [[nodiscard]] __device__ __forceinline__ ops::Rank<T> best_rank(T gain) const {
    if constexpr (Holding::kScored) {
      ops::Rank<T> best = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) best = max(best, rank(i, gain));
      return best;
    } else {
      Word best = words[0];
#pragma unroll
      for (int i = 1; i < kWords; ++i) best = max_or_nan(best, words[i]);
      if constexpr (kIsHalf<Held>) best = max_or_nan(best, best >> 16);
      return rank_of(value_of(best, 0), gain);
    }
  }

  // Adds the places to a state whose peak none of them exceeds. Only a logarithm needs those at the peak apart.
  __device__ __forceinline__ void add_to(TopkState<T>& state, const ops::Scaling<T>& scaling,
                                         const ops::Constants<T>& constants, bool log) const {
    const auto add = [&]<class Op>(Op, T* totals) {
      T sums[Op::kSums];
      for (T& sum : sums) sum = T(-0.0);  // the one zero that the compiler may leave out of an addition
#pragma unroll
      for (int i = 0; i < N; ++i) {
        ops::Place<T> place;
        place.key = at(i);
        if constexpr (Holding::kScored) {
          place = place_of_ordinal(place.key);
        } else {
          ops::score<Op>(place, scaling);
        }
        ops::weigh(place, state, scaling);
        Op::fold(sums, place, constants);
      }
      for (int i = 0; i < Op::kSums; ++i) totals[i] += sums[i];
    };
    log ? add(ops::LogSoftmax{}, state.sums()) : add(ops::Softmax{}, state.sums() + 1);
  }

 private:
  using Word = std::conditional_t<kIsHalf<Held>, std::uint32_t, Held>;
  static constexpr int kWords = N * sizeof(Held) / sizeof(Word);

  __device__ __forceinline__ static T value_of(Word word, int half) {
    if constexpr (std::is_same_v<Held, BFloat16>) {
      return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
    } else if constexpr (std::is_same_v<Held, Float16>) {
      return half == 0 ? __low2float(reinterpret_cast<__half2&>(word)) : __high2float(reinterpret_cast<__half2&>(word));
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

  __device__ __forceinline__ static Word max_or_nan(Word a, Word b) {
    if constexpr (kIsHalf<Held>) {
      using Pair = std::conditional_t<std::is_same_v<Held, Float16>, __half2, __nv_bfloat162>;
      Pair higher = __hmax2_nan(reinterpret_cast<Pair&>(a), reinterpret_cast<Pair&>(b));
      return reinterpret_cast<Word&>(higher);
    }
#if __CUDA_ARCH__ >= 800
    if constexpr (std::is_same_v<Held, float>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return b > a || b != b ? b : a;
  }

  Word words[kWords];
};

}  // namespace sumexp::gpu
