#pragma once

#include "core/matmul_problem.hpp"
#include "cpu/sheet.hpp"

// The kernels that multiply one pair of sheets on the calling thread. In each sheet, x counts columns and y rows.
namespace sumexp::host {

struct Product {
  int m;
  int n;
  int k;
  Sheet a;    // float32 or float64
  Sheet b;    // the same, or halves for our own kernels
  Sheet out;  // as `a`, with an x_stride of 1
  Epilogue epilogue;
};

// All sheets have layouts that BLAS takes.
void multiply_with_blas(const Product& product);

// While one lives, BLAS starts no threads of its own, which would compete with ours.
class SerialBlas {
 public:
  SerialBlas();
  SerialBlas(const SerialBlas&) = delete;
  SerialBlas& operator=(const SerialBlas&) = delete;
  ~SerialBlas();
};

// These read b once where it lies, which BLAS would first pack. They take no scale.
// clang-format off
SUMEXP_DECLARE_FOR_TARGETS(
    // Adds up multiples of b's rows, which are contiguous.
    void multiply_by_rows(const Product& product);
    // Takes dot products of a's rows and b's columns, which are contiguous.
    void multiply_by_dots(const Product& product);)
// clang-format on

}  // namespace sumexp::host
