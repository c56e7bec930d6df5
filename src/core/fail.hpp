#pragma once

#include <sstream>

#include "sumexp/error.hpp"

namespace sumexp {

template <class... Pieces>
std::string text_of(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

// Throws an Error whose message is the pieces, printed in turn. `named` adds the operation.
template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorKind kind, const Pieces&... pieces) {
  throw Error(kind, text_of(pieces...));
}

// Runs a public operation, and starts the message of whatever it throws with its name.
template <class Body>
decltype(auto) named(const char* operation, Body&& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Error(error, operation);
  }
}

}  // namespace sumexp
