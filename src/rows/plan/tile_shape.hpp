#pragma once

#include <cstdint>

#include "rows/problem.hpp"
#include "runtime/plan/device_limits.hpp"

// What a problem's layout asks of its tiles, whichever strategy takes them.
namespace sumexp::plan {

inline constexpr std::int64_t kLongRow = 4096;   // a tile holds only one row this long
inline constexpr std::int64_t kMostShare = 256;  // places a thread, over which a running sum of packs stays accurate

// A tile spans the first two row dimensions. If those are too short to fill one, the longest of the others comes
// second.
RowProblem with_rows_for_tiles(RowProblem problem);

// Whether the L2 cache has room for the input, the result and what came before.
bool fits_the_cache(const RowProblem& problem, const DeviceLimits& limits);

// Whether rows are nearer to each other in memory than a row's places are.
bool takes_columns(const RowProblem& problem);

// The bytes a place of the inputs that are not broadcast.
int input_bytes(const RowProblem& problem);

// Shared memory for each place of a tile, and for what each row has one of.
int place_bytes(const RowProblem& problem);
int row_bytes(const RowProblem& problem);

// About `wanted` adjacent rows, so that the innermost row dimension divides into like tiles.
std::int64_t even_rows(const RowProblem& problem, std::int64_t wanted);

// About `wanted` rows of so many places, that leave few of a block's teams idle. A tile takes the innermost row
// dimension whole or in like pieces, so not any count will do.
std::int64_t filling_rows(const RowProblem& problem, std::int64_t teams, std::int64_t wanted, std::int64_t places);

// For a problem that does not take columns: an operand in another order needs rows enough to use the sectors it reads.
std::int64_t least_rows(const RowProblem& problem);

}  // namespace sumexp::plan
