#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>

#include "runtime/plan/device_limits.hpp"
#include "tensor/map_problem.hpp"
#include "tensor/plan/indexer.hpp"

namespace sumexp::plan {

enum class MapStrategy : std::uint8_t {
  vectors,  // a thread takes a few vectors of consecutive elements
  tiles,    // inputs pass through shared memory, each read along its own closest dimension
  squares,  // an aligned transposing copy: a thread transposes a square of vectors in its registers
};

enum class Access : std::uint8_t {
  vector,   // a vector's elements are adjacent and aligned
  repeat,   // a vector's elements are all one
  element,  // each has its own offset
  number,
  across,  // in a tile: element by element, along the second dimension
};

inline constexpr int kVectorsPerThread = 2;
constexpr int square_side(int element_bytes) { return element_bytes == 1 ? 8 : kPacketBytes / element_bytes; }
constexpr int tile_elements_per_thread(int element_bytes) { return element_bytes <= 2 ? 16 : 8; }

struct KernelOperand {
  Buffer buffer;
  Access access;
  std::int32_t x_stride;  // in a tile, along the first and second dimensions
  std::int32_t y_stride;
  Indexer<std::int32_t> indexer;         // over all dimensions, or over those beyond a tile's
  alignas(16) unsigned char number[16];  // in the problem's arithmetic
};

struct Point {
  std::uint32_t x;
  std::uint32_t y;
};

// A kernel's argument.
struct MapArguments {
  bool is_binary;
  BinaryOp op;
  std::uint32_t count;
  // Vectors: the distance between neighbouring threads' elements, and between a vector's.
  std::uint32_t thread_step;
  std::uint32_t element_step;
  // Tiles and squares: sizes in elements or in squares.
  Point extent;
  Point tile_bits;
  FastDivisor tiles_x;
  FastDivisor tiles_y;
  KernelOperand operands[3];

  // The first position of one of a thread's vectors.
  [[nodiscard]] SUMEXP_INLINE std::uint32_t position(std::uint32_t block, std::uint32_t thread, std::uint32_t threads,
                                                     int vector, int width) const {
    return (block * kVectorsPerThread + vector) * threads * width + thread * thread_step;
  }

  // The corner of a block's tile. Leaves the position among the other dimensions in `block`.
  SUMEXP_INLINE Point corner(std::uint32_t& block) const {
    const std::uint32_t x = split(block, tiles_x) << tile_bits.x;
    return {x, split(block, tiles_y) << tile_bits.y};
  }

  // The place within a tile that comes `index`th, with x or y moving fastest.
  [[nodiscard]] SUMEXP_INLINE Point in_tile(std::uint32_t index, bool across) const {
    if (across) return {index >> tile_bits.y, index & ((1U << tile_bits.y) - 1)};
    return {index & ((1U << tile_bits.x) - 1), index >> tile_bits.x};
  }

  // A thread's square. A warp takes 4 x 8 of them, so that it reads whole cache lines and writes whole sectors.
  [[nodiscard]] SUMEXP_INLINE Point square_of(std::uint32_t thread) const {
    const std::uint32_t low_bits = tile_bits.x < 2 ? tile_bits.x : 2;
    const Point rest = in_tile(thread >> low_bits, true);
    return {(rest.x << low_bits) + (thread & ((1U << low_bits) - 1)), rest.y};
  }
};

struct MapPlan {
  MapStrategy strategy;
  int element_bytes;  // of the widest operand, and at least 2 but for squares
  int width;          // of a vector, in elements
  unsigned blocks;
  int threads;
  int shared_bytes;
  MapArguments arguments;
};

// Calls `visitor` with parts of the problem whose positions and offsets fit 31 bits.
void for_each_part(const MapProblem& problem, const std::function<void(const MapProblem&)>& visitor);

// For one such part. `hints.threads` sets the block's size, and `hints.lanes` a tile's width in elements or squares.
MapPlan plan_map(const MapProblem& problem, const PlanHints& hints);

std::ostream& operator<<(std::ostream& stream, const MapPlan& plan);

}  // namespace sumexp::plan
