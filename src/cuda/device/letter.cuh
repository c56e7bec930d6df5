#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>

#include "plan/tile_plan.hpp"

namespace sumexp::gpu {

// A state on its way between blocks, in global memory. Each 16 bytes move atomically, and end in a stamp that tells
// what they are. So neither side needs a memory fence, which would wait for the stores of a whole tile.
template <class State>
class Letter {
 public:
  static constexpr int kChunks = plan::letter_bytes(sizeof(State)) / plan::kChunkBytes;

  __device__ __forceinline__ void post(const State& state, unsigned stamp) {
    std::uint32_t words[3 * kChunks] = {};
    memcpy(words, &state, sizeof(State));
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const std::uint32_t* const own = words + 3 * i;
      asm volatile(
          "{ .reg .b128 chunk; mov.b128 chunk, {%1, %2}; st.relaxed.gpu.global.b128 [%0], chunk; }" ::"l"(chunks_ + i),
          "l"(std::uint64_t{own[1]} << 32 | own[0]), "l"(std::uint64_t{stamp} << 32 | own[2])
          : "memory");
    }
  }

  // Waits until the letters that `letter_at(i)` gives bear the stamp, and takes their states. A null has an empty one.
  template <int N, class LetterAt>
  __device__ __forceinline__ static void await(State (&states)[N], unsigned stamp, LetterAt&& letter_at) {
    Letter copies[N];
    unsigned due = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) due |= letter_at(i) != nullptr ? 1U << i : 0;
    // All that are due are read together, since a read takes long while memory is busy.
    SUMEXP_NO_UNROLL
    while (due != 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if ((due >> i & 1) != 0) copies[i].copy(letter_at(i));
      }
#pragma unroll
      for (int i = 0; i < N; ++i) due &= copies[i].bears(stamp) ? ~(1U << i) : ~0U;
      if (due != 0) __nanosleep(kNapNanoseconds);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) states[i] = letter_at(i) != nullptr ? copies[i].state() : State::empty();
  }

 private:
  static constexpr unsigned kNapNanoseconds = 100;

  __device__ __forceinline__ void copy(const Letter* letter) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      asm volatile("{ .reg .b128 chunk; ld.relaxed.gpu.global.b128 chunk, [%2]; mov.b128 {%0, %1}, chunk; }"
                   : "=l"(chunks_[i].x), "=l"(chunks_[i].y)
                   : "l"(letter->chunks_ + i)
                   : "memory");
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool bears(unsigned stamp) const {
    bool all = true;
    for (const ulonglong2& chunk : chunks_) all &= static_cast<unsigned>(chunk.y >> 32) == stamp;
    return all;
  }

  [[nodiscard]] __device__ __forceinline__ State state() const {
    std::uint32_t words[3 * kChunks];
    for (int i = 0; i < kChunks; ++i) memcpy(words + 3 * i, chunks_ + i, 3 * sizeof(std::uint32_t));
    State state;
    memcpy(&state, words, sizeof(State));
    return state;
  }

  ulonglong2 chunks_[kChunks] = {};
};

}  // namespace sumexp::gpu
