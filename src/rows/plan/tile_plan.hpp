#pragma once

#include <cstddef>
#include <cstdint>

#include "rows/problem.hpp"
#include "runtime/plan/device_limits.hpp"
#include "runtime/plan/fast_divisor.hpp"

// One launch of a row kernel. A block takes a tile of the problem: some places of the axis, for some rows of the two
// innermost row dimensions. It stages each operand's box of that tile in shared memory. Its threads fold their rows
// from there, merge, and emit into shared memory, and the box is copied back. Because the box and not the row meets
// global memory, odd widths, short rows and strided axes all move in aligned 16-byte pieces.
namespace sumexp::plan {

inline constexpr int kWarp = 32;

inline constexpr int kGroup = 4;            // adjacent places that a lane may take in one access
inline constexpr int kMostHeld = 24;        // places that a thread may keep in registers
inline constexpr int kMostHeldDoubles = 8;  // in the narrow kernel
inline constexpr int kStagedSlots = kUpstream + 1;
inline constexpr int kRangeBytes = 12;     // of shared memory, for a row's visible range and the count of its mask
inline constexpr int kHeaderBytes = 1024;  // of shared memory, for two Tiles and the barriers

enum TileDim : std::uint8_t { kAxis, kInner, kOuter };
inline constexpr int kTileDims = 3;
inline constexpr int kProblemDims = kMaxRank + 1;

enum class KernelKind : std::uint8_t {
  lanes,    // the threads that share a row go over its staged places twice
  looping,  // the same, in few blocks that take tiles in turn, for a launch that will probably find nothing to do
  narrow,   // a thread holds a whole staged row in registers
  direct,   // nothing is staged: threads hold their places in registers, which is quickest while latency counts
  stream,   // nothing is staged or emitted: threads fold their places as these come from global memory
};

constexpr bool is_staged(KernelKind kernel) { return kernel != KernelKind::direct && kernel != KernelKind::stream; }

// How many threads of a kernel a multiprocessor has registers for. Kernels are compiled to keep to this.
constexpr int resident_threads(KernelKind kernel, int accumulator_bytes) {
  return accumulator_bytes == 8 || kernel == KernelKind::narrow ? 512 : kernel == KernelKind::looping ? 768 : 1024;
}

constexpr int most_threads(KernelKind kernel) {
  return kernel == KernelKind::narrow ? 256 : kernel == KernelKind::looping ? 384 : kMaxThreads;
}

enum class CopyMethod : std::uint8_t {
  none,
  elements,  // one at a time, at any stride
  packets,   // 16 bytes a thread
  bulk,      // a run at a time by the copy engine
  direct,    // only for kOut, which then is not staged
};

// Which reads a row's visible range saves.
enum class Clip : std::uint8_t {
  none,
  within_runs,  // a run is one row
  whole_runs,   // a run is one place of all the tile's rows
};

// How one operand's box lies in shared memory, and gets there. It is copied as runs, in two nested loops.
// Sizes and strides are in bytes. Shared and global addresses agree modulo 16.
struct Staging {
  struct Loop {
    std::int64_t global_stride = 0;
    int shared_stride = 0;
    int row_stride = 0;  // in the tile's rows
    int dim = -1;        // none if negative
  };

  int offset = 0;
  int bytes = 0;
  int strides[kTileDims] = {};
  int lane_step = 0;  // from a place to the same lane's next
  Loop loops[2] = {};
  std::int64_t reach = 0;           // from the operand's first element to the end of its highest
  std::int64_t element_stride = 0;  // in global memory, within a run
  FastDivisor elements_a_run = {};  // that are copied one at a time: all, or those at the ends of a run that is written
  FastDivisor first_loop = {};
  FastDivisor run_threads = {};  // that share a run's packets
  int runs_at_once = 0;
  int loose_elements = 0;  // in the box: elements_a_run for each run
  int element_bytes = 0;
  std::uint8_t run_dims = 0;  // a bit for each TileDim
  CopyMethod method = CopyMethod::none;
  Clip clip = Clip::none;
  bool aligned = false;   // every run starts and ends on a multiple of 16 bytes
  bool reversed = false;  // runs go down in memory
};

// Which thread takes which places. A team of threads, its lanes, shares a row and takes its places in turn. Successive
// threads go to `columns` teams, and then to the same teams' next lanes. Threads past the last team have no row.
struct ThreadMap {
  int threads = 0;
  int teams = 0;
  FastDivisor columns;
  int lane_bits = 0;
  int warp_lane_bits = 0;   // log2 of a team's lanes in one warp, which merge by shuffles
  int interleave_bits = 0;  // if not 0, log2 of the warps, which take rows in turn to spread over the banks

