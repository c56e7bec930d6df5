#include "cpu/vector/transpose.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

#if HWY_TARGET != HWY_SCALAR

// Shuffles are cheap within 16 bytes, so the vectors are treated as stacks of small squares of this side.
template <class T>
constexpr int kSide = 16 / sizeof(T);

template <class D, class T>
SUMEXP_INLINE hn::Vec<D> load_stack(D tag, const T* source, std::int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == kSide<T>) {
    return hn::LoadU(tag, source);
  } else {
    const hn::Half<D> half;
    const T* upper = source + stride * (hn::MaxLanes(half) / kSide<T>);
    return hn::Combine(tag, load_stack(half, upper, stride), load_stack(half, source, stride));
  }
}

template <class D, class T>
SUMEXP_INLINE void store_stack(D tag, hn::Vec<D> value, T* destination, std::int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == kSide<T>) {
    hn::StoreU(value, tag, destination);
  } else {
    const hn::Half<D> half;
    store_stack(half, hn::LowerHalf(half, value), destination, stride);
    store_stack(half, hn::UpperHalf(half, value), destination + stride * (hn::MaxLanes(half) / kSide<T>), stride);
  }
}

template <class T>
SUMEXP_INLINE void transpose_squares(hn::Vec<Tag<T>>* vectors) {
  constexpr int kHalf = kSide<T> / 2;
#pragma GCC unroll 16
  for (int reach = 1; reach < kSide<T>; reach *= 2) {
    hn::Vec<Tag<T>> mixed[kSide<T>];
#pragma GCC unroll 16
    for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = hn::InterleaveLower(Tag<T>(), vectors[i], vectors[i + kHalf]);
      mixed[2 * i + 1] = hn::InterleaveUpper(Tag<T>(), vectors[i], vectors[i + kHalf]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide<T>; ++i) vectors[i] = mixed[i];
  }
}

// Calls `body(start)` for spans of `step` that cover [0, count). The last overlaps its neighbour.
template <class Body>
SUMEXP_INLINE void cover(int count, int step, Body body) {
  for (int start = 0; start < count; start += step) body(std::min(start, count - step));
}

// Reads short pieces of many lines, and writes whole vectors.
template <class T>
void gather_lines(Plane<const T> from, int lines, int count, Plane<T> to) {
  cover(lines, kLanes<T>, [&](int line) SUMEXP_INLINE_LAMBDA {
    cover(count, kSide<T>, [&](int index) SUMEXP_INLINE_LAMBDA {
      hn::Vec<Tag<T>> vectors[kSide<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kSide<T>; ++i) {
        vectors[i] = load_stack(Tag<T>(), from.line(line + i) + index, from.pitch * kSide<T>);
      }
      transpose_squares<T>(vectors);
#pragma GCC unroll 16
      for (int i = 0; i < kSide<T>; ++i) store<T>(vectors[i], to.line(index + i) + line);
    });
  });
}

// Reads whole vectors, and writes short pieces of many lines.
template <class T>
void scatter_lines(Plane<const T> from, int lines, int count, Plane<T> to) {
  cover(count, kLanes<T>, [&](int index) SUMEXP_INLINE_LAMBDA {
    cover(lines, kSide<T>, [&](int line) SUMEXP_INLINE_LAMBDA {
      hn::Vec<Tag<T>> vectors[kSide<T>];
#pragma GCC unroll 16
      for (int i = 0; i < kSide<T>; ++i) vectors[i] = load(from.line(line + i) + index).raw;
      transpose_squares<T>(vectors);
#pragma GCC unroll 16
      for (int i = 0; i < kSide<T>; ++i) {
        store_stack(Tag<T>(), vectors[i], to.line(index + i) + line, to.pitch * kSide<T>);
      }
    });
  });
}

// For dense pairs and triples, which are too short for a square.
template <class T>
void deinterleave(Plane<const T> from, int lines, int count, Plane<T> to) {
  cover(lines, kLanes<T>, [&](int line) SUMEXP_INLINE_LAMBDA {
    hn::Vec<Tag<T>> vectors[3];
    if (count == 2) {
      hn::LoadInterleaved2(Tag<T>(), from.line(line), vectors[0], vectors[1]);
    } else {
      hn::LoadInterleaved3(Tag<T>(), from.line(line), vectors[0], vectors[1], vectors[2]);
      store<T>(vectors[2], to.line(2) + line);
    }
    store<T>(vectors[0], to.line(0) + line);
    store<T>(vectors[1], to.line(1) + line);
  });
}

template <class T>
void interleave(Plane<const T> from, int lines, int count, Plane<T> to) {
  cover(count, kLanes<T>, [&](int index) SUMEXP_INLINE_LAMBDA {
    const auto of_line = [&](int line) SUMEXP_INLINE_LAMBDA { return load(from.line(line) + index).raw; };
    if (lines == 2) {
      hn::StoreInterleaved2(of_line(0), of_line(1), Tag<T>(), to.line(index));
    } else {
      hn::StoreInterleaved3(of_line(0), of_line(1), of_line(2), Tag<T>(), to.line(index));
    }
  });
}

#endif

}  // namespace

template <class T>
void transpose(Plane<const T> from, int lines, int count, Plane<T> to) {
#if HWY_TARGET != HWY_SCALAR
  if (lines >= std::max(count, kLanes<T>)) {
    if ((count == 2 || count == 3) && from.pitch == count) return deinterleave(from, lines, count, to);
    if (count >= kSide<T>) return gather_lines(from, lines, count, to);
  } else if (count >= kLanes<T>) {
    if ((lines == 2 || lines == 3) && to.pitch == lines) return interleave(from, lines, count, to);
    if (lines >= kSide<T>) return scatter_lines(from, lines, count, to);
  }
#endif
  for (int i = 0; i < lines; ++i) {
    for (int j = 0; j < count; ++j) to.line(j)[i] = from.line(i)[j];
  }
}

template void transpose(Plane<const std::uint8_t>, int, int, Plane<std::uint8_t>);
template void transpose(Plane<const std::uint16_t>, int, int, Plane<std::uint16_t>);
template void transpose(Plane<const float>, int, int, Plane<float>);
template void transpose(Plane<const double>, int, int, Plane<double>);

}  // namespace sumexp::host::SUMEXP_TARGET
