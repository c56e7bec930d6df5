#include "core/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "core/layout.hpp"

namespace sumexp {
namespace {

// The numbers that are a sum of step * n over some terms, with each n from 0 to its term's `most`.
class Sums {
 public:
  void add(std::int64_t step, std::int64_t most) {
    if (step == 0 || most == 0) return;
    reach_ += step * most;
    Term* const end = terms_.data() + count_;
    Term* const at = std::find_if(terms_.data(), end, [&](const Term& term) { return term.step <= step; });
    if (at != end && at->step == step) {
      at->most += most;
      return;
    }
    std::copy_backward(at, end, end + 1);
    *at = {step, most};
    ++count_;
  }

  bool may_contain(std::int64_t value) { return search(0, value, reach_); }

 private:
  struct Term {
    std::int64_t step;
    std::int64_t most;
  };

  bool search(int first, std::int64_t value, std::int64_t reach) {
    if (value < 0 || value > reach) return false;
    if (first == count_ || --steps_left_ < 0) return true;
    std::int64_t divisor = 0;
    for (int i = first; i < count_; ++i) divisor = std::gcd(divisor, terms_[i].step);
    if (value % divisor != 0) return false;
    const auto [step, most] = terms_[first];
    const std::int64_t rest = reach - step * most;
    for (std::int64_t n = std::min(most, value / step); n >= 0 && value - n * step <= rest; --n) {
      if (search(first + 1, value - n * step, rest)) return true;
    }
    return false;
  }

  std::array<Term, 2 * kMaxRank + 1> terms_;  // by falling step
  int count_ = 0;
  std::int64_t reach_ = 0;
  int steps_left_ = 100000;
};

// The address of the lowest byte of the view, or of the highest.
std::int64_t bound(const View& view, bool highest) {
  const int size = size_of(view.dtype());
  auto address = reinterpret_cast<std::int64_t>(view.data()) + (highest ? size - 1 : 0);
  for (int d = 0; d < view.rank(); ++d) {
    if ((view.strides()[d] > 0) == highest) address += (view.shape()[d] - 1) * view.strides()[d] * size;
  }
  return address;
}

}  // namespace

bool overlaps_itself(const View& view) {
  if (view.size() == 0) return false;
  Dims shape = view.shape();
  Dims strides = view.strides();
  sort_and_merge(shape, std::array{&strides});
  std::int64_t reach = 0;
  for (int d = 0; d < shape.size(); ++d) {
    if (std::abs(strides[d]) <= reach) return true;
    reach += std::abs(strides[d]) * (shape[d] - 1);
  }
  return false;
}

// A shared byte lies some steps above a's lowest and some steps below b's highest.
bool overlap(const View& a, const View& b) {
  if (a.size() == 0 || b.size() == 0) return false;
  const std::int64_t distance = bound(b, true) - bound(a, false);
  if (distance < 0 || bound(a, true) < bound(b, false)) return false;
  Sums sums;
  for (const View* view : {&a, &b}) {
    const int size = size_of(view->dtype());
    sums.add(1, size - 1);
    for (int d = 0; d < view->rank(); ++d) sums.add(std::abs(view->strides()[d]) * size, view->shape()[d] - 1);
  }
  return sums.may_contain(distance);
}

bool same_elements(const View& a, const View& b) {
  if (a.data() != b.data() || size_of(a.dtype()) != size_of(b.dtype()) || a.shape() != b.shape()) return false;
  for (int d = 0; d < a.rank(); ++d) {
    if (a.shape()[d] > 1 && a.strides()[d] != b.strides()[d]) return false;
  }
  return true;
}

}  // namespace sumexp
