#pragma once

#include <cstdint>
#include <type_traits>

#include "core/convert.hpp"
#include "cpu/vector/vector.hpp"

// Whole vectors from and to arrays of a narrower floating type, converted in registers and rounded to nearest even.
namespace sumexp::host::SUMEXP_TARGET {

// Highway's float16 conversions round correctly only where the processor does them.
inline constexpr bool kHasFloat16 = SUMEXP_HAS_AVX2 || HWY_ARCH_ARM_A64;

// Whether load_as_vector and store_as take the pair.
template <class T, class Stored>
inline constexpr bool kConvertsInRegisters =
    std::is_same_v<T, Stored> || (std::is_same_v<T, double> && std::is_same_v<Stored, float> && kLanes<T> > 1) ||
    (std::is_same_v<T, float> &&
     (std::is_same_v<Stored, BFloat16> || (std::is_same_v<Stored, Float16> && kHasFloat16)));

template <class T, class Stored>
SUMEXP_INLINE Vector<T> load_as_vector(const Stored* source) {
  if constexpr (std::is_same_v<T, Stored>) {
    return load(source);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto bits = hn::LoadU(hn::Rebind<std::uint16_t, Tag<T>>(), &source->bits);
    return hn::BitCast(Tag<T>(), hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<Tag<T>>(), bits)));
  } else {
    using Lane = std::conditional_t<std::is_same_v<Stored, Float16>, hwy::float16_t, Stored>;
    return hn::PromoteTo(Tag<T>(), hn::LoadU(hn::Rebind<Lane, Tag<T>>(), reinterpret_cast<const Lane*>(source)));
  }
}

template <class T, class Stored>
SUMEXP_INLINE void store_as(Vector<T> value, Stored* destination) {
  if constexpr (std::is_same_v<T, Stored>) {
    store(value, destination);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const hn::RebindToUnsigned<Tag<T>> words;
    const hn::Rebind<std::uint16_t, Tag<T>> halves;
    const auto bits = hn::BitCast(words, value.raw);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(words, 0x7fff)));
    const auto is_number = hn::RebindMask(words, hn::Eq(value.raw, value.raw));
    const auto result = hn::IfThenElse(is_number, rounded, hn::Set(words, 0x7fc0));
    hn::StoreU(hn::TruncateTo(halves, result), halves, &destination->bits);
  } else {
    using Lane = std::conditional_t<std::is_same_v<Stored, Float16>, hwy::float16_t, Stored>;
    const hn::Rebind<Lane, Tag<T>> narrow;
    hn::StoreU(hn::DemoteTo(narrow, value.raw), narrow, reinterpret_cast<Lane*>(destination));
  }
}

}  // namespace sumexp::host::SUMEXP_TARGET
