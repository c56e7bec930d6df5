#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>

namespace sumexp::plan {

// Rows of logits start at multiples of this many classes, and products are split there, for cuBLAS's fast kernels.
inline constexpr std::int64_t kClassAlignment = 64;

struct HeadGradient {
  bool is_wanted = false;
  bool is_half = false;
};

struct HeadProblem {
  std::int64_t tokens;
  std::int64_t classes;
  std::int64_t width;
  int logit_bytes;
  std::int64_t workspace_bytes;
  HeadGradient hidden;
  HeadGradient weight;
  bool has_states;  // of each row, without which the logits cannot be cut by classes
};

// One sweep over all logits. A chunk of tokens gives whole rows of the hidden gradient and a share of the weight
// gradient, and a chunk of classes the reverse.
struct HeadPass {
  std::int64_t length;       // of a chunk
  bool sums_shares = false;  // takes the gradient of which each chunk has a share
  bool sums_widely = false;  // and adds the shares up in float32 scratch memory
};

struct HeadPlan {
  std::optional<HeadPass> by_tokens;
  std::optional<HeadPass> by_classes;
};

// One pass where the shares can be summed accurately within the workspace, and otherwise one for each gradient.
HeadPlan plan_head(const HeadProblem& problem);

std::ostream& operator<<(std::ostream& stream, const HeadPlan& plan);

}  // namespace sumexp::plan
