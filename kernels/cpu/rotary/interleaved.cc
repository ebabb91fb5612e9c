#include "kernels/cpu/rotary/interleaved.h"

#include <algorithm>

#include "kernels/base/errors.h"
#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {
namespace {

struct Axis {
  int64_t size;
  int64_t table_stride;
};

// The leading axes, the last of them first.
std::vector<Axis> AxesOf(const std::vector<int64_t>& shape, const std::vector<int64_t>& table) {
  int64_t stride = table.back();
  bool fits =
      table.size() <= shape.size() && (stride == shape.back() || 2 * stride == shape.back());
  std::vector<Axis> axes;
  for (size_t back = 2; back <= shape.size(); ++back) {
    const int64_t size = shape[shape.size() - back];
    const int64_t own = back <= table.size() ? table[table.size() - back] : 1;
    fits = fits && (own == 1 || own == size);
    axes.push_back({size, own == 1 ? 0 : stride});
    stride *= own;
  }
  if (!fits) Fail("the tables must broadcast to x, with a column for each of its columns or pairs");
  return axes;
}

// A pair has `kColumns` columns in the tables.
template <int kColumns, typename T>
void RotateRow(int64_t pairs, const T* x, const T* cosine, const T* sine, bool transposed, T* out) {
  for (int64_t i = 0; i < pairs; ++i) {
    const int64_t first = kColumns * i;
    const int64_t second = first + kColumns - 1;
    const T above = transposed ? sine[second] : -sine[first];
    const T below = transposed ? -sine[first] : sine[second];
    const T even = x[2 * i];
    const T odd = x[2 * i + 1];
    out[2 * i] = even * cosine[first] + odd * above;
    out[2 * i + 1] = odd * cosine[second] + even * below;
  }
}

}  // namespace

template <typename T>
void RotatePairs(const Rotation<T>& rotation, Machine machine) {
  const std::vector<Axis> axes = AxesOf(rotation.shape, rotation.table_shape);
  const int64_t width = rotation.shape.back();
  if (width == 0) return;
  int64_t rows = 1;
  for (const Axis& axis : axes) rows *= axis.size;
  const auto rotate = rotation.table_shape.back() == width ? RotateRow<2, T> : RotateRow<1, T>;
  const auto run_row = [&](int64_t row) {
    int64_t at = 0;
    int64_t rest = row;
    for (const Axis& axis : axes) {
      at += rest % axis.size * axis.table_stride;
      rest /= axis.size;
    }
    rotate(width / 2, rotation.x + row * width, rotation.cosine + at, rotation.sine + at,
           rotation.transposed, rotation.out + row * width);
  };
  const auto threads = std::min<int64_t>(machine.threads, BlockCount(rows * width));
  ParallelFor(static_cast<int>(threads), rows, run_row, DenormalMode::Current());
}

template void RotatePairs(const Rotation<float>&, Machine);
template void RotatePairs(const Rotation<double>&, Machine);

}  // namespace paddle_ext::cpu
