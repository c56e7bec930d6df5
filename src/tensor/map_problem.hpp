#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/buffer.hpp"
#include "sumexp/elementwise.hpp"

namespace sumexp {

// The types that elementwise work is done in. The widest holds both int64 and uint64.
enum class Arithmetic : std::uint8_t { float32, float64, int32, int64, int128 };
__extension__ using Int128 = __int128;

template <class Visitor>
decltype(auto) visit_arithmetic(Arithmetic arithmetic, Visitor&& visitor) {
  switch (arithmetic) {
    case Arithmetic::float32: return visitor(float{});
    case Arithmetic::float64: return visitor(double{});
    case Arithmetic::int32: return visitor(std::int32_t{});
    case Arithmetic::int64: return visitor(std::int64_t{});
    default: return visitor(Int128{});
  }
}

struct MapOperand : Buffer {
  Dims strides;
  bool is_number = false;  // one value in the host's memory, whatever the device

  [[nodiscard]] bool is_aligned(int elements) const {
    return reinterpret_cast<std::uintptr_t>(data) / size_of(dtype) % elements == 0;
  }
};

// A checked elementwise call in canonical form, with at least one element and one dimension.
struct MapProblem {
  std::optional<BinaryOp> op;  // none for a copy of the first input
  Arithmetic arithmetic = Arithmetic::float32;
  Dims shape;                          // sorted by the result's strides and merged, the innermost first
  std::array<MapOperand, 3> operands;  // the result, then the inputs
  bool skips_unit_factor = false;      // the second input is one float; if it is 1, there is nothing to do

  [[nodiscard]] int operand_count() const { return op ? 3 : 2; }
  // A copy without conversion. canonical_map gives it a signed integer dtype.
  [[nodiscard]] bool copies_bits() const { return !op && operands[0].dtype == operands[1].dtype; }
};

// The dimension other than the first along which an operand's elements lie closest, or 0 if the first is as good.
int crossing_dimension(const MapProblem& problem, const MapOperand& operand);

// If an input is transposed against the result, moves its closest dimension to second place and returns true.
bool bring_crossing_second(MapProblem& problem);

// The canonical form. The inputs have strides over `shape`, and a copy chooses its own arithmetic.
MapProblem canonical_map(MapProblem problem);

}  // namespace sumexp
