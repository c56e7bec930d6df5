#include "binding/torch_threads.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <exception>
#include <fstream>
#include <limits>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>

namespace sumexp::python {
namespace {

// The kernel keeps a flag for it, which tells even if this module was loaded after the fork.
bool is_child_of_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  constexpr int kFieldsBeforeFlags = 6;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> line;
  unsigned flags = 0;
  return !(fields >> flags) || (flags & kForkedWithoutExec) != 0;
}

// Through PyTorch's stable C interface, whose functions return 0 for success.
class TorchThreads : public host::ForeignPool {
 public:
  // In a child of fork they may hang.
  [[nodiscard]] bool can_run() const override { return parallel_for_ != nullptr && getpid() == process_; }

  [[nodiscard]] int threads() const override {
    std::uint32_t count = 0;
    return count_ != nullptr && count_(&count) == 0 ? static_cast<int>(count) : std::numeric_limits<int>::max();
  }

  void run(int count, host::RangeBody body) const override {
    Job job{body, {}, {}};
    const int status = parallel_for_(0, count, 1, run_range, &job);
    if (job.error) std::rethrow_exception(job.error);
    if (status != 0) throw std::runtime_error("PyTorch's thread pool failed");
  }

 private:
  struct Job {
    host::RangeBody body;
    std::once_flag failed;
    std::exception_ptr error;
  };

  static void run_range(std::int64_t begin, std::int64_t end, void* erased) {
    Job& job = *static_cast<Job*>(erased);
    try {
      job.body(begin, end);
    } catch (...) {
      std::call_once(job.failed, [&] { job.error = std::current_exception(); });
    }
  }

  using Count = std::int32_t (*)(std::uint32_t* count);
  using ParallelFor = std::int32_t (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                                       decltype(&run_range) function, void* argument);

  [[nodiscard]] void* symbol(const char* name) const { return library_ == nullptr ? nullptr : dlsym(library_, name); }

  void* library_ = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  Count count_ = reinterpret_cast<Count>(symbol("torch_get_num_threads"));
  ParallelFor parallel_for_ = reinterpret_cast<ParallelFor>(symbol("torch_parallel_for"));
  pid_t process_ = is_child_of_fork() ? 0 : getpid();
};

}  // namespace

const host::ForeignPool& torch_threads() {
  // Never destroyed: a call may still run on another thread at exit.
  static const auto* const pool = new TorchThreads;
  return *pool;
}

}  // namespace sumexp::python
