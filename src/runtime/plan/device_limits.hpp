#pragma once

namespace sumexp::plan {

inline constexpr int kPacketBytes = 16;      // the most that one load or store of a thread moves
inline constexpr int kMaxThreads = 512;      // a block
inline constexpr int kMaxCluster = 16;       // blocks
inline constexpr int kSectorBytes = 32;      // in which memory is read and written
inline constexpr int kReservedBytes = 1024;  // of shared memory, that the driver takes with each block

// What the planner knows of a GPU, or of the share of one that a call has.
struct DeviceLimits {
  int multiprocessors;
  int threads_per_multiprocessor;
  int shared_bytes_per_multiprocessor;
  int shared_bytes_per_block;
  int l2_bytes;
  bool has_sm90_features;  // bulk copies, clusters and dependent launches, in the chip and in this build's code for it
  int largest_cluster = 1;
  float bytes_a_cycle = 0;  // that memory delivers in a multiprocessor's clock cycle

  bool operator==(const DeviceLimits&) const = default;
};

}  // namespace sumexp::plan
