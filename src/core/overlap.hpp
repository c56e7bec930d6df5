#pragma once

#include "sumexp/view.hpp"

namespace sumexp {

// These two answer true for the rare interleaved layouts that they cannot decide quickly.
bool overlaps_itself(const View& view);
bool overlap(const View& a, const View& b);

// True when each index names the same bytes in both.
bool same_elements(const View& a, const View& b);

}  // namespace sumexp
