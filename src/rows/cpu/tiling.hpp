#pragma once

#include <cstdint>
#include <string>

#include "rows/problem.hpp"
#include "sumexp/context.hpp"

namespace sumexp::host {

struct VectorUnit {
  int bytes;
  bool converts_halves;
};

// How a row problem is cut up. A block is a run of rows, a piece is a span of their places, and a tile is one piece
// of one block. It depends on the problem alone, never on the threads, so neither do the results.
struct Tiling {
  bool along = true;        // a vector holds neighbouring places of one row; otherwise one place of neighbouring rows
  int run_dim = 0;          // of RowProblem::rows, along which blocks run
  int rows = 1;             // a block
  int places = 1;           // a piece
  std::int64_t blocks = 1;  // in all
  std::int64_t pieces = 1;  // a row; at least 1
  std::int64_t tile_bytes = 0;  // a measure of the work
  std::int64_t forced_parts = 0;
  DType stored = DType::float32;  // in which kernels read kFirst and kSecond and write kOut; mostly the accumulator
};

constexpr bool is_divergence(RowOp op) { return op == RowOp::kl_divergence || op == RowOp::jensen_shannon; }
constexpr bool is_backward(RowOp op) { return op == RowOp::softmax_backward || op == RowOp::log_softmax_backward; }

// The hints are for tests. `lanes` of 1 asks for vectors across rows and more for vectors along them, `rows` gives the
// rows of a block, and `parts` the pieces of a row, which the split strategy shares among threads.
Tiling tile_rows(const RowProblem& problem, VectorUnit unit, const PlanHints& hints);
Tiling tile_selection(const RowProblem& problem, std::int64_t k, VectorUnit unit, const PlanHints& hints);

// How threads share a tiling. Unlike that, it depends on their number.
struct Sharing {
  std::int64_t pieces;  // that a thread takes of a block: all, or a power of two if blocks are too few to share evenly
  std::int64_t blocks;  // in that case, how many go through all their passes together
};

Sharing share_rows(const Tiling& tiling, int parts_per_thread = 8);

std::string describe(const RowProblem& problem, const Tiling& tiling);

}  // namespace sumexp::host