  [[nodiscard]] SUMEXP_INLINE int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] SUMEXP_INLINE int lane_of(int thread) const { return columns.divide(thread).quotient & (lanes() - 1); }
  [[nodiscard]] SUMEXP_INLINE int team_of(int thread) const {
    if (interleave_bits != 0) return ((thread % kWarp) >> lane_bits << interleave_bits) + thread / kWarp;
    const auto [rest, column] = columns.divide(thread);
    return (rest >> lane_bits) * columns.divisor() + column;
  }
  // How many states a block's warps leave for each other in shared memory.
  [[nodiscard]] SUMEXP_INLINE int posted_states() const {
    return warp_lane_bits < lane_bits ? teams << (lane_bits - warp_lane_bits) : 0;
  }
};

// What the tiles along the axis have to do with each other.
enum class Parts : std::uint8_t {
  independent,  // each has a whole row, writes its own state, or reads all states
  cluster,      // they merge through each other's shared memory
  of_states,    // the axis runs over kStatesIn, and each merges its share of them
};

// A launch that stages nothing needs only this, and its smaller arguments take the host less time.
struct LaunchPlan {
  ThreadMap map;
  KernelKind kernel = KernelKind::lanes;
  Parts parts = Parts::independent;
  // This is a split's second pass over the inputs. It may read them before the first has ended, and goes from the last
  // tile to the first to find them in the cache.
  bool rereads = false;
  bool prefetches = false;  // the L2 cache is asked for its inputs while the previous kernel still runs
  int tiles = 0;
  int blocks = 0;  // fewer for the looping kernel
  int shared_bytes = 0;
  int states_offset = 0;
  int states_in = 0;
  int rows = 0;  // in a whole tile
  FastDivisor inner_rows;
  int extents[kTileDims] = {};
  int last_extents[kTileDims] = {};
  std::uint32_t present = 0;  // a bit for each Slot
  int rank = 0;
  FastDivisor tile_counts[kProblemDims];  // tiles along each dimension, the axis first
  // Tiles that read the same memory run one after another, to find it in the cache. There are `sharers` of them. In the
  // natural order they lie `between` groups apart, where a group is the `together` tiles of one cluster.
  FastDivisor sharers;
  FastDivisor between;
  FastDivisor together;

  DType dtypes[kSlots] = {};
  std::byte* data[kSlots] = {};
  std::int64_t strides[kTileDims][kSlots] = {};  // in bytes; kQuery has elements of 1 byte
  std::int64_t part_strides[kSlots] = {};        // from tile to tile along the axis

  [[nodiscard]] SUMEXP_INLINE bool has(Slot slot) const { return (present >> slot & 1U) != 0; }
  [[nodiscard]] SUMEXP_INLINE DType dtype_in(Slot slot) const { return dtypes[slot]; }
  [[nodiscard]] SUMEXP_INLINE bool merges_parts() const { return parts == Parts::cluster; }
};

// Whether lanes take their places in groups, which are then aligned alike in all the operands of that pass.
struct Grouping {
  bool folds = false;
  bool emits = false;
};

struct TilePlan : LaunchPlan {
  Grouping groups;
  Grouping maskless_groups;  // for rows whose mask turns out to keep one solid span
  bool clips = false;        // some operand skips its hidden spans
  bool scans_mask = false;   // to narrow the visible ranges
  bool shares_mask = false;  // all rows of a tile have the same
  // A block prefetches the tile `lookahead` after its own into the L2 cache. Tiles before `first_prefetching` do not,
  // since the blocks that they would help start at the same time as they do.
  int lookahead = 0;
  int first_prefetching = 0;
  int ranges_offset = 0;
  int range_stride = 0;  // 1 for a range a row, 0 for one that covers all rows
  std::uint32_t staged_inputs = 0;
  // Blocks that start together would all get their tiles at the same late moment, and then leave memory idle while they
  // compute. So these of the first to run start one after another, as fast as memory serves them.
  int staggered_begin = 0;
  int staggered_end = 0;
  float cycles_a_block = 0;

  Staging staging[kStagedSlots];
  std::int64_t row_strides[kProblemDims - 1][kSlots] = {};  // from tile to tile along the row dimensions

  [[nodiscard]] SUMEXP_INLINE std::int64_t tile_stride(int dim, int slot) const {
    return dim == kAxis ? part_strides[slot] : row_strides[dim - 1][slot];
  }
};

}  // namespace sumexp::plan
