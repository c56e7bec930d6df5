#pragma once

#include <cstdint>

namespace sumexp {

// What top-k keeps of each row.
struct Selection {
  std::int64_t k = 1;
  bool renormalize = false;  // over the k places kept
  bool log = false;
};

}  // namespace sumexp
