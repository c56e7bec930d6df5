// Built with -O3: the compiler vectorizes the plain loops here.
#include <cstring>

#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/vector/lookahead.hpp"
#include "runtime/cpu/vector/stored.hpp"
#include "runtime/cpu/vector/transpose.hpp"
#include "tensor/cpu/matrix.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// Calls `body(start, count)` for spans of `step` that cover [0, size). The last takes what would be left over.
template <class Body>
SUMEXP_INLINE void for_each_span(int size, int step, Body body) {
  for (int start = 0, count = 0; start < size; start += count) {
    count = size - start < 2 * step ? size - start : step;
    body(start, count);
  }
}

// In strips one cache line of the source wide. With more lines open, those a power of two apart evict each other.
template <class T>
void transpose_matrix(const Matrix& from, const Matrix& to, Extent extent) {
  constexpr int kStrip = kCacheLine / sizeof(T);
  const Plane<const T> source{from.line<const T>(0), from.x_stride};
  const Plane<T> destination{to.line<T>(0), to.y_stride};
  const bool is_source_short = from.x_stride == extent.y && extent.y < 2 * kStrip;
  if (extent.x <= kLongestShortLine || is_source_short) return transpose(source, extent.x, extent.y, destination);
  for_each_span(extent.y, kStrip, [&](int y, int height) {
    for_each_span(extent.x, std::max(kStrip, 32), [&](int x, int width) {
      for (int i = x; i < x + width; ++i) fetch_beyond<kSecondCache>(source.line(i) + y, 2 * kCacheLine);
      transpose<T>({source.line(x) + y, source.pitch}, width, height, {destination.line(y) + x, destination.pitch});
    });
  });
}

template <class T>
void move_as(const Matrix& from, const Matrix& to, Extent extent) {
  const int width = extent.x;
  const std::int64_t from_step = from.x_stride;
  const std::int64_t to_step = to.x_stride;
  const auto each_line = [&](auto body) SUMEXP_INLINE_LAMBDA {
    for (int y = 0; y < extent.y; ++y) body(from.line<const T>(y), to.line<T>(y));
  };
  const auto each_element = [&](auto read_step, auto write_step) SUMEXP_INLINE_LAMBDA {
    each_line([&](const T* __restrict source, T* __restrict destination) SUMEXP_INLINE_LAMBDA {
      for (int x = 0; x < width; ++x) destination[x * write_step] = source[x * read_step];
    });
  };
  using One = std::integral_constant<int, 1>;

  if (to_step != 1) return each_element(from_step, to_step);
  if (from_step == 1 && width * sizeof(T) >= 32) {
    return each_line([&](const T* source, T* destination) { std::memcpy(destination, source, width * sizeof(T)); });
  }
  if (from.y_stride == 1 && extent.y > 1 && std::abs(from_step) > 1) return transpose_matrix<T>(from, to, extent);
  if (width < 8 && extent.y > width) return move_as<T>(from.transposed(), to.transposed(), {extent.y, width});
  if (from_step == 0) return each_element(std::integral_constant<int, 0>(), One());
  if (from_step == -1) return each_element(std::integral_constant<int, -1>(), One());
  if (from_step == 2) return each_element(std::integral_constant<int, 2>(), One());
  each_element(from_step, One());
}

template <class T, class From, class To>
bool convert_through(Buffer from, Buffer to, int count) {
  if constexpr (kConvertsInRegisters<T, From> && kConvertsInRegisters<T, To>) {
    if (from.dtype != dtype_of<From> || to.dtype != dtype_of<To>) return false;
    const auto* source = static_cast<const From*>(from.data);
    auto* destination = static_cast<To*>(to.data);
    if (count < kLanes<T>) return false;
    for (int i = 0; i < count; i += kLanes<T>) {
      const int at = std::min(i, count - kLanes<T>);
      store_as(load_as_vector<T>(source + at), destination + at);
    }
    return true;
  }
  return false;
}

template <class T, class Narrow>
bool convert_either_way(Buffer from, Buffer to, int count) {
  return convert_through<T, T, Narrow>(from, to, count) || convert_through<T, Narrow, T>(from, to, count);
}

}  // namespace

void move_matrix(const Matrix& from, const Matrix& to, Extent extent) {
  if (to.x_stride != 1 && to.y_stride == 1)
    return move_matrix(from.transposed(), to.transposed(), {extent.y, extent.x});
  switch (size_of(from.dtype)) {
    case 1: return move_as<std::uint8_t>(from, to, extent);
    case 2: return move_as<std::uint16_t>(from, to, extent);
    case 4: return move_as<float>(from, to, extent);
    default: return move_as<double>(from, to, extent);
  }
}

bool convert_floats(Buffer from, Buffer to, int count) {
  return convert_either_way<float, BFloat16>(from, to, count) || convert_either_way<float, Float16>(from, to, count) ||
         convert_either_way<double, float>(from, to, count) ||
         convert_through<float, Float16, BFloat16>(from, to, count) ||
         convert_through<float, BFloat16, Float16>(from, to, count);
}

}  // namespace sumexp::host::SUMEXP_TARGET
