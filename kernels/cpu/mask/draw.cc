#include "kernels/cpu/mask/draw.h"

#include <algorithm>

#include "kernels/cpu/levels.h"

namespace paddle_ext::cpu {
namespace {

// Paddle rounds a number to a float, scales that to [0, 1), and drops what lies below the rate.
uint64_t LeastKept(float rate) {
  uint64_t low = 0;
  for (uint64_t high = UINT64_MAX; low < high;) {
    const uint64_t middle = low + (high - low) / 2;
    if (static_cast<float>(middle) * 0x1p-64F < rate) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

void DrawMask(uint8_t* bits, int64_t rows, int64_t width, float rate, std::mt19937_64& engine) {
  const int64_t bytes = (width + 7) / 8;
  if (rate >= 1) {
    std::fill_n(bits, rows * bytes, 0);
    return;
  }
  const uint64_t least = LeastKept(rate);
  AtLevel(BestVectorLevel(), [=, &engine] {
    std::mt19937_64 local = engine;  // which no store to `bits` can alias
    const auto draw = [&](int64_t count) {
      unsigned byte = 0;
      for (int bit = 0; bit < count; ++bit) byte |= static_cast<unsigned>(local() >= least) << bit;
      return static_cast<uint8_t>(byte);
    };
    for (uint8_t* row = bits; row < bits + rows * bytes; row += bytes) {
      for (int64_t i = 0; i < bytes; ++i) row[i] = draw(std::min<int64_t>(8, width - 8 * i));
    }
    engine = local;
  });
}

}  // namespace paddle_ext::cpu
