// Built with -O3: the compiler vectorizes the plain loops here.
#include "ops/binary/math.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/vector/lookahead.hpp"
#include "runtime/cpu/vector/stored.hpp"
#include "tensor/cpu/matrix.hpp"
#include "tensor/cpu/vector/power.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

constexpr std::uintptr_t kAheadBytes = 4096;

template <class C, BinaryOp kOp, bool kRepeatsB>
void apply_to_lines(const Matrix& a, const Matrix& b, const Matrix& out, Extent extent) {
  using Result = decltype(ops::apply<kOp>(C{}, C{}));
  for (int y = 0; y < extent.y; ++y) {
    const C* first = a.line<const C>(y);
    const C* second = b.line<const C>(y);
    const C repeated = *second;
    auto* results = out.line<Result>(y);
    const auto apply = [&](int begin, int count) SUMEXP_INLINE_LAMBDA {
#pragma GCC ivdep  // the result is apart from the inputs, or exactly one of them
      for (int x = begin; x < begin + count; ++x)
        results[x] = ops::apply<kOp>(first[x], kRepeatsB ? repeated : second[x]);
    };
    int x = 0;
    if constexpr (kOp == BinaryOp::power && std::is_floating_point_v<C>) {
      x = raise_to_powers<kRepeatsB>(first, second, results, extent.x);
    } else {
      // Enough elements that the compiler vectorizes their loop, rather than unrolling it.
      for (constexpr int kStep = 64; x + kStep <= extent.x; x += kStep) {
        for (std::size_t i = 0; i < kStep; i += kCacheLine / sizeof(C)) {
          fetch_beyond<kFirstCache>(first + x + i, kAheadBytes);
          if (!kRepeatsB) fetch_beyond<kFirstCache>(second + x + i, kAheadBytes);
        }
        apply(x, kStep);
      }
    }
    apply(x, extent.x - x);
  }
}

// Halves convert in registers, a vector at a time. A repeated `b` is float32.
template <class Half, BinaryOp kOp>
void apply_to_halves(const Matrix& a, const Matrix& b, const Matrix& out, Extent extent) {
  constexpr int kCount = kLanes<float>;
  const bool repeats_b = b.x_stride == 0;
  for (int y = 0; y < extent.y; ++y) {
    const Half* first = a.line<const Half>(y);
    const Half* second = b.line<const Half>(y);
    const float repeated = repeats_b ? *b.line<const float>(y) : 0;
    Half* results = out.line<Half>(y);
    int x = 0;
    if constexpr (kConvertsInRegisters<float, Half>) {
      for (; x + kCount <= extent.x; x += kCount) {
        fetch_beyond<kFirstCache>(first + x, kAheadBytes);
        if (!repeats_b) fetch_beyond<kFirstCache>(second + x, kAheadBytes);
        const Vector<float> other = repeats_b ? Vector<float>(repeated) : load_as_vector<float>(second + x);
        store_as(ops::arithmetic<kOp>(load_as_vector<float>(first + x), other), results + x);
      }
    }
    for (; x < extent.x; ++x) {
      results[x] = Half(ops::arithmetic<kOp, float>(first[x], repeats_b ? repeated : static_cast<float>(second[x])));
    }
  }
}

}  // namespace

void apply_to_matrices(BinaryOp op, Arithmetic arithmetic, const Matrix& a, const Matrix& b, const Matrix& out,
                       Extent extent) {
  visit_arithmetic(arithmetic, [&]<class C>(C) {
    if constexpr (sizeof(C) <= sizeof(double)) {
      ops::visit_binary<C>(op, [&]<BinaryOp kOp>() {
        if constexpr (std::is_same_v<C, float> && ops::is_arithmetic(kOp)) {
          if (a.dtype == DType::bfloat16) return apply_to_halves<BFloat16, kOp>(a, b, out, extent);
          if (a.dtype == DType::float16) return apply_to_halves<Float16, kOp>(a, b, out, extent);
        }
        (b.x_stride == 0 ? apply_to_lines<C, kOp, true> : apply_to_lines<C, kOp, false>)(a, b, out, extent);
      });
    }
  });
}

}  // namespace sumexp::host::SUMEXP_TARGET
