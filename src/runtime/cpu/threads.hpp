#pragma once

#include <cstdint>

namespace sumexp::host {

// A borrowed callable that takes a range of items.
class RangeBody {
 public:
  template <class Body>
  RangeBody(const Body& body)  // NOLINT(google-explicit-constructor)
      : body_(&body), call_([](const void* erased, std::int64_t begin, std::int64_t end) {
          (*static_cast<const Body*>(erased))(begin, end);
        }) {}

  void operator()(std::int64_t begin, std::int64_t end) const { call_(body_, begin, end); }

 private:
  const void* body_;
  void (*call_)(const void*, std::int64_t, std::int64_t);
};

// The threads of another library.
class ForeignPool {
 public:
  virtual ~ForeignPool() = default;
  [[nodiscard]] virtual int threads() const = 0;
  [[nodiscard]] virtual bool can_run() const = 0;
  // Calls `body` on ranges that cover [0, count), each on a thread of its own, and waits for them.
  virtual void run(int count, RangeBody body) const = 0;
};

// While one lives, calls on this thread run on the pool if it can run, and never on more threads. Null means no pool.
class BorrowedThreads {
 public:
  explicit BorrowedThreads(const ForeignPool* pool);
  BorrowedThreads(BorrowedThreads&&) = delete;
  ~BorrowedThreads();

 private:
  const ForeignPool* previous_;
};

// How many threads are worth using for work that moves this many bytes.
int threads_for(std::int64_t bytes);

// Calls `body(begin, end)` on ranges that cover [0, count) once, where an item moves about `item_bytes`.
// Small work stays on the caller's thread. A waiting thread may run parts of other calls, so hold no thread_scratch.
void parallel_for(std::int64_t count, std::int64_t item_bytes, RangeBody body);

}  // namespace sumexp::host
