#pragma once

#include <cmath>
#include <limits>
#include <vector>

#include "sumexp/dtype.hpp"

// The mathematics from its definitions, in extended precision, with the documented error bounds.
// It shares nothing with the library.
namespace sumexp::test {

using Real = long double;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A true value, and what a result may differ from it by: 1 ulp, 16 eps of the terms that may cancel in it, and the
// error that it inherits from the scores and their exponentials.
struct Bounded {
  Bounded(Real value = 0) : value(value), terms(std::abs(value)) {}  // NOLINT(google-explicit-constructor)
  Bounded(Real value, Real terms, Real inherited) : value(value), terms(terms), inherited(inherited) {}

  Real value;
  Real terms;
  Real inherited = 0;
  Real ulps = 0;  // if set, replaces the bound by terms
};

inline Bounded operator-(const Bounded& a) { return {-a.value, a.terms, a.inherited}; }
inline Bounded operator+(const Bounded& a, const Bounded& b) {
  return {a.value + b.value, a.terms + b.terms, a.inherited + b.inherited};
}
inline Bounded operator-(const Bounded& a, const Bounded& b) { return a + -b; }
// An exact zero wins over an infinity.
inline Bounded operator*(const Bounded& a, const Bounded& b) {
  if (a.terms == 0 || b.terms == 0) return {};
  return {a.value * b.value, a.terms * b.terms, a.terms * b.inherited + (b.terms + b.inherited) * a.inherited};
}

// Pairwise.
Bounded sum_of(std::vector<Bounded> terms);

Real tolerance(const Bounded& expected, DType result, DType accumulator);

struct Score {
  Real value = 0;
  Real rounding = 0;  // that the accumulator may add
  Bounded slope;      // in x
  bool hidden = false;
};

struct ScoreRule {
  DType accumulator = DType::float32;
  double sign = 1;
  double softcap = 0;  // 0 for none
  bool has_bias = false;
  bool temperature_is_array = false;
  bool empty_is_zero = false;

  [[nodiscard]] Score score(double x, double temperature, double bias, bool hidden) const;
};

// The softmax of one row.
struct Distribution {
  Distribution(const std::vector<Score>& scores, const ScoreRule& rule);

  [[nodiscard]] bool is_empty() const { return logsumexp.value == -kInf; }

  std::vector<Bounded> p;
  std::vector<Bounded> log_p;
  Bounded logsumexp;
};

}  // namespace sumexp::test
