#include "sumexp/dims.hpp"

#include <ostream>

#include "core/fail.hpp"

namespace sumexp {
namespace {

int checked_rank(std::size_t rank) {
  if (rank > kMaxRank) fail(ErrorKind::value, rank, " dimensions are more than the limit of ", kMaxRank);
  return static_cast<int>(rank);
}

}  // namespace

Dims::Dims(std::span<const std::int64_t> values) : size_(checked_rank(values.size())) {
  std::copy(values.begin(), values.end(), begin());
}

Dims Dims::filled(int size, std::int64_t value) {
  Dims dims;
  dims.size_ = checked_rank(size);
  if (value != 0) std::fill(dims.begin(), dims.end(), value);
  return dims;
}

void Dims::insert(int index, std::int64_t value) {
  size_ = checked_rank(size_ + 1);
  std::copy_backward(begin() + index, end() - 1, end());
  values_[index] = value;
}

void Dims::erase(int index) {
  std::copy(begin() + index + 1, end(), begin() + index);
  values_[--size_] = 0;
}

std::int64_t Dims::product() const {
  std::int64_t product = 1;
  for (const std::int64_t value : *this) product *= value;
  return product;
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '(';
  for (int d = 0; d < dims.size(); ++d) stream << (d > 0 ? ", " : "") << dims[d];
  return stream << (dims.size() == 1 ? ",)" : ")");
}

}  // namespace sumexp
