#pragma once

#include <cstddef>
#include <cstdint>

#include "core/row_problem.hpp"
#include "plan/fast_divisor.hpp"

// One launch of a row kernel. A block takes a tile of the problem: some places of the axis, for some rows of the two
// innermost row dimensions. It stages each operand's box of that tile in shared memory. Its threads fold their rows
// from there, merge, and emit into shared memory, and the box is copied back. Because the box and not the row meets
// global memory, odd widths, short rows and strided axes all move in aligned 16-byte pieces.
namespace sumexp::plan {

inline constexpr int kWarp = 32;
inline constexpr int kMaxThreads = 512;
inline constexpr int kMaxCluster = 16;
inline constexpr int kChunkBytes = 16;
inline constexpr int kGroup = 4;      // adjacent places that a lane may take in one access
inline constexpr int kMostHeld = 24;  // places that a thread may keep in registers
inline constexpr int kMaxNarrowThreads = 256;
inline constexpr int kStagedSlots = kUpstream + 1;
inline constexpr int kHeaderBytes = 1024;  // of shared memory, for two Tiles and the barriers

enum TileDim : std::uint8_t { kAxis, kInner, kOuter };
inline constexpr int kTileDims = 3;
inline constexpr int kGridDims = kMaxRank + 1;

enum class Kernel : std::uint8_t {
  lanes,   // the threads that share a row go over its staged places twice
  narrow,  // a thread holds a whole staged row in registers
  direct,  // nothing is staged: threads hold their places in registers, which is quickest while latency counts
};

enum class CopyMethod : std::uint8_t {
  none,
  elements,  // one at a time, at any stride
  chunks,    // 16 bytes a thread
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
  int loose_elements = 0;  // in the box: elements_a_run for each run
  int run_thread_bits = 0;
  int element_bytes = 0;
  std::uint8_t run_dims = 0;  // a bit for each TileDim
  CopyMethod method = CopyMethod::none;
  Clip clip = Clip::none;
  bool aligned = false;   // every run starts and ends on a multiple of 16 bytes
  bool reversed = false;  // runs go down in memory
};

// Which thread takes which places. A row's lanes take its places in turn, and a block has `slots` rows under way.
struct ThreadMap {
  int threads = 0;
  int lane_bits = 0;
  int lane_shift = 0;       // the thread index has this many bits of the slot below the lane
  int warp_lane_bits = 0;   // of the lanes that share a warp
  int interleave_bits = 0;  // if not 0, log2 of the warps, which take rows in turn to spread over the banks

  [[nodiscard]] SUMEXP_INLINE int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] SUMEXP_INLINE int slots() const { return threads >> lane_bits; }
  [[nodiscard]] SUMEXP_INLINE int lane_of(int thread) const { return (thread >> lane_shift) & (lanes() - 1); }
  [[nodiscard]] SUMEXP_INLINE int slot_of(int thread) const {
    if (interleave_bits != 0) return ((thread % kWarp) >> lane_bits << interleave_bits) + thread / kWarp;
    return (thread & ((1 << lane_shift) - 1)) | (thread >> (lane_shift + lane_bits) << lane_shift);
  }
};

// What the blocks along the axis have to do with each other.
enum class Parts : std::uint8_t {
  independent,  // each has a whole row, writes its own state, or reads all states
  cluster,      // they merge through each other's shared memory
  of_states,    // the axis runs over kStatesIn, and each merges its share of them
};

struct TilePlan {
  ThreadMap map;
  Kernel kernel = Kernel::lanes;
  Parts parts = Parts::independent;
  // This is a split's second pass over the inputs. It may read them before the first has ended, and goes from the last
  // tile to the first to find them in the cache.
  bool rereads = false;
  // Lanes take their places in groups, which are aligned alike in all the operands of that pass.
  bool folds_groups = false;
  bool emits_groups = false;
  bool clips = false;        // some Staging does
  bool scans_mask = false;   // to narrow the visible ranges
  bool shares_mask = false;  // all rows of a tile have the same
  // The L2 cache is asked for the inputs of a small problem while the previous kernel still runs. In a large one,
  // each block from `first_lookout` on asks for those of the block `lookahead` after it.
  bool prefetches = false;
  int lookahead = 0;
  int first_lookout = 0;
  int blocks = 0;
  int shared_bytes = 0;
  int states_offset = 0;
  int ranges_offset = 0;
  int range_stride = 0;  // 1 for a range a row, 0 for one that covers all rows
  int states_in = 0;
  int rows = 0;  // in a whole tile
  FastDivisor inner_rows;
  int extents[kTileDims] = {};
  int last_extents[kTileDims] = {};
  std::uint32_t present = 0;  // a bit for each Slot
  std::uint32_t staged_inputs = 0;
  int grid_rank = 0;
  FastDivisor grid[kGridDims];  // tiles along each dimension, the axis first

  DType dtypes[kSlots] = {};
  std::byte* data[kSlots] = {};
  std::int64_t strides[kTileDims][kSlots] = {};  // in bytes; kQuery has elements of 1 byte
  Staging staging[kStagedSlots];
  std::int64_t grid_strides[kGridDims][kSlots] = {};  // from tile to tile

  [[nodiscard]] SUMEXP_INLINE bool has(Slot slot) const { return (present >> slot & 1U) != 0; }
};

}  // namespace sumexp::plan
