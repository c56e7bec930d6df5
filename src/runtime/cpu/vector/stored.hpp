#pragma once

#include <cstdint>
#include <type_traits>

#include "core/convert.hpp"
#include "runtime/cpu/vector/vector.hpp"

// Vectors from and to arrays of a narrower floating type, converted in registers and rounded to nearest even.
namespace sumexp::host::SUMEXP_TARGET {

// Highway's float16 conversions round correctly only where the processor does them.
inline constexpr bool kHasFloat16 = SUMEXP_HAS_AVX2 || HWY_ARCH_ARM_A64;

// Whether load_as_vector and store_as take the pair.
template <class T, class Stored>
inline constexpr bool kConvertsInRegisters =
    std::is_same_v<T, Stored> || (std::is_same_v<T, double> && std::is_same_v<Stored, float> && kLanes<T> > 1) ||
    (std::is_same_v<T, float> &&
     (std::is_same_v<Stored, BFloat16> || (std::is_same_v<Stored, Float16> && kHasFloat16)));

// As many halves as a vector has floats.
using HalfTag = hn::Rebind<std::uint16_t, Tag<float>>;
using HalfBits = hn::Vec<HalfTag>;

SUMEXP_INLINE HalfBits load_bits(const std::uint16_t* source, Whole /*span*/) { return hn::LoadU(HalfTag(), source); }

SUMEXP_INLINE void store_bits(HalfBits bits, std::uint16_t* destination, Whole /*span*/) {
  hn::StoreU(bits, HalfTag(), destination);
}

SUMEXP_INLINE HalfBits load_bits(const std::uint16_t* source, Partial span) {
#if SUMEXP_HAS_AVX512
  return hn::MaskedLoad(hn::FirstN(HalfTag(), span.count), HalfTag(), source);
#else
  std::uint16_t lanes[kLanes<float>] = {};
  copy_first_lanes<kLanes<float>>(source, lanes, span.count);
  return load_bits(lanes, Whole{});
#endif
}

SUMEXP_INLINE void store_bits(HalfBits bits, std::uint16_t* destination, Partial span) {
#if SUMEXP_HAS_AVX512
  hn::BlendedStore(bits, hn::FirstN(HalfTag(), span.count), HalfTag(), destination);
#else
  std::uint16_t lanes[kLanes<float>];
  store_bits(bits, lanes, Whole{});
  copy_first_lanes<kLanes<float>>(lanes, destination, span.count);
#endif
}

// Between float and double, the span must be whole.
template <class T, class Stored, class Span = Whole>
SUMEXP_INLINE Vector<T> load_as_vector(const Stored* source, Span span = {}) {
  if constexpr (std::is_same_v<T, Stored>) {
    return load(source, span);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const auto words = hn::PromoteTo(hn::RebindToUnsigned<Tag<T>>(), load_bits(&source->bits, span));
    return hn::BitCast(Tag<T>(), hn::ShiftLeft<16>(words));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return hn::PromoteTo(Tag<T>(), hn::BitCast(hn::Rebind<hwy::float16_t, Tag<T>>(), load_bits(&source->bits, span)));
  } else {
    static_assert(std::is_same_v<Span, Whole>);
    return hn::PromoteTo(Tag<T>(), hn::LoadU(hn::Rebind<Stored, Tag<T>>(), source));
  }
}

template <class T, class Stored, class Span = Whole>
SUMEXP_INLINE void store_as(Vector<T> value, Stored* destination, Span span = {}) {
  if constexpr (std::is_same_v<T, Stored>) {
    store(value, destination, span);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    const hn::RebindToUnsigned<Tag<T>> words;
    const auto bits = hn::BitCast(words, value.raw);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, odd), hn::Set(words, 0x7fff)));
    const auto is_number = hn::RebindMask(words, hn::Eq(value.raw, value.raw));
    store_bits(hn::TruncateTo(HalfTag(), hn::IfThenElse(is_number, rounded, hn::Set(words, 0x7fc0))),
               &destination->bits, span);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    store_bits(hn::BitCast(HalfTag(), hn::DemoteTo(hn::Rebind<hwy::float16_t, Tag<T>>(), value.raw)),
               &destination->bits, span);
  } else {
    static_assert(std::is_same_v<Span, Whole>);
    const hn::Rebind<Stored, Tag<T>> narrow;
    hn::StoreU(hn::DemoteTo(narrow, value.raw), narrow, destination);
  }
}

}  // namespace sumexp::host::SUMEXP_TARGET
