#pragma once

#include "core/fail.hpp"
#include "sumexp/context.hpp"

namespace sumexp {

// If the context asks for an explanation, adds the pieces to it as a line and returns true: the caller computes
// nothing.
template <class... Pieces>
bool explains(const Context& context, const Pieces&... pieces) {
  if (context.explanation == nullptr) return false;
  *context.explanation += text_of(pieces..., '\n');
  return true;
}

}  // namespace sumexp
