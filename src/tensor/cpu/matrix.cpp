#include "tensor/cpu/matrix.hpp"

#include <algorithm>
#include <array>

#include "core/convert.hpp"

namespace sumexp::host {
namespace {

void convert_line(Buffer from, Buffer to, int count) {
  if (SUMEXP_FOR_TARGET(convert_floats)(from, to, count)) return;
  visit(from.dtype, [&]<class From>(From) {
    visit(to.dtype, [&]<class To>(To) {
      const auto* source = static_cast<const From*>(from.data);
      std::transform(source, source + count, static_cast<To*>(to.data), [](From value) { return convert<To>(value); });
    });
  });
}

}  // namespace

void copy_matrix(const Matrix& from, const Matrix& to, Extent extent) {
  const auto move = SUMEXP_FOR_TARGET(move_matrix);
  if (from.dtype == to.dtype) return move(from, to, extent);

  if (from.has_long_lines(extent) && to.has_long_lines(extent)) {
    if (from.y_stride == extent.x && to.y_stride == extent.x) return convert_line(from, to, extent.x * extent.y);
    for (int y = 0; y < extent.y; ++y) convert_line(from.from(0, y), to.from(0, y), extent.x);
    return;
  }
  // The layout changes in a buffer, a piece at a time.
  constexpr int kPiece = 1024;
  alignas(64) std::array<std::int64_t, kPiece> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const bool gathers = !from.has_long_lines(extent);
  const int width = std::min(extent.x, kPiece / std::min(extent.y, 32));
  for (int y = 0; y < extent.y; y += kPiece / width) {
    for (int x = 0; x < extent.x; x += width) {
      const Extent piece{std::min(width, extent.x - x), std::min(kPiece / width, extent.y - y)};
      const Matrix middle = dense_matrix(buffer.data(), gathers || piece.x < width ? from.dtype : to.dtype, piece);
      copy_matrix(from.from(x, y), middle, piece);
      copy_matrix(middle, to.from(x, y), piece);
    }
  }
}

}  // namespace sumexp::host
