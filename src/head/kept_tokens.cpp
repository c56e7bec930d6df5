#include "head/kept_tokens.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "head/token_steps.hpp"
#include "runtime/cpu/threads.hpp"
#include "runtime/cuda/capture_id.hpp"
#include "runtime/devices.hpp"
#include "sumexp/elementwise.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

// A GPU takes about as long for these multiply-adds, a few times over, as the host for its wait.
constexpr double kWorthAWait = 4e9;

Dims with_first(std::int64_t size, Dims shape) {
  shape.insert(0, size);
  return shape;
}

// `packed` is dense, and `whole` within each row.
void copy_rows(const View& listed, const View& packed, const View& whole, bool packs, const Context& context) {
  if (packed.size() == 0 || context.explanation != nullptr) return;
  const int bytes = size_of(packed.dtype());
  const RowCopy copy{static_cast<const std::int64_t*>(listed.data()),
                     listed.size(),
                     packed.size() / listed.size() * bytes,
                     static_cast<std::byte*>(packed.data()),
                     static_cast<std::byte*>(whole.data()),
                     whole.strides()[0] * bytes,
                     packs};
  if constexpr (kHasCuda) {
    if (packed.device().is_cuda()) return gpu::copy_rows(copy, packed.device(), context);
  }
  host::parallel_for(copy.rows, copy.row_bytes, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      std::byte* const own = copy.packed + i * copy.row_bytes;
      std::byte* const other = copy.whole + copy.listed[i] * copy.whole_pitch;
      std::memcpy(packs ? own : other, packs ? other : own, copy.row_bytes);
    }
  });
}

}  // namespace

KeptTokens::KeptTokens(const View& hidden, const Context& context, std::optional<Tensor> listed)
    : shape_(std::span(hidden.shape().begin(), hidden.rank() - 1)),
      device_(hidden.device()),
      context_(context),
      listed_(std::move(listed)) {
  if (listed_ && (listed_->dtype() != DType::int64 || count() > shape_.product())) {
    fail(ErrorKind::value, "the saved tokens are not among these ", shape_.product());
  }
}

void KeptTokens::keep_marked(const View& marks, std::int64_t ignored, std::int64_t work) {
  const std::int64_t all = shape_.product();
  if (all == 0 || context_.explanation != nullptr) return;
  const Tensor flat = take_marks(marks);
  const Tensor listed = empty({all + 1}, DType::int64, device_, context_);
  TokenListing listing{TokenValues(flat), ignored, all, static_cast<std::int64_t*>(listed.data()), true};
  std::int64_t kept = 0;
  if (!device_.is_cuda()) {
    for (std::int64_t token = 0; token < all; ++token) {
      if (listing.keeps(token)) listing.listed[kept++] = token;
    }
  } else if constexpr (kHasCuda) {
    const bool is_large = context_.hints.as_large || static_cast<double>(all) * static_cast<double>(work) > kWorthAWait;
    listing.packs = is_large && gpu::capture_id(device_, context_.stream) == 0;
    kept = gpu::list_tokens(listing, device_, context_);
  }
  if (kept < all || !listing.packs) listed_ = listed.slice(0, {0, kept});
}

Numbers KeptTokens::counted() const {
  if (!listed_ || is_packed()) return static_cast<double>(count());
  return View(sum_to(astype(not_equal(*listed_, -1, context_), DType::float64, context_), {}, context_));
}

Tensor KeptTokens::take(const View& input, const Dims& further) const {
  if (input.rank() == 0) return {input, nullptr};
  Dims whole = shape_;
  for (const std::int64_t size : further) whole.push_back(size);
  Tensor flat = reshape({input.broadcast_to(whole), nullptr}, with_first(shape_.product(), further), context_);
  return is_packed() ? take_rows(with_dense_rows(flat), {}) : flat;
}

Tensor KeptTokens::take_marks(const View& marks) const {
  if (marks.rank() == 0) return {marks.restrided({count()}, {0}), nullptr};
  return take(marks, marks.rank() > shape_.size() ? Dims{marks.shape()[marks.rank() - 1]} : Dims{});
}

Tensor KeptTokens::with_dense_rows(const Tensor& matrix) const {
  return matrix.select(0, 0).is_contiguous() ? matrix : contiguous(matrix, context_);
}

Tensor KeptTokens::take_rows(const View& matrix, const Slice& rows) const {
  if (!listed_) return {matrix.slice(0, rows), nullptr};
  const View listed = listed_->slice(0, rows);
  Dims shape = matrix.shape();
  shape[0] = listed.size();
  Tensor packed = empty(shape, matrix.dtype(), device_, context_);
  copy_rows(listed, packed, matrix, true, context_);
  return packed;
}

void KeptTokens::put_rows(const View& values, const Slice& rows, const View& matrix) const {
  copy_rows(listed_.value().slice(0, rows), values, matrix, false, context_);
}

View KeptTokens::flattened(const View& dense) const {
  const Dims shape =
      with_first(shape_.product(), Dims(std::span(dense.shape().begin() + shape_.size(), dense.shape().end())));
  return dense.restrided(shape, View::c_strides(shape));
}

Tensor KeptTokens::part_of(const View& result) const {
  const View whole = flattened(result);
  return is_packed() ? empty(whole.slice(0, {0, count()}).shape(), result.dtype(), device_, context_)
                     : Tensor(whole, nullptr);
}

void KeptTokens::spread(const View& part, const View& result) const {
  if (!is_packed()) return;
  fill_with_zeros(result, context_);
  put_rows(part, {}, flattened(result));
}

}  // namespace sumexp
