#pragma once

#include "select/plan/topk_plan.hpp"
#include "select/rank.hpp"

namespace sumexp::gpu {

inline constexpr unsigned kWholeWarp = ~0U;
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
inline constexpr bool kHasFastDoubles = true;
#else
inline constexpr bool kHasFastDoubles = false;
#endif

using ops::ordinal_of, ops::rank_of_ordinal;

template <class T>
__device__ __forceinline__ ops::Place<T> place_of_ordinal(T ordinal) {
  ops::Place<T> place;
  place.key = ordinal;
  ops::hide(place, std::bit_cast<ops::Rank<T>>(ordinal) == ~ops::Rank<T>{0});
  return place;
}

// A place's rank above its inverted index, so that no two are equal and the greater comes first. Zeros are no place.
// A key of one word loses the rank's low bits, which must be empty in the ordinal.
template <class T, int kWords, int kIndexBits>
class alignas(kWords == 3 ? 4 : 4 * kWords) SortKey {
 public:
  using Rank = ops::Rank<T>;
  using Index = std::conditional_t<kIndexBits <= 32, std::uint32_t, std::uint64_t>;

  __device__ __forceinline__ static SortKey of(Rank rank, Index index) {
    const Number number =
        kWords == 1 ? (rank | kIndexMask) - index : (Number{rank} << kIndexBits) + (kIndexMask - index);
    SortKey key;
#pragma unroll
    for (int i = 0; i < kWords; ++i) key.words_[i] = static_cast<std::uint32_t>(number >> 32 * i);
    return key;
  }

  __device__ __forceinline__ explicit operator bool() const { return number() != 0; }
  [[nodiscard]] __device__ __forceinline__ Index index() const { return ~static_cast<Index>(number()) & kIndexMask; }
  [[nodiscard]] __device__ __forceinline__ Rank rank() const {
    if constexpr (kWords == 1) return words_[0] >> 31 != 0 ? words_[0] & ~kIndexMask : words_[0] | kIndexMask;
    return static_cast<Rank>(number() >> kIndexBits);
  }
  [[nodiscard]] __device__ __forceinline__ ops::Place<T> place() const {
    return place_of_ordinal(ops::key_of_rank<T>(rank()));
  }

  __device__ __forceinline__ friend bool operator>(const SortKey& a, const SortKey& b) {
    if constexpr (kWords == 1) {
      return a.words_[0] > b.words_[0];
    } else if constexpr (kWords == 2) {
      return a.high() > b.high();
    } else {
      using Low = std::conditional_t<kWords == 3, std::uint32_t, std::uint64_t>;
      const bool is_low_greater = static_cast<Low>(a.number()) > static_cast<Low>(b.number());
      return (a.high() > b.high()) | ((a.high() == b.high()) & is_low_greater);
    }
  }

  __device__ __forceinline__ friend SortKey either(bool takes_first, const SortKey& first, const SortKey& second) {
    SortKey key;
#pragma unroll
    for (int i = 0; i < kWords; ++i) key.words_[i] = takes_first ? first.words_[i] : second.words_[i];
    return key;
  }
  __device__ __forceinline__ friend SortKey better(const SortKey& a, const SortKey& b) { return either(a > b, a, b); }
  __device__ __forceinline__ friend SortKey better_or_worse(bool is_better, const SortKey& a, const SortKey& b) {
    if constexpr (kWords == 1) return is_better ? better(a, b) : either(a > b, b, a);
    return either((a > b) == is_better, a, b);
  }

  // The key of the lane whose number differs from this one's in the bits of `mask`.
  [[nodiscard]] __device__ __forceinline__ SortKey across(int mask) const {
    SortKey key;
#pragma unroll
    for (int i = 0; i < kWords; ++i) key.words_[i] = __shfl_xor_sync(kWholeWarp, words_[i], mask);
    return key;
  }

 private:
  using Number =
      std::conditional_t<kWords == 1, std::uint32_t, std::conditional_t<kWords == 2, std::uint64_t, __uint128_t>>;
  static constexpr Index kIndexMask = ~Index{0} >> (8 * sizeof(Index) - kIndexBits);

  [[nodiscard]] __device__ __forceinline__ Number number() const {
    Number number = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) number |= Number{words_[i]} << 32 * i;
    return number;
  }

  // The top two words. With two bits to spare they keep their order as a double, which the integer unit need not
  // compare.
  [[nodiscard]] __device__ __forceinline__ auto high() const {
    const std::uint64_t bits = std::uint64_t{words_[kWords - 1]} << 32 | words_[kWords - 2];
    return std::bit_cast<std::conditional_t<kHasFastDoubles && kIndexBits <= 30, double, std::uint64_t>>(bits);
  }

  std::uint32_t words_[kWords];
};

template <class T>
using LongKey = SortKey<T, sizeof(T) / 2, 8 * sizeof(T)>;

template <class Held>
using ShortKey = std::conditional_t<sizeof(Held) == 8, SortKey<double, 3, 30>,
                                    SortKey<float, sizeof(Held) / 2, plan::kShortIndexBits>>;

// Joins the values of 2^`lane_bits` neighbouring lanes, and gives each of them the result. The whole warp calls it.
template <class Value, class Join>
__device__ __forceinline__ Value join_lanes(Value value, int lane_bits, Join&& join) {
  SUMEXP_NO_UNROLL
  for (int mask = 1 << lane_bits >> 1; mask > 0; mask >>= 1) {
    if constexpr (std::is_arithmetic_v<Value>) {
      value = join(value, __shfl_xor_sync(kWholeWarp, value, mask));
    } else {
      value = join(value, value.across(mask));
    }
  }
  return value;
}

template <class Value>
__device__ __forceinline__ Value sum_lanes(Value value, int lane_bits) {
  return join_lanes(value, lane_bits, [](Value a, Value b) { return a + b; });
}

// The compiler knows this to be the same in all lanes.
__device__ __forceinline__ int most_in_warp(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  return join_lanes(value, 5, [](int a, int b) { return max(a, b); });
#endif
}

}  // namespace sumexp::gpu
