#include <cblas.h>

#include <mutex>

#include "cpu/products.hpp"

// The OpenBLAS that wheels carry has a prefix on its names, which keeps it apart from any other in the process.
#ifdef SUMEXP_SCIPY_OPENBLAS
#define SUMEXP_BLAS(name) scipy_##name
#else
#define SUMEXP_BLAS(name) name
#endif

namespace sumexp::host {
namespace {

template <class T, class Gemm>
void call(Gemm gemm, const Product& product) {
  const auto& [m, n, k, a, b, out, epilogue, panel] = product;
  const auto layout_of = [](const Sheet& sheet, int rows, int columns) {
    return blas_layout(rows, columns, sheet.y_stride, sheet.x_stride).value();
  };
  const BlasLayout left = layout_of(a, m, k);
  const BlasLayout right = layout_of(b, k, n);
  gemm(CblasRowMajor, left.is_transposed ? CblasTrans : CblasNoTrans, right.is_transposed ? CblasTrans : CblasNoTrans,
       m, n, k, static_cast<T>(epilogue.scale), a.line<T>(0), left.pitch, b.line<T>(0), right.pitch,
       epilogue.accumulates ? 1 : 0, out.line<T>(0), layout_of(out, m, n).pitch);
}

struct Users {
  std::mutex mutex;
  int count = 0;
  int threads_before = 1;
};

Users& users() {
  static Users all;
  return all;
}

}  // namespace

void multiply_with_blas(const Product& product) {
  if (product.out.dtype == DType::float64) return call<double>(SUMEXP_BLAS(cblas_dgemm), product);
  call<float>(SUMEXP_BLAS(cblas_sgemm), product);
}

SerialBlas::SerialBlas() {
  const std::scoped_lock lock(users().mutex);
  if (users().count++ > 0) return;
  users().threads_before = SUMEXP_BLAS(openblas_get_num_threads)();
  SUMEXP_BLAS(openblas_set_num_threads)(1);
}

// The program may use the same library itself.
SerialBlas::~SerialBlas() {
  const std::scoped_lock lock(users().mutex);
  if (--users().count == 0) SUMEXP_BLAS(openblas_set_num_threads)(users().threads_before);
}

}  // namespace sumexp::host
