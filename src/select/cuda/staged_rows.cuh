#pragma once

#include <cuda_pipeline_primitives.h>

#include "select/cuda/topk_row.cuh"

namespace sumexp::gpu {

template <class T>
struct ShortArguments {
  plan::ShortRows plan;
  TopkArguments<T> topk;
};

// Shares out the items among `sharers`, of which this thread is one. The loop itself is the same for all threads,
// so the compiler knows them to be together after it.
template <class Body>
__device__ __forceinline__ void share_out(int items, int sharer, int sharers, Body&& body) {
  SUMEXP_NO_UNROLL
  for (int first = 0; first < items; first += sharers) {
    if (first + sharer < items) body(first + sharer);
  }
}

// A block's short rows in shared memory: brings their places in, and their results out. See plan::ShortRows.
template <class Holding>
class StagedRows {
 public:
  using Held = typename Holding::Held;
  using T = typename Holding::T;
  using Row = TopkRow<Holding, int>;
  using Key = ShortKey<Held>;
  using Pack = HeldPack<Holding, plan::kTopkPack>;

  __device__ __forceinline__ explicit StagedRows(const ShortArguments<T>& arguments)
      : plan_(arguments.plan),
        topk_(arguments.topk),
        first_(static_cast<int>(blockIdx.x) * plan_.rows),
        count_(min(plan_.rows, topk_.rows.count - first_)) {}

  [[nodiscard]] __device__ int count() const { return count_; }
  [[nodiscard]] __device__ int first() const { return first_; }
  [[nodiscard]] __device__ Row& header(int row) const { return shared_at<Header>(0)[row].places; }
  [[nodiscard]] __device__ __forceinline__ Pack pack_at(int row, int number) const {
    Pack pack;
#pragma unroll
    for (int v = 0; v < Pack::kPackets; ++v) pack.set_packet(v, packets(row)[number * Pack::kPackets + v]);
    return pack;
  }
  // A row's results: the keys of its best places, and their values, which take the places' room.
  [[nodiscard]] __device__ Key* list(int row) const {
    return shared_at<Key>(plan_.lists_offset + row * plan_.lists_pitch);
  }
  [[nodiscard]] __device__ Held* values(int row) const { return reinterpret_cast<Held*>(packets(row)); }

  struct Candidates {
    int* count;
    std::uint16_t* indices;
  };
  [[nodiscard]] __device__ Candidates candidates(int row) const {
    auto* const count = reinterpret_cast<int*>(list(row) + k());
    return {count, reinterpret_cast<std::uint16_t*>(count + 1)};
  }

  // Asks the L2 cache for the places of this block, or of a later one.
  __device__ __forceinline__ void prefetch(int blocks_on) const {
    const int block = static_cast<int>(blockIdx.x) + blocks_on;
    if (!plan_.prefetches_each_place) return prefetch_share(plan_.prefetch, block);
    if (thread() >= topk_.rows.width || block >= plan_.blocks) return;
    prefetch_from(plan_.prefetch,
                  topk_.rows.address_of(block * plan_.rows, kScores, thread() * topk_.rows[kScores].axis_stride));
  }

  // Rows past the last have no places.
  __device__ __forceinline__ void locate() const {
    share_out(plan_.rows, thread(), plan_.threads, [&](int row) {
      header(row) = row < count_ ? Row::at(topk_, first_ + row) : Row{};
      if (!plan_.has_flat_results) results(row) = topk_.rows.offset_of(first_ + row, kResult);
    });
  }

  __device__ __forceinline__ void stage() const {
    if (Holding::kScored || topk_.rows[kScores].axis_stride != 1) return gather<false>();
    plan_.is_aligned ? copy_packets() : gather<true>();
  }

