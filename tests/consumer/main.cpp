#include <array>
#include <iostream>
#include <sumexp/sumexp.hpp>

int main() {
  std::array<float, 4> scores{3, 3, 3, 3};
  const sumexp::View row(scores.data(), {4});
  sumexp::softmax(row, row, {.lengths = 2});
  for (const float probability : scores) std::cout << probability << ' ';
  try {
    sumexp::softmax(row, {.axis = 1});
  } catch (const sumexp::Error& error) {
    std::cout << error.what();
  }
}
