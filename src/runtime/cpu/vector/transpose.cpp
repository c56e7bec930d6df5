#include "runtime/cpu/vector/transpose.hpp"

#include <array>

#include "runtime/cpu/vector/shuffle_network.hpp"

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

// `lines` short lines without gaps between them become kCount long ones, or the reverse.
template <class T, int kCount, bool kToLong>
void transpose_dense(Plane<const T> from, int lines, Plane<T> to) {
  using Network = ShuffleNetwork<T, kCount>;
  cover(lines, Network::kWidth, [&](int line) SUMEXP_INLINE_LAMBDA {
    const auto in_short = [&](auto plane) {
      return [=](int i) SUMEXP_INLINE_LAMBDA { return plane.data + std::int64_t{line} * kCount + i * Network::kWidth; };
    };
    const auto in_long = [&](auto plane) { return [=](int i) SUMEXP_INLINE_LAMBDA { return plane.line(i) + line; }; };
    Network network;
    kToLong ? network.load(in_short(from)) : network.load(in_long(from));
    network.template transpose<kToLong>();
    kToLong ? network.store(in_long(to)) : network.store(in_short(to));
  });
}

// Without AVX-512, stacks of squares are faster wherever a line fills a square's side.
template <class T>
constexpr int kLongestDense = SUMEXP_HAS_AVX512 && sizeof(T) > 1 ? kLongestShortLine : std::min(kSide<T> - 1, 8);
template <class T>
constexpr int kShortestDense = SUMEXP_HAS_AVX512 && sizeof(T) > 1 ? 2 : 4;

// Returns false, having done nothing, if there is no network for the shape.
template <class T, bool kToLong>
bool try_dense(Plane<const T> from, int lines, int count, Plane<T> to) {
  constexpr int kSizes = std::max(kLongestDense<T> - kShortestDense<T> + 1, 0);
  static constexpr auto kNetworks = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array<void (*)(Plane<const T>, int, Plane<T>), kSizes>{
        transpose_dense<T, kShortestDense<T> + kIndex, kToLong>...};
  }(std::make_integer_sequence<int, kSizes>());
  const bool is_dense = (kToLong ? from.pitch : to.pitch) == count;
  if (!is_dense || count < kShortestDense<T> || count > kLongestDense<T> || lines < ShuffleNetwork<T, 1>::kWidth)
    return false;
  kNetworks[count - kShortestDense<T>](from, lines, to);
  return true;
}

// Squares a whole vector wide touch each cache line once, which matters where lines evict each other.
template <class T>
void transpose_whole_squares(Plane<const T> from, int lines, int count, Plane<T> to) {
  cover(count, kLanes<T>, [&](int index) SUMEXP_INLINE_LAMBDA {
    cover(lines, kLanes<T>, [&](int line) SUMEXP_INLINE_LAMBDA {
      ShuffleNetwork<T, kLanes<T>> network;
      network.load([&](int i) SUMEXP_INLINE_LAMBDA { return from.line(line + i) + index; });
      network.template transpose<true>();
      network.store([&](int i) SUMEXP_INLINE_LAMBDA { return to.line(index + i) + line; });
    });
  });
}

#endif

}  // namespace

template <class T>
void transpose(Plane<const T> from, int lines, int count, Plane<T> to) {
#if HWY_TARGET != HWY_SCALAR
  if (try_dense<T, true>(from, lines, count, to) || try_dense<T, false>(from, count, lines, to)) return;
  if constexpr (SUMEXP_HAS_AVX512 && sizeof(T) >= sizeof(float)) {
    if (std::min(lines, count) >= kLanes<T>) return transpose_whole_squares(from, lines, count, to);
  }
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
