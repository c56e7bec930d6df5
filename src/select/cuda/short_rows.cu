// Top-k of rows that are staged whole: see plan::ShortRows.
#include "runtime/cuda/dependent_launch.cuh"
#include "select/cuda/sorting_network.cuh"
#include "select/cuda/staged_rows.cuh"

namespace sumexp::gpu {
namespace {

using plan::kTopkPack;

// Works out one staged row's results. Its lanes share a warp, and the whole warp goes through this together.
template <class Holding>
class ShortRow {
 public:
  using T = typename Holding::T;

  __device__ __forceinline__ ShortRow(const ShortArguments<T>& arguments, const StagedRows<Holding>& rows, int row)
      : plan_(arguments.plan),
        topk_(arguments.topk),
        rows_(rows),
        row_(row),
        places_(rows.header(row)),
        list_(rows.list(row)) {}

  __device__ __forceinline__ void select() const {
    if (plan_.picks_packs) list_best_packs();
    list_best_places(plan_.most_candidates > 0 ? collect_candidates() : 0);
    const TopkState<T> state = sum_up();
    __syncwarp();
    share_out(k(), lane(), lanes(), [&](int i) { keep_value(i, list_[i], state); });
  }

  // The same in a third of the instructions, for a row that is one lane's single pack.
  __device__ __forceinline__ void select_in_one_pack() const {
    const Pack pack = rows_.pack_at(row_, 0);
    KeyPack<Key> keys{};
    for_each_up_to(width(), [&](int i) { keys[i] = Key::of(pack.rank(i, places_.scaling.gain), i); });
    sort_pack(keys, width());
    TopkState<T> state = state_under<T>(keys[0].rank());
    const int summed = topk_.rows.selection.renormalize ? k() : width();
#pragma unroll
    for (int i = 0; i < kTopkPack && i < summed; ++i) add(ops::LogSoftmax{}, state.sums(), state, keys[i].place());
#pragma unroll
    for (int i = 0; i < kTopkPack && i < k(); ++i) list_[i] = keys[i];
    SUMEXP_NO_UNROLL
    for (int i = 0; i < k(); ++i) keep_value(i, list_[i], state);
  }

 private:
  using Key = typename StagedRows<Holding>::Key;
  using Pack = typename StagedRows<Holding>::Pack;

  [[nodiscard]] __device__ int width() const { return static_cast<int>(topk_.rows.width); }
  [[nodiscard]] __device__ int k() const { return plan_.k.divisor(); }
  [[nodiscard]] __device__ int lanes() const { return 1 << plan_.lane_bits; }
  [[nodiscard]] __device__ int lane() const { return static_cast<int>(threadIdx.x) & (lanes() - 1); }

  template <class Op>
  __device__ __forceinline__ void add(Op /*op*/, T* sums, const TopkState<T>& state, ops::Place<T> place) const {
    ops::weigh(place, state, places_.scaling);
    Op::fold(sums, place, topk_.constants);
  }

  __device__ __forceinline__ void keep_value(int position, const Key& key, const TopkState<T>& state) const {
    rows_.values(row_)[position] =
        convert<typename Holding::Held>(places_.value_of(topk_, key, state, rows_.first() + row_));
  }

  // Calls `body` with the numbers in a pack, or only in its first half if that has `count` of them.
  template <class Body>
  __device__ __forceinline__ static void for_each_up_to(int count, Body&& body) {
#pragma unroll
    for (int i = 0; i < kTopkPack / 2; ++i) body(i);
    if (count <= kTopkPack / 2) return;
#pragma unroll
    for (int i = kTopkPack / 2; i < kTopkPack; ++i) body(i);
  }

  __device__ __forceinline__ void list_best_packs() const {
    BestKeys<Key> best(k(), 1 << plan_.list_bits);
    SUMEXP_NO_UNROLL
    for (int first = 0; first < plan_.packs; first += kTopkPack * lanes()) {
      const int count = (plan_.packs - first + lanes() - 1) >> plan_.lane_bits;
      KeyPack<Key> keys{};
      for_each_up_to(count, [&](int i) {
        const int number = first + i * lanes() + lane();
        const Key key =
            Key::of(rows_.pack_at(row_, min(number, plan_.packs - 1)).best_rank(places_.scaling.gain), number);
        keys[i] = either(number < plan_.packs, key, Key{});
      });
      best.take(keys, count, first == 0);
    }
    best.finish(lanes(), plan_.packs, list_);
  }

  // Few places of the listed packs reach the peak of the last. Notes those, and returns the most that a row of this
  // warp has, or 0 if one has no room for them.
  [[nodiscard]] __device__ __forceinline__ int collect_candidates() const {
    const auto [count, indices] = rows_.candidates(row_);
    if (lane() == 0) *count = 0;
    __syncwarp();
    const Key last = list_[k() - 1];
    share_out(k(), lane(), lanes(), [&, count = count, indices = indices](int entry) {
      const auto number = list_[entry].index();
      const Pack pack = rows_.pack_at(row_, static_cast<int>(number));
      const ops::Rank<T> least = last.rank() + (number > last.index() ? 1 : 0);  // may wrap, and let all through
      unsigned marks = 0;
#pragma unroll
      for (int i = 0; i < kTopkPack; ++i) marks |= pack.rank(i, places_.scaling.gain) >= least ? 1U << i : 0;
      SUMEXP_NO_UNROLL
      for (int at = atomicAdd(count, __popc(marks)); marks != 0 && at < plan_.most_candidates; marks &= marks - 1) {
        indices[at++] = static_cast<std::uint16_t>(number * kTopkPack + __ffs(static_cast<int>(marks)) - 1);
      }
    });
    __syncwarp();
    const int most = most_in_warp(*count);
    return most <= plan_.most_candidates ? most : 0;
  }

