// Products of bfloat16 matrices, on processors that multiply pairs of them and add both to a float32 at once.
#include <cstring>

#include "runtime/cpu/vector/stored.hpp"
#include "tensor/cpu/products.hpp"

namespace sumexp::host::SUMEXP_TARGET {

#if SUMEXP_HAS_AVX512

namespace {

constexpr int kRows = 6;
constexpr int kVectors = kPanelColumns / kLanes<float>;  // with kRows, they take 24 of 32 registers for sums
using V = Vector<float>;

// As an instruction, since the rest of this file must run without the extension.
SUMEXP_INLINE V add_pairs(V sum, V a, V b) {
  __m512 native = sum.raw.raw;
  asm("vdpbf16ps %2, %1, %0" : "+v"(native) : "v"(a.raw.raw), "v"(b.raw.raw));
  return V::Raw{native};
}

// Interleaves each two rows of b's columns from `column` on. What lies beyond b becomes zeros.
void pack_panel(const Product& product, int column) {
  const Tag<std::uint16_t> tag;
  auto* panel = reinterpret_cast<std::uint16_t*>(product.panel);
  for (int k = 0; k < product.k; k += 2) {
    for (int x = column; x < column + kPanelColumns; x += kLanes<std::uint16_t>, panel += 2 * kLanes<std::uint16_t>) {
      const auto load_row = [&](int row) SUMEXP_INLINE_LAMBDA {
        if (row == product.k || x >= product.n) return hn::Zero(tag);
        const auto present = hn::FirstN(tag, std::min(product.n - x, kLanes<std::uint16_t>));
        return hn::MaskedLoad(present, tag, product.b.line<const std::uint16_t>(row) + x);
      };
      hn::StoreInterleaved2(load_row(k), load_row(k + 1), tag, panel);
    }
  }
}

void multiply_panel(const Product& product, int row, int column) {
  const int rows = std::min(kRows, product.m - row);
  const std::uint16_t* lines[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) lines[i] = product.a.line<const std::uint16_t>(row + std::min(i, rows - 1));
  V sums[kRows * kVectors];
#pragma GCC unroll 24
  for (V& sum : sums) sum = V(0.0F);
  const auto add_step = [&](int k, std::size_t bytes) SUMEXP_INLINE_LAMBDA {
    V pairs[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) pairs[v] = load(product.panel + k / 2 * kPanelColumns + v * kLanes<float>);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, lines[i] + k, bytes);
      const V factors = hn::BitCast(Tag<float>(), hn::Set(Tag<std::uint32_t>(), bits));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i * kVectors + v] = add_pairs(sums[i * kVectors + v], factors, pairs[v]);
    }
  };
  for (int k = 0; k + 1 < product.k; k += 2) add_step(k, 2 * sizeof(BFloat16));
  if (product.k % 2 != 0) add_step(product.k - 1, sizeof(BFloat16));

  const V scale(static_cast<float>(product.epilogue.scale));
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int x = column + i % kVectors * kLanes<float>;
    if (i / kVectors >= rows || x >= product.n) continue;
    float* result = product.out.line<float>(row + i / kVectors) + x;
    const Partial span{std::min(product.n - x, kLanes<float>)};
    store(fma(sums[i], scale, product.epilogue.accumulates ? load(result, span) : V(0.0F)), result, span);
  }
}

void multiply_by_pairs(const Product& product) {
  for (int column = 0; column < product.n; column += kPanelColumns) {
    pack_panel(product, column);
    for (int row = 0; row < product.m; row += kRows) multiply_panel(product, row, column);
  }
}

}  // namespace

Multiply pair_multiplier() { return __builtin_cpu_supports("avx512bf16") ? multiply_by_pairs : nullptr; }

#else

Multiply pair_multiplier() { return nullptr; }

#endif

}  // namespace sumexp::host::SUMEXP_TARGET
