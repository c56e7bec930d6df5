#include "tensor/map_problem.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/layout.hpp"

namespace sumexp {
namespace {

DType integer_of_size(int bytes) {
  return bytes == 1 ? DType::int8 : bytes == 2 ? DType::int16 : bytes == 4 ? DType::int32 : DType::int64;
}

// Holds each value of `from` exactly, and is as wide as `to`.
Arithmetic arithmetic_of_copy(DType from, DType to) {
  const bool is_wide = std::max(size_of(from), size_of(to)) == 8;
  if (is_floating(from)) return is_wide ? Arithmetic::float64 : Arithmetic::float32;
  if (from == DType::uint64) return Arithmetic::int128;
  return is_wide || from == DType::uint32 ? Arithmetic::int64 : Arithmetic::int32;
}

// Whether a copy of bits can move pairs of elements as one.
bool moves_in_pairs(const MapProblem& problem) {
  if (problem.shape[0] % 2 != 0) return false;
  return std::all_of(problem.operands.begin(), problem.operands.begin() + 2, [](const MapOperand& operand) {
    const auto is_even = [](std::int64_t stride) { return stride % 2 == 0; };
    return operand.strides[0] == 1 && std::all_of(operand.strides.begin() + 1, operand.strides.end(), is_even) &&
           operand.is_aligned(2);
  });
}

void merge_dimensions(MapProblem& problem) {
  const std::array strides{&problem.operands[0].strides, &problem.operands[1].strides, &problem.operands[2].strides};
  const std::span used(strides.data(), problem.operand_count());
  sort_and_merge(problem.shape, used);
  if (!problem.shape.empty()) return;
  problem.shape.push_back(1);
  for (Dims* operand : used) operand->push_back(0);
}

// Joins elements that are adjacent on both sides into wider ones. What remains may then be a plain transposition.
void widen_elements(MapProblem& problem) {
  const std::span both(problem.operands.data(), 2);
  int bytes = size_of(both[0].dtype);
  for (; bytes < (problem.shape[0] == 2 ? 8 : 4) && moves_in_pairs(problem); bytes *= 2) {
    problem.shape[0] /= 2;
    for (MapOperand& operand : both) {
      operand.dtype = integer_of_size(2 * bytes);
      for (int d = 1; d < problem.shape.size(); ++d) operand.strides[d] /= 2;
    }
  }
  for (MapOperand& operand : both) operand.dtype = integer_of_size(bytes);
  if (problem.shape[0] > 1 || problem.shape.size() == 1) return;
  problem.shape.erase(0);
  for (MapOperand& operand : both) operand.strides.erase(0);
}

}  // namespace

int crossing_dimension(const MapProblem& problem, const MapOperand& operand) {
  int closest = 0;
  for (int d = 1; d < problem.shape.size(); ++d) {
    if (operand.strides[d] != 0 && std::abs(operand.strides[d]) < std::abs(operand.strides[closest])) closest = d;
  }
  return closest;
}

bool bring_crossing_second(MapProblem& problem) {
  for (int i = 1; i < problem.operand_count(); ++i) {
    const int crossing = crossing_dimension(problem, problem.operands[i]);
    if (crossing == 0) continue;
    const auto move = [&](Dims& dims) { std::rotate(&dims[1], &dims[crossing], dims.begin() + crossing + 1); };
    move(problem.shape);
    for (int j = 0; j < problem.operand_count(); ++j) move(problem.operands[j].strides);
    return true;
  }
  return false;
}

MapProblem canonical_map(MapProblem problem) {
  merge_dimensions(problem);
  if (problem.copies_bits()) widen_elements(problem);
  if (!problem.op) problem.arithmetic = arithmetic_of_copy(problem.operands[1].dtype, problem.operands[0].dtype);
  return problem;
}

}  // namespace sumexp
