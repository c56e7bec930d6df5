// Top-k of rows that are staged whole: see plan::ShortRows.
#include <cuda_pipeline_primitives.h>

#include "cuda/device/dependent_launch.cuh"
#include "cuda/topk/sorting_network.cuh"
#include "cuda/topk/topk_row.cuh"

namespace sumexp::gpu {
namespace {

using plan::kTopkPack;

template <class T>
struct ShortArguments {
  plan::ShortRows plan;
  TopkArguments<T> topk;
};

// A block's rows.
template <class Holding>
class StagedRows {
 public:
  using Held = typename Holding::Held;
  using T = typename Holding::T;

  __device__ __forceinline__ explicit StagedRows(const ShortArguments<T>& arguments)
      : plan_(arguments.plan),
        topk_(arguments.topk),
        first_(static_cast<int>(blockIdx.x) * plan_.rows),
        count_(min(plan_.rows, topk_.rows.count - first_)) {}

  // Rows past the last have no places.
  __device__ __forceinline__ void locate() const {
    share_out(plan_.rows, thread(), plan_.threads, [&](int row) {
      header(row).places = row < count_ ? Row::at(topk_, first_ + row) : Row{};
      header(row).results = topk_.rows.offset_of(first_ + row, kResult);
    });
  }

  __device__ __forceinline__ void stage() const { !Holding::kScored&& plan_.is_aligned ? copy_vectors() : gather(); }

  __device__ __forceinline__ void select() const {
    SUMEXP_NO_UNROLL
    for (int first = 0; first < count_; first += plan_.threads >> plan_.lane_bits) {
      const int row = first + (thread() >> plan_.lane_bits);
      const ops::Scaling<T> scaling = header(row).places.scaling;
      if (plan_.picks_packs) list_best_packs(row, scaling.gain);
      const TopkState<T> state = sum_up(row, scaling, list_best_places(row, scaling.gain));
      if (lane() == 0) header(row).state = state;
    }
  }

  __device__ __forceinline__ void write() const {
    share_out(plan_.rows * k(), thread(), plan_.threads, [&](int item) {
      const auto [row, position] = item_at(item, plan_.k);
      const Header found = header(row);
      if (row < count_) write_selected(topk_, found.places, found.results, position, list(row)[position], found.state);
    });
  }

 private:
  using Row = TopkRow<Holding, int>;
  using Key = ShortKey<Held>;
  using Pack = HeldPack<Holding, kTopkPack>;
  static constexpr int kPiecePlaces = Holding::kScored ? kTopkPack : sizeof(uint4) / sizeof(Held);
  using Piece = HeldPack<Holding, kPiecePlaces>;

  struct alignas(uint4) Header {
    Row places;
    std::int64_t results;
    TopkState<T> state;
  };
  static constexpr int kHeaderBytes = plan::short_row_header_bytes(sizeof(T), Holding::kScored);
  static_assert(sizeof(Header) <= kHeaderBytes);

  struct Item {
    int row;
    int along;
  };

  // Shares out the items among `sharers`, of which this thread is one. The loop itself is the same for all threads,
  // so the compiler knows them to be together after it.
  template <class Body>
  __device__ __forceinline__ static void share_out(int items, int sharer, int sharers, Body&& body) {
    SUMEXP_NO_UNROLL
    for (int first = 0; first < items; first += sharers) {
      if (first + sharer < items) body(first + sharer);
    }
  }

  // Deals out the rows' items so that neighbouring threads take neighbours in global memory.
  [[nodiscard]] __device__ __forceinline__ Item item_at(int item, const plan::FastDivisor& per_row) const {
    const auto [group, along] = per_row.divide(item >> plan_.neighbour_bits);
    return {group << plan_.neighbour_bits | (item & ((1 << plan_.neighbour_bits) - 1)), along};
  }

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] __device__ int k() const { return plan_.k.divisor(); }
  [[nodiscard]] __device__ int lanes() const { return 1 << plan_.lane_bits; }
  [[nodiscard]] __device__ int lane() const { return thread() & (lanes() - 1); }
  [[nodiscard]] __device__ Header& header(int row) const { return *shared_at<Header>(row * kHeaderBytes); }
  [[nodiscard]] __device__ Key* list(int row) const {
    return shared_at<Key>(plan_.lists_offset + row * plan_.lists_pitch);
  }

  // A row has the first vectors of all its packs, then the second ones, so that neighbouring lanes read neighbours.
  [[nodiscard]] __device__ uint4* vectors(int row) const {
    return shared_at<uint4>(plan_.places_offset + row * plan_.places_pitch);
  }
  [[nodiscard]] __device__ uint4* piece_at(int row, unsigned piece) const {
    constexpr int kPieces = kTopkPack / kPiecePlaces;
    return vectors(row) + piece % kPieces * plan_.packs + piece / kPieces;
  }

  [[nodiscard]] __device__ __forceinline__ Pack pack_at(const uint4* first) const {
    Pack pack;
#pragma unroll
    for (int v = 0; v < Pack::kVectors; ++v) pack.set_vector(v, first[v * plan_.packs]);
    return pack;
  }

  [[nodiscard]] __device__ __forceinline__ Piece load_piece(const Row& places, int piece) const {
    return places.template load<kPiecePlaces>(topk_, piece * kPiecePlaces, 0, places.length - piece * kPiecePlaces);
  }

