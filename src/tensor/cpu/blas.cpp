#include <cblas.h>
#include <pthread.h>

#include <charconv>
#include <condition_variable>
#include <mutex>
#include <new>
#include <string_view>
#include <tuple>

#include "tensor/cpu/products.hpp"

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
  const auto layout_of = [](const Matrix& matrix, int rows, int columns) {
    return blas_layout(rows, columns, matrix.y_stride, matrix.x_stride).value();
  };
  const BlasLayout left = layout_of(a, m, k);
  const BlasLayout right = layout_of(b, k, n);
  gemm(CblasRowMajor, left.is_transposed ? CblasTrans : CblasNoTrans, right.is_transposed ? CblasTrans : CblasNoTrans,
       m, n, k, static_cast<T>(epilogue.scale), a.line<T>(0), left.pitch, b.line<T>(0), right.pitch,
       epilogue.accumulates ? 1 : 0, out.line<T>(0), layout_of(out, m, n).pitch);
}

// An OpenBLAS without threads has no MAX_THREADS in its configuration.
int built_for_threads() {
  constexpr std::string_view kKey = "MAX_THREADS=";
  const std::string_view config = SUMEXP_BLAS(openblas_get_config)();
  int threads = 1;
  if (const std::size_t at = config.find(kKey); at != std::string_view::npos) {
    std::from_chars(config.data() + at + kKey.size(), config.data() + config.size(), threads);
  }
  return threads;
}

struct Turns {
  int most;
  std::mutex mutex{};
  std::condition_variable ended{};
  int taken = 0;
  int forks = 0;  // that are waiting
  int threads_before = 1;
};

Turns& turns();

// A child would find OpenBLAS's own locks taken by threads that it does not have.
void before_fork() {
  std::unique_lock lock(turns().mutex);
  ++turns().forks;
  turns().ended.wait(lock, [] { return turns().taken == 0; });
  --turns().forks;
  std::ignore = lock.release();
}

void after_fork_in_parent() {
  turns().mutex.unlock();
  turns().ended.notify_all();
}

// The old condition variable still counts the parent's threads as waiting.
void after_fork_in_child() {
  const int most = turns().most;
  new (&turns()) Turns{most};
}

Turns& turns() {
  // Never destroyed: a call may still run on another thread at exit.
  static Turns* const all = [] {
    auto* created = new Turns{built_for_threads()};
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
    return created;
  }();
  return *all;
}

// Made at load time: if another thread forked during its initialization, the child would hang on it.
[[maybe_unused]] const Turns& made_early = turns();

}  // namespace

void multiply_with_blas(const Product& product) {
  if (product.out.dtype == DType::float64) return call<double>(SUMEXP_BLAS(cblas_dgemm), product);
  call<float>(SUMEXP_BLAS(cblas_sgemm), product);
}

int most_blas_callers() { return turns().most; }

BlasTurn::BlasTurn() {
  Turns& all = turns();
  std::unique_lock lock(all.mutex);
  all.ended.wait(lock, [&] { return all.taken < all.most && all.forks == 0; });
  if (all.taken++ > 0) return;
  all.threads_before = SUMEXP_BLAS(openblas_get_num_threads)();
  if (all.threads_before != 1) SUMEXP_BLAS(openblas_set_num_threads)(1);
}

// The program may use the same library itself.
BlasTurn::~BlasTurn() {
  Turns& all = turns();
  const std::scoped_lock lock(all.mutex);
  if (--all.taken == 0 && all.threads_before != 1) SUMEXP_BLAS(openblas_set_num_threads)(all.threads_before);
  all.ended.notify_all();
}

}  // namespace sumexp::host
