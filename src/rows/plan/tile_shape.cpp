#include "rows/plan/tile_shape.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "core/layout.hpp"
#include "rows/plan/geometry.hpp"

namespace sumexp::plan {
namespace {

bool has_adjacent_rows(const RowOperand& operand) {
  return operand.strides[0] != 0 && std::abs(operand.strides[0]) < std::abs(operand.axis_stride);
}

}  // namespace

RowProblem with_rows_for_tiles(RowProblem problem) {
  constexpr std::int64_t kLeastTileBytes = 4 << 10;
  Dims& rows = problem.rows;
  if (rows.size() < kTileDims || problem.width * rows[0] * rows[1] * size_of(problem.lead().dtype) >= kLeastTileBytes)
    return problem;
  const auto longest = std::max_element(rows.begin() + 1, rows.end()) - rows.begin();
  const auto bring_forward = [&](Dims& dims) {
    std::rotate(dims.begin() + 1, dims.begin() + longest, dims.begin() + longest + 1);
  };
  bring_forward(rows);
  for (RowOperand& operand : problem.operands) {
    if (!operand.strides.empty()) bring_forward(operand.strides);
  }
  return problem;
}

bool fits_the_cache(const RowProblem& problem, const DeviceLimits& limits) {
  return problem.width * problem.rows.product() * size_of(problem.lead().dtype) <= limits.l2_bytes / 3;
}

bool takes_columns(const RowProblem& problem) {
  // A broadcast input has no order of its own.
  const RowOperand& lead = problem.lead();
  const bool is_broadcast = lead.axis_stride == 0 || lead.strides[0] == 0;
  return problem.width > 1 && has_adjacent_rows(is_broadcast && problem[kOut] ? problem[kOut] : lead);
}

int input_bytes(const RowProblem& problem) {
  const bool has_two = problem[kFirst] && (problem[kScores] || problem[kSecond]);
  return size_of(problem.lead().dtype) * (has_two ? 2 : 1);
}

int place_bytes(const RowProblem& problem) {
  // A single row shares nothing with others, and needs no buffer for kOut.
  const bool single_row = !takes_columns(problem) && problem.width >= kLongRow;
  int bytes = 0;
  bool out_has_buffer = single_row;
  for (int slot = 0; slot < kOut; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (!operand || operand.axis_stride == 0 || (!single_row && operand.strides[0] == 0)) continue;
    bytes += size_of(operand.dtype);
    out_has_buffer = out_has_buffer || can_share_buffer(problem, static_cast<Slot>(slot));
  }
  if (problem[kOut] && !out_has_buffer) bytes += size_of(problem[kOut].dtype);
  return std::max(bytes, 2);
}

int row_bytes(const RowProblem& problem) {
  int bytes = 0;
  for (int slot = kPlaceSlots; slot < kStagedSlots; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (operand && operand.strides[0] != 0) bytes += size_of(operand.dtype);
  }
  return bytes;
}

std::int64_t even_rows(const RowProblem& problem, std::int64_t wanted) {
  const std::int64_t inner = extent_of(problem, kInner);
  const int element_bytes = size_of(problem.lead().dtype);
  // All the rows of a narrow array make one run, however odd their length.
  if (inner <= wanted || (inner < 2 * wanted && inner * element_bytes % kSectorBytes != 0)) return inner;
  return std::min(round_up<std::int64_t>(ceil_div(inner, ceil_div(inner, wanted)), kSectorBytes / element_bytes),
                  wanted);
}

std::int64_t filling_rows(const RowProblem& problem, std::int64_t teams, std::int64_t wanted, std::int64_t places) {
  constexpr std::int64_t kRoomyTileBytes = 48 << 10;
  constexpr int kTries = 4;
  const std::int64_t inner = extent_of(problem, kInner);
  if (extent_of(problem, kOuter) == 1) return wanted;
  const std::int64_t most = std::clamp(kRoomyTileBytes / (places * place_bytes(problem)), wanted, 2 * wanted);
  if (inner > std::min(most, wanted * 3 / 2)) return round_up(ceil_div(inner, ceil_div(inner, wanted)), teams);
  const auto worth = [&](std::int64_t rows) {
    const double distance = std::abs(std::log2(static_cast<double>(rows) / static_cast<double>(wanted)));
    return static_cast<double>(rows) / static_cast<double>(round_up(rows, teams)) - 0.1 * distance;
  };
  const std::int64_t first = std::max<std::int64_t>(wanted / inner, 1) * inner;
  std::int64_t best = first;
  for (std::int64_t rows = first + inner; rows <= std::min(most, first + kTries * inner); rows += inner) {
    if (worth(rows) > worth(best)) best = rows;
  }
  return best;
}

std::int64_t least_rows(const RowProblem& problem) {
  std::int64_t rows = 1;
  for (int slot = 0; slot < kPlaceSlots; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (has_adjacent_rows(operand)) rows = std::max(rows, even_rows(problem, 64 / size_of(operand.dtype)));
  }
  return rows;
}

}  // namespace sumexp::plan
