#pragma once

#include <cstdint>
#include <memory>

#include "core/layout.hpp"
#include "rows/cpu/vector/reducer.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/threads.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// Neighbouring pieces of a block, which one thread takes.
struct Part {
  std::int64_t block;
  std::int64_t index;  // among the block's parts
  std::int64_t begin;
  std::int64_t end;
};

// A range of blocks whose rows threads share, with room for the states of each part.
template <class T>
class Parts {
 public:
  Parts(const RowProblem& problem, const Tiling& tiling, std::int64_t part_pieces, std::int64_t first_block,
        std::int64_t blocks)
      : tiling_(tiling),
        part_pieces_(part_pieces),
        first_block_(first_block),
        blocks_(blocks),
        count_(ceil_div(tiling.pieces, part_pieces)),
        fields_(kernels_for<T>(problem.op, tiling).state_fields),
        states_(allocate_bytes(blocks * count_ * fields_ * tiling.rows * sizeof(T), cpu(), nullptr)) {}

  // Parts in each block.
  [[nodiscard]] std::int64_t count() const { return count_; }

  // Calls `body(worker, part)` on several threads, each with a worker from `make()` that has moved to the block.
  template <class Make, class Body>
  void for_each(Make make, Body body) const {
    parallel_for(blocks_ * count_, tiling_.tile_bytes * part_pieces_, [&](std::int64_t begin, std::int64_t end) {
      auto worker = make();
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t first = task % count_ * part_pieces_;
        const Part part{first_block_ + task / count_, task % count_, first,
                        std::min(first + part_pieces_, tiling_.pieces)};
        worker.move_to(part.block);
        body(worker, part);
      }
    });
  }

  void save(Plane<T> states, std::int64_t block, std::int64_t part) const {
    store_patch<T>(states, saved(block, part), nullptr);
  }

  void restore(Plane<T> states, std::int64_t block, std::int64_t part) const {
    load_patch<T>(saved(block, part), states, nullptr);
  }

  // Leaves the merge of a block's saved states in the reducer.
  void merge(Reducer<T>& reducer, std::int64_t block) const {
    reducer.merge_parts(count_, [&](std::int64_t part, Plane<T> states) { restore(states, block, part); });
  }

 private:
  [[nodiscard]] Patch saved(std::int64_t block, std::int64_t part) const {
    T* data = static_cast<T*>(states_.get()) + ((block - first_block_) * count_ + part) * fields_ * tiling_.rows;
    return {data, dtype_of<T>, fields_, tiling_.rows, tiling_.rows, 1};
  }

  const Tiling& tiling_;
  std::int64_t part_pieces_;
  std::int64_t first_block_;
  std::int64_t blocks_;
  std::int64_t count_;
  int fields_;
  std::shared_ptr<void> states_;
};

}  // namespace sumexp::host::SUMEXP_TARGET
