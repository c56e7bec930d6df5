#pragma once

#include "rows/state.hpp"

namespace sumexp {

// What a row problem over (tokens, classes) has for each token, as the head's own kernels read it.
struct TokenRows {
  struct Operand : Buffer {
    std::int64_t stride = 0;
  };
  static constexpr int kOperands = kSecondUpstream - kTemperature + 1;

  explicit TokenRows(const RowProblem& problem) : count(problem.rows[0]), settings(problem.settings) {
    for (int i = 0; i < kOperands; ++i) {
      const RowOperand& operand = problem.operands.at(kTemperature + i);
      if (operand) operands[i] = {operand, operand.strides[0]};
    }
  }

  std::int64_t count;
  RowSettings settings;
  Operand operands[kOperands];
};

// One token's row, as `read_extent` and `read_inputs` take it.
struct TokenRow {
  const TokenRows& rows;
  std::int64_t token;

  [[nodiscard]] SUMEXP_INLINE bool has(Slot slot) const {
    return slot != kSink && slot != kLengths && slot != kQuery && operand(slot).data != nullptr;
  }
  [[nodiscard]] SUMEXP_INLINE std::int64_t offset(Slot slot) const { return token * operand(slot).stride; }
  template <class T>
  [[nodiscard]] SUMEXP_INLINE T load(Slot slot) const {
    return load_as<T>(operand(slot).data, operand(slot).dtype, offset(slot));
  }

 private:
  [[nodiscard]] SUMEXP_INLINE const TokenRows::Operand& operand(Slot slot) const {
    return rows.operands[slot - kTemperature];
  }
};

// Each token's state, which may go on after the fields of the operation that reads it.
template <class T>
struct TokenStates {
  TokenStates() = default;
  explicit TokenStates(const View& states) : data(static_cast<const T*>(states.data())), stride(states.strides()[0]) {}

  template <class Op>
  [[nodiscard]] SUMEXP_INLINE const ops::State<Op, T>& of(std::int64_t token) const {
    return *reinterpret_cast<const ops::State<Op, T>*>(data + token * stride);
  }

  const T* data = nullptr;
  std::int64_t stride = 0;
};

}  // namespace sumexp
