#pragma once

#include "tensor/cpu/matrix.hpp"
#include "tensor/matmul_problem.hpp"

// The ways to multiply one pair of matrices on the calling thread.
namespace sumexp::host {

inline constexpr int kPanelColumns = 64;

struct Product {
  int m;
  int n;
  int k;
  Matrix a;    // float32 or float64; bfloat16 for pair_multiplier
  Matrix b;    // the same, or any half for multiply_by_rows and multiply_by_dots
  Matrix out;  // float32 or float64, with an x_stride of 1
  Epilogue epilogue;
  float* panel;  // scratch for pair_multiplier: kPanelColumns values for every two rows of b
};

using Multiply = void (*)(const Product& product);

// All matrices have layouts that BLAS takes.
void multiply_with_blas(const Product& product);

// How many threads OpenBLAS was built to serve at once.
int most_blas_callers();

// A thread holds one while it calls BLAS. It waits while there are too many, and a fork waits until there are none.
// Meanwhile BLAS starts no threads of its own, which would compete with ours.
class BlasTurn {
 public:
  BlasTurn();
  BlasTurn(BlasTurn&&) = delete;
  ~BlasTurn();
};

// clang-format off
SUMEXP_DECLARE_FOR_TARGETS(
    // The first two read b once where it lies, which BLAS would first pack. They take no scale.
    // Adds up multiples of b's rows, which are contiguous.
    void multiply_by_rows(const Product& product);
    // Takes dot products of a's rows and b's columns, which are contiguous.
    void multiply_by_dots(const Product& product);
    // For bfloat16 matrices with an x_stride of 1. Null unless the processor multiplies pairs of them.
    Multiply pair_multiplier();)
// clang-format on

}  // namespace sumexp::host
