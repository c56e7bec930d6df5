#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>

namespace sumexp::plan {

// Rows of logits start at multiples of this many classes, and products are split there, for cuBLAS's fast kernels.
inline constexpr std::int64_t kClassAlignment = 64;

// The distance between rows of so many logits.
std::int64_t pitch_of(std::int64_t classes);

// What a chunk takes.
struct ChunkBytes {
  int held;            // for each logit, until the chunk's last matmul
  int passing;         // for each logit, only until its row has its gradient
  std::int64_t token;  // for each token
};

struct HeadProblem {
  std::int64_t tokens;
  std::int64_t classes;
  std::int64_t width;
  ChunkBytes bytes;
  std::int64_t workspace_bytes;
  bool wants_hidden = false;
  bool wants_weight = false;
  bool sums_in_half = false;  // the weight gradient
  bool has_states = false;    // of each row, without which the logits cannot be cut by classes
};

// One sweep over all logits: for each slab of classes, for each block of tokens, chunk after chunk. A block's hidden
// gradient is summed in float32. Each block has a share of the weight gradient.
struct HeadPass {
  std::int64_t slab;
  std::int64_t tokens;   // of a block
  std::int64_t classes;  // of a chunk
  ChunkBytes bytes;
  std::int64_t buffer_bytes;  // for a chunk
  bool takes_hidden = false;
  bool takes_weight = false;
  bool sums_widely = false;  // a slab's shares, in float32 scratch memory
};

// At least one of the two.
struct HeadPlan {
  std::optional<HeadPass> by_rows;     // whose chunks have all classes, and so give the rows' states
  std::optional<HeadPass> by_classes;  // which needs those states
};

// One pass where the weight gradient can be summed accurately within the workspace, and otherwise two.
HeadPlan plan_head(const HeadProblem& problem);

// The pass that takes all logits as one chunk, whatever the workspace, and whether that fits it.
HeadPass whole_pass(const HeadProblem& problem);
bool fits_whole(const HeadProblem& problem);

// How many of a chunk's `rows` get their gradient next, if the buffer has `free_bytes` after that of the earlier ones.
// Their passing bytes lie at its end.
std::int64_t rows_at_once(std::int64_t rows, std::int64_t classes, const ChunkBytes& bytes, std::int64_t free_bytes);

std::ostream& operator<<(std::ostream& stream, const HeadPlan& plan);

}  // namespace sumexp::plan
