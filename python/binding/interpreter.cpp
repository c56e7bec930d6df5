#include "binding/interpreter.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "binding/module.hpp"

namespace sumexp::python {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Python code may wait for ever, so the waits for it are bounded.
constexpr auto kWaitForCall = 5s;
constexpr auto kWaitForImport = 60s;
// Between two calls, a loop frees its last result. PyTorch does that without the GIL, and would abort too.
constexpr auto kWaitForNextCall = 50ms;

// Of all threads. The GIL guards them, but a thread ends without it.
struct Counts {
  std::atomic<int> callers = 0;  // have called, and still run
  int calls = 0;
  int computing = 0;
  int imports = 0;
};

Counts all;
bool is_exiting = false;
bool is_closed = false;

struct Caller {
  Caller() noexcept { ++all.callers; }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller() { --all.callers; }

  int calls = 0;
  int imports = 0;
  PyThreadState* released = nullptr;
  bool ends_process = false;
};

thread_local Caller self;  // NOLINT(cert-err58-cpp)

void release_gil() {
  ++all.computing;
  self.released = PyEval_SaveThread();
}

void take_gil() {
  PyEval_RestoreThread(std::exchange(self.released, nullptr));
  --all.computing;
}

void let_others_run() {
  const nb::gil_scoped_release released;
  std::this_thread::sleep_for(1ms);
}

void stop_if_closed() {
  if (!is_closed || self.calls > 0 || self.ends_process) return;
  --all.callers;
  PyEval_SaveThread();
  while (true) pause();
}

void close_and_wait() {
  is_closed = self.ends_process = true;
  for (Clock::time_point since = Clock::now(); all.callers > 1; let_others_run()) {
    if (all.computing > 0) since = Clock::now();
    if (Clock::now() - since > (all.calls > self.calls ? kWaitForCall : kWaitForNextCall)) return;
  }
}

void wait_for_imports() {
  const Clock::time_point end = Clock::now() + kWaitForImport;
  while (all.imports > self.imports && Clock::now() < end) let_others_run();
}

void forget_other_threads() {
  all.calls = self.calls;
  all.imports = self.imports;
  all.computing = self.released != nullptr ? 1 : 0;
  all.callers = 1;
}

const Bindings kHooks([](nb::module_& /*module*/) {
  // Any atexit function may still need the other threads. Their arguments are dropped once the last of them has run.
  const nb::capsule last(&all, [](void* /*unused*/) noexcept {
    if (is_exiting) close_and_wait();
  });
  import_module("atexit").attr("register")(nb::cpp_function([](nb::handle /*last*/) { is_exiting = true; }), last);
  nb::set_leak_warnings(false);  // what daemon threads hold is never freed
  import_module("os").attr("register_at_fork")(nb::arg("before") = nb::cpp_function(wait_for_imports));
  pthread_atfork(nullptr, nullptr, forget_other_threads);
});

}  // namespace

InCall::InCall() {
  stop_if_closed();
  ++self.calls;
  ++all.calls;
}

InCall::~InCall() {
  --self.calls;
  --all.calls;
  stop_if_closed();
}

WithoutGil::WithoutGil() { release_gil(); }

WithoutGil::~WithoutGil() { take_gil(); }

WithGil::WithGil() : was_released_(self.released != nullptr) {
  if (was_released_) take_gil();
}

WithGil::~WithGil() {
  if (was_released_) release_gil();
}

void release_object(nb::handle object) noexcept {
  if (!nb::is_alive()) return;
  if (const nb::gil_scoped_acquire acquired; acquired) object.dec_ref();
}

nb::module_ import_module(const char* name) {
  ++self.imports;
  ++all.imports;
  PyObject* const module = PyImport_ImportModule(name);
  --self.imports;
  --all.imports;
  if (module == nullptr) throw nb::python_error();
  return nb::steal<nb::module_>(module);
}

}  // namespace sumexp::python
