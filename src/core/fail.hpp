#pragma once

#include <sstream>

#include "sumexp/error.hpp"

namespace sumexp {

// Throws an Error whose message is the pieces, printed in turn. `named` adds the operation.
template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Pieces&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw Error(kind, message.str());
}

// Runs a public operation, and starts the message of whatever it throws with its name.
template <class Body>
decltype(auto) named(const char* operation, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    fail(error.kind(), operation, ": ", error.what());
  }
}

}  // namespace sumexp