  __device__ __forceinline__ void copy_vectors() const {
    share_out(plan_.rows * plan_.pieces.divisor(), thread(), plan_.threads, [&](int item) {
      const auto [row, piece] = plan_.pieces.divide(item);
      const Row places = header(row).places;
      if ((piece + 1) * kPiecePlaces <= places.length) {
        __pipeline_memcpy_async(piece_at(row, piece), global_at<uint4>(places.starts[0]) + piece, sizeof(uint4));
      } else {
        *piece_at(row, piece) = load_piece(places, piece).vector(0);
      }
    });
    __pipeline_commit();
    __pipeline_wait_prior(0);
  }

  // Several pieces are in flight at a time. Past the last item, threads repeat it.
  __device__ __forceinline__ void gather() const {
    constexpr int kInFlight = Holding::kScored ? 1 : 4;
    const int items = plan_.rows * plan_.pieces.divisor();
    SUMEXP_NO_UNROLL
    for (int first = 0; first < items; first += kInFlight * plan_.threads) {
      Piece pieces[kInFlight];
      uint4* targets[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const auto [row, piece] = item_at(min(first + i * plan_.threads + thread(), items - 1), plan_.pieces);
        pieces[i] = load_piece(header(row).places, piece);
        targets[i] = piece_at(row, piece);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int v = 0; v < Piece::kVectors; ++v) {
          if (first + i * plan_.threads + thread() < items) targets[i][v * plan_.packs] = pieces[i].vector(v);
        }
      }
    }
  }

  // Lists the k best keys of so many packs of keys, and returns the best.
  template <class Fill>
  __device__ __forceinline__ Key list_best(int row, int packs, int count, Fill&& fill) const {
    KeyPack<Key> best;
    keep_best(best, packs, count, lanes(), 1 << plan_.team_bits, fill);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTopkPack; ++i) {
      if (lane() * kTopkPack + i < k()) list(row)[lane() * kTopkPack + i] = best[i];
    }
    __syncwarp();
    return list(row)[0];
  }

  __device__ __forceinline__ void list_best_packs(int row, T gain) const {
    const int turns = (plan_.packs + lanes() - 1) >> plan_.lane_bits;
    const int rounds = (turns + kTopkPack - 1) / kTopkPack;
    list_best(row, rounds << plan_.lane_bits, turns, [&](int index, KeyPack<Key>& keys) {
      int number = (index - lane()) * kTopkPack + lane();
#pragma unroll
      for (int i = 0; i < kTopkPack; ++i, number += lanes()) {
        const Key key = Key::of(pack_at(vectors(row) + min(number, plan_.packs - 1)).best_rank(gain), number);
        keys[i] = either(number < plan_.packs, key, Key{});
      }
    });
  }

  __device__ __forceinline__ Key list_best_places(int row, T gain) const {
    const int packs = plan_.picks_packs ? k() : plan_.packs;
    return list_best(row, packs, static_cast<int>(topk_.rows.width), [&](int index, KeyPack<Key>& keys) {
      for (Key& key : keys) key = {};
      if (index >= packs) return;
      const int number = plan_.picks_packs ? static_cast<int>(list(row)[index].index()) : index;
      const Pack pack = pack_at(vectors(row) + number);
#pragma unroll
      for (int i = 0; i < kTopkPack; ++i) keys[i] = Key::of(pack.rank(i, gain), number * kTopkPack + i);
    });
  }

  [[nodiscard]] __device__ __forceinline__ TopkState<T> sum_up(int row, const ops::Scaling<T>& scaling,
                                                               Key best) const {
    const Selection& selection = topk_.rows.selection;
    TopkState<T> state = state_under<T>(best.rank());
    if (selection.renormalize) {
      share_out(k(), lane(), lanes(),
                [&](int i) { add_selected(state, list(row)[i].place(), scaling, topk_.constants); });
    } else {
      share_out(plan_.packs, lane(), lanes(),
                [&](int i) { pack_at(vectors(row) + i).add_to(state, scaling, topk_.constants, selection.log); });
    }
    if (selection.renormalize || selection.log) state.sums()[0] = sum_lanes(state.sums()[0], plan_.lane_bits);
    state.sums()[1] = sum_lanes(state.sums()[1], plan_.lane_bits);
    return state;
  }

  const plan::ShortRows& plan_;
  const TopkArguments<T>& topk_;
  int first_;
  int count_;
};

template <class Holding, class T = typename Holding::T>
__global__ void __launch_bounds__(plan::kMostTopkThreads, sizeof(T) == 4 ? 2 : 1)
    short_topk_kernel(const __grid_constant__ ShortArguments<T> arguments) {
  const StagedRows<Holding> rows(arguments);
  await_previous_kernel();
  rows.locate();
  __syncthreads();
  rows.stage();
  __syncthreads();
  rows.select();
  __syncthreads();
  rows.write();
}

}  // namespace

void select_in_short_rows(const TopkCall& call, const plan::ShortRows& plan) {
  visit_holding(plan.held, [&]<class Holding>(Holding) {
    using T = typename Holding::T;
    launch(short_topk_kernel<Holding>, ShortArguments<T>{plan, TopkArguments<T>(call)},
           {static_cast<unsigned>(plan.blocks), plan.threads, plan.shared_bytes}, call.limits, call.stream);
  });
}

}  // namespace sumexp::gpu
