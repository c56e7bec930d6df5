#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

namespace sumexp {

inline constexpr int kMaxRank = 16;

// A shape or its strides, held inline. Growing past kMaxRank throws.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);
  static Dims filled(int size, std::int64_t value);

  [[nodiscard]] constexpr int size() const { return size_; }
  [[nodiscard]] constexpr bool empty() const { return size_ == 0; }
  constexpr std::int64_t& operator[](int index) & { return values_[index]; }
  constexpr std::int64_t operator[](int index) const& { return values_[index]; }
  [[nodiscard]] std::int64_t* begin() { return values_.data(); }
  [[nodiscard]] std::int64_t* end() { return begin() + size_; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return begin() + size_; }

  void insert(int index, std::int64_t value);
  void push_back(std::int64_t value) { insert(size_, value); }
  void erase(int index);
  [[nodiscard]] std::int64_t product() const;

  friend bool operator==(const Dims& a, const Dims& b) { return std::equal(a.begin(), a.end(), b.begin(), b.end()); }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

// Prints as a Python tuple.
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

}  // namespace sumexp
