#include "tensor/cpu/products.hpp"

#include "runtime/cpu/vector/stored.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

constexpr int kMostRows = 4;  // with two vectors of sums each, they fit 16 registers

template <class T, class Stored, class Span>
SUMEXP_INLINE Vector<T> load_converted(const Stored* source, Span span) {
  if constexpr (kConvertsInRegisters<T, Stored>) {
    return load_as_vector<T>(source, span);
  } else {
    T lanes[kLanes<T>] = {};
    int count = kLanes<T>;
    if constexpr (std::is_same_v<Span, Partial>) count = span.count;
    for (int i = 0; i < count; ++i) lanes[i] = convert<T>(source[i]);
    return load(lanes);
  }
}

// Calls `body.operator()<rows>(first_row)` for groups that cover the product's rows.
template <class Body>
SUMEXP_INLINE void for_each_row_group(int m, Body body) {
  int row = 0;
  for (; row + kMostRows <= m; row += kMostRows) body.template operator()<kMostRows>(row);
  if (m - row == 3) body.template operator()<3>(row);
  if (m - row == 2) body.template operator()<2>(row);
  if (m - row == 1) body.template operator()<1>(row);
}

// Adds b's rows from `first` up to `last` into kRows x kVectors vectors of the result.
template <class T, class Stored, int kRows, int kVectors, class Span>
SUMEXP_INLINE void add_rows(const Product& product, int row, int column, int first, int last, Span span) {
  const bool starts = first == 0 && !product.epilogue.accumulates;
  const auto result = [&](int i) SUMEXP_INLINE_LAMBDA {
    return product.out.line<T>(row + i / kVectors) + column + i % kVectors * kLanes<T>;
  };
  Vector<T> sums[kRows * kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows * kVectors; ++i) sums[i] = starts ? Vector<T>(T{0}) : load<T>(result(i), span);
  const std::int64_t ahead = (last - first) * product.b.y_stride;
  for (int k = first; k < last; ++k) {
    const Stored* source = product.b.line<Stored>(k) + column;
    const T* factors = product.a.line<T>(row) + k * product.a.x_stride;
    Vector<T> values[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load_converted<T>(source + v * kLanes<T>, span);
      __builtin_prefetch(source + v * kLanes<T> + ahead, 0, 2);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = fma(Vector<T>(factors[i / kVectors * product.a.y_stride]), values[i % kVectors], sums[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows * kVectors; ++i) store<T>(sums[i], result(i), span);
}

template <class T, class Stored>
void by_rows(const Product product) {
  // A few of b's rows at a time are read from end to end, and stay in the first cache for every group of a's rows.
  const int depth = product.n <= 2 * kLanes<T> ? 64 : 8;
  for (int first = 0; first < product.k; first += depth) {
    const int last = std::min(first + depth, product.k);
    const auto add_columns = [&]<int kVectors>(int column, auto span) SUMEXP_INLINE_LAMBDA {
      for_each_row_group(product.m, [&]<int kRows>(int row) SUMEXP_INLINE_LAMBDA {
        add_rows<T, Stored, kRows, kVectors>(product, row, column, first, last, span);
      });
    };
    int column = 0;
    for (; column + 2 * kLanes<T> <= product.n; column += 2 * kLanes<T>) {
      add_columns.template operator()<2>(column, Whole{});
    }
    for (; column < product.n; column += kLanes<T>) {
      add_columns.template operator()<1>(column, Partial{std::min(product.n - column, kLanes<T>)});
    }
  }
}

template <class T, class Stored>
void by_dots(const Product product) {
  for (int column = 0; column < product.n; column += 2) {
    const int width = std::min(2, product.n - column);
    const Stored* const first = product.b.line<Stored>(0) + column * product.b.x_stride;
    const Stored* const columns[2] = {first, first + (width - 1) * product.b.x_stride};
    for_each_row_group(product.m, [&]<int kRows>(int row) SUMEXP_INLINE_LAMBDA {
      Vector<T> sums[kRows * 2];
#pragma GCC unroll 8
      for (Vector<T>& sum : sums) sum = Vector<T>(T{0});
      for_each_vector<T>(product.k, [&](int k, auto span) SUMEXP_INLINE_LAMBDA {
        const Vector<T> values[2] = {load_converted<T>(columns[0] + k, span), load_converted<T>(columns[1] + k, span)};
        for (const Stored* source : columns) __builtin_prefetch(source + k + 4 * product.b.x_stride, 0, 2);
#pragma GCC unroll 8
        for (int i = 0; i < kRows * 2; ++i) {
          sums[i] = fma(load<T>(product.a.line<T>(row + i / 2) + k, span), values[i % 2], sums[i]);
        }
      });
#pragma GCC unroll 8
      for (int i = 0; i < kRows * 2; ++i) {
        if (i % 2 == width) continue;
        T& result = product.out.line<T>(row + i / 2)[column + i % 2];
        result = (product.epilogue.accumulates ? result : 0) + sum_of_lanes(sums[i]);
      }
    });
  }
}

template <class Stored>
using Sum = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

}  // namespace

void multiply_by_rows(const Product& product) {
  visit_floating(product.b.dtype, [&]<class Stored>(Stored) { by_rows<Sum<Stored>, Stored>(product); });
}

void multiply_by_dots(const Product& product) {
  visit_floating(product.b.dtype, [&]<class Stored>(Stored) { by_dots<Sum<Stored>, Stored>(product); });
}

}  // namespace sumexp::host::SUMEXP_TARGET
