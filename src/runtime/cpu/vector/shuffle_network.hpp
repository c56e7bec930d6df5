#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "runtime/cpu/vector/vector.hpp"

// Transposes a matrix that lies in a few registers. Riffling an array, as one riffles a deck of cards, doubles each
// index modulo the last. So a riffle for each bit of the lane number turns `lanes` lines of any length into as many
// vectors, at one shuffle a vector each. Highway 1.0 has no shuffle of two whole vectors, so these are the compiler's.
namespace sumexp::host::SUMEXP_TARGET {

template <class T, int kCount>
class ShuffleNetwork {
 public:
  // Only AVX-512 shuffles across 16 bytes at no extra cost.
  static constexpr int kWidth = (SUMEXP_HAS_AVX512 && sizeof(T) > 1 ? 64 : 16) / sizeof(T);

  // `address(i)` gives the place of vector i.
  template <class Address>
  SUMEXP_INLINE void load(Address address) {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) std::memcpy(&vectors_[i], address(i), sizeof(Register));
  }

  template <class Address>
  SUMEXP_INLINE void store(Address address) const {
#pragma GCC unroll 32
    for (int i = 0; i < kCount; ++i) std::memcpy(address(i), &vectors_[i], sizeof(Register));
  }

  // From kWidth lines of kCount elements to kCount lines of kWidth, or back.
  template <bool kToVectors>
  SUMEXP_INLINE void transpose() {
    // Dividing an index by kCount comes to the same as multiplying it by kWidth.
    constexpr bool kDivides = std::has_single_bit(unsigned{kCount}) && kCount < kWidth;
#pragma GCC unroll 8
    for (int factor = 1; factor < (kDivides ? kCount : kWidth); factor *= 2) {
      pass<kToVectors != kDivides>(std::make_integer_sequence<int, kCount>());
    }
  }

 private:
  using Register [[gnu::vector_size(kWidth * sizeof(T))]] = T;
  static constexpr int kHalf = kCount * kWidth / 2;

  template <bool kRiffles>
  static constexpr int source_of(int index) {
    if (kRiffles) return index / 2 + index % 2 * kHalf;
    return index % kHalf * 2 + index / kHalf;
  }

  // The first and the last lane of a vector come from the two that feed it.
  template <bool kRiffles, int kVector, int... kLane>
  [[nodiscard]] SUMEXP_INLINE Register shuffled(std::integer_sequence<int, kLane...> /*lanes*/) const {
    constexpr int kFirst = source_of<kRiffles>(kVector * kWidth) / kWidth;
    constexpr int kLast = source_of<kRiffles>(kVector * kWidth + kWidth - 1) / kWidth;
    constexpr auto kPick = [](int source) { return source % kWidth + (source / kWidth == kFirst ? 0 : kWidth); };
#ifdef __clang__
    return __builtin_shufflevector(vectors_[kFirst], vectors_[kLast],
                                   kPick(source_of<kRiffles>(kVector * kWidth + kLane))...);
#else
    using Picks = decltype(Register{} < Register{});
    return __builtin_shuffle(vectors_[kFirst], vectors_[kLast],
                             Picks{kPick(source_of<kRiffles>(kVector * kWidth + kLane))...});
#endif
  }

  template <bool kRiffles, int... kVector>
  SUMEXP_INLINE void pass(std::integer_sequence<int, kVector...> /*vectors*/) {
    const Register results[] = {shuffled<kRiffles, kVector>(std::make_integer_sequence<int, kWidth>())...};
    ((vectors_[kVector] = results[kVector]), ...);
  }

  Register vectors_[kCount];
};

}  // namespace sumexp::host::SUMEXP_TARGET