  __device__ __forceinline__ void write() const {
    const plan::TopkRows& rows = topk_.rows;
    const auto write_at = [&](std::int64_t offset, int row, int position) {
      rows.indices[offset] = header(row).index_of(rows, list(row)[position].index());
      store_floating(rows[kResult].data, Holding::kScored ? rows[kResult].dtype : dtype_of<Held>, offset,
                     values(row)[position]);
    };
    if (plan_.has_flat_results) {
      return share_out(count_ * k(), thread(), plan_.threads, [&](int item) {
        const auto [row, position] = plan_.k.divide(item);
        write_at(std::int64_t{first_} * k() + item, row, position);
      });
    }
    share_out(plan_.rows * k(), thread(), plan_.threads, [&](int item) {
      const auto [row, position] = item_at(item, plan_.k);
      if (row >= count_) return;
      write_at(results(row) + static_cast<unsigned>(position) * rows[kResult].axis_stride, row, position);
    });
  }

 private:
  static constexpr int kPiecePlaces = Holding::kScored ? plan::kTopkPack : sizeof(uint4) / sizeof(Held);
  using Piece = HeldPack<Holding, kPiecePlaces>;

  struct alignas(uint4) Header {
    Row places;
    std::int64_t results;  // the offset of the first, unless they are flat
  };
  static_assert(sizeof(Header) == plan::short_row_header_bytes(sizeof(T), Holding::kScored));

  struct Item {
    int row;
    int along;
  };

  // Deals out the rows' items so that neighbouring threads take neighbours in global memory.
  template <bool kDense = false>
  [[nodiscard]] __device__ __forceinline__ Item item_at(int item, const plan::FastDivisor& per_row) const {
    const int bits = kDense ? 0 : plan_.neighbour_bits;
    const auto [group, along] = per_row.divide(item >> bits);
    return {group << bits | (item & ((1 << bits) - 1)), along};
  }

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] __device__ int k() const { return plan_.k.divisor(); }
  [[nodiscard]] __device__ std::int64_t& results(int row) const { return shared_at<Header>(0)[row].results; }
  [[nodiscard]] __device__ uint4* packets(int row) const {
    return shared_at<uint4>(plan_.places_offset + row * plan_.places_pitch);
  }

  template <bool kDense>
  [[nodiscard]] __device__ __forceinline__ Piece load_piece(const Row& places, int piece) const {
    return places.template load<kPiecePlaces, kDense>(topk_, piece * kPiecePlaces, 0,
                                                      places.end - piece * kPiecePlaces);
  }

  __device__ __forceinline__ void copy_packets() const {
    share_out(plan_.rows * plan_.pieces.divisor(), thread(), plan_.threads, [&](int item) {
      const auto [row, piece] = plan_.pieces.divide(item);
      const Row places = header(row);
      if ((piece + 1) * kPiecePlaces <= places.end) {
        __pipeline_memcpy_async(packets(row) + piece, global_at<uint4>(places.starts[0]) + piece, sizeof(uint4));
      } else {
        packets(row)[piece] = load_piece<true>(places, piece).packet(0);
      }
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // Several pieces are in flight at a time. Past the last item, threads repeat it.
  template <bool kDense>
  __device__ __forceinline__ void gather() const {
    constexpr int kInFlight = Holding::kScored ? 1 : 4;
    const int items = plan_.rows * plan_.pieces.divisor();
    SUMEXP_NO_UNROLL
    for (int first = 0; first < items; first += kInFlight * plan_.threads) {
      Piece pieces[kInFlight];
      uint4* targets[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * plan_.threads >= items) break;
        const auto [row, piece] = item_at<kDense>(min(first + i * plan_.threads + thread(), items - 1), plan_.pieces);
        pieces[i] = load_piece<kDense>(header(row), piece);
        targets[i] = packets(row) + piece * Piece::kPackets;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int v = 0; v < Piece::kPackets; ++v) {
          if (first + i * plan_.threads + thread() < items) targets[i][v] = pieces[i].packet(v);
        }
      }
    }
  }

  const plan::ShortRows& plan_;
  const TopkArguments<T>& topk_;
  int first_;
  int count_;
};

}  // namespace sumexp::gpu