  __device__ __forceinline__ void fill_with_candidates(KeyPack<Key>& keys, int first) const {
    const auto [count, indices] = rows_.candidates(row_);
    const int found = *count - first;
    int numbers[kTopkPack];
    typename Holding::Held values[kTopkPack];
#pragma unroll
    for (int i = 0; i < kTopkPack; ++i) {
      numbers[i] = i < found ? indices[first + i] : 0;
      values[i] = rows_.values(row_)[numbers[i]];
    }
    Pack pack;
    pack.assign(values);
#pragma unroll
    for (int i = 0; i < kTopkPack; ++i)
      keys[i] = either(i < found, Key::of(pack.rank(i, places_.scaling.gain), numbers[i]), Key{});
  }

  // Among so many candidates, or if there are none, among the listed packs or the whole row.
  __device__ __forceinline__ void list_best_places(int candidates) const {
    const int packs = candidates > 0 ? (candidates + kTopkPack - 1) / kTopkPack : plan_.picks_packs ? k() : plan_.packs;
    BestKeys<Key> best(k(), 1 << plan_.list_bits);
    SUMEXP_NO_UNROLL
    for (int first = 0; first < packs; first += lanes()) {
      KeyPack<Key> keys{};
      if (const int index = first + lane(); candidates > 0) {
        fill_with_candidates(keys, index * kTopkPack);
      } else if (index < packs) {
        const int number = plan_.picks_packs ? static_cast<int>(list_[index].index()) : index;
        const Pack pack = rows_.pack_at(row_, number);
        for_each_up_to(width(),
                       [&](int i) { keys[i] = Key::of(pack.rank(i, places_.scaling.gain), number * kTopkPack + i); });
      }
      best.take(keys, width(), first == 0);
    }
    best.finish(lanes(), packs, list_);
  }

  // Only a logarithm needs the places at the peak apart.
  [[nodiscard]] __device__ __forceinline__ TopkState<T> sum_up() const {
    const Selection& selection = topk_.rows.selection;
    TopkState<T> state = state_under<T>(list_[0].rank());
    const auto add_packs = [&]<class Op>(Op op, T* totals) {
      share_out(plan_.packs, lane(), lanes(), [&](int number) {
        const Pack pack = rows_.pack_at(row_, number);
        T sums[2] = {T(-0.0), T(-0.0)};  // the one zero that the compiler may leave out of an addition
        for_each_up_to(width(), [&](int i) { add(op, sums, state, pack.place(i, places_.scaling)); });
        for (int i = 0; i < Op::kSums; ++i) totals[i] += sums[i];
      });
    };
    if (selection.renormalize) {
      share_out(k(), lane(), lanes(), [&](int i) { add(ops::LogSoftmax{}, state.sums(), state, list_[i].place()); });
    } else {
      selection.log ? add_packs(ops::LogSoftmax{}, state.sums()) : add_packs(ops::Softmax{}, state.sums() + 1);
    }
    if (selection.renormalize || selection.log) state.sums()[0] = sum_lanes(state.sums()[0], plan_.lane_bits);
    state.sums()[1] = sum_lanes(state.sums()[1], plan_.lane_bits);
    return state;
  }

  const plan::ShortRows& plan_;
  const TopkArguments<T>& topk_;
  const StagedRows<Holding>& rows_;
  int row_;
  const typename StagedRows<Holding>::Row& places_;
  Key* list_;
};

template <class Holding, class T = typename Holding::T>
__global__ void __launch_bounds__(plan::kMostTopkThreads, sizeof(T) == 4 ? 2 : 1)
    short_topk_kernel(const __grid_constant__ ShortArguments<T> arguments) {
  const plan::ShortRows& plan = arguments.plan;
  const StagedRows<Holding> rows(arguments);
  if (static_cast<int>(blockIdx.x) < plan.prefetch.early_blocks) rows.prefetch(0);
  await_previous_kernel();
  rows.locate();
  __syncthreads();
  rows.stage();
  __syncthreads();
  if (plan.prefetch.early_blocks > 0) rows.prefetch(plan.prefetch.early_blocks / 2);
  SUMEXP_NO_UNROLL
  for (int first = 0; first < rows.count(); first += plan.threads >> plan.lane_bits) {
    const ShortRow<Holding> row(arguments, rows, first + (static_cast<int>(threadIdx.x) >> plan.lane_bits));
    plan.packs == 1 && plan.lane_bits == 0 ? row.select_in_one_pack() : row.select();
  }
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
