#include "kernels/cpu/attention/loops.h"

#include "kernels/cpu/vector_math.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

using attention::Rows;

constexpr float kInfinity = __builtin_inff();
// Paddle's softmax raises a score to this far below its row's largest.
constexpr float kFloor = -64;

Vec Max(Vec a, Vec b) { return a > b ? a : b; }

Vec FlooredExp(Vec x) {
  const Exponential<Vec> parts(Max(x, Splat<Vec>(kFloor)));
  return (1 + parts.fraction) * Exponential<Vec>::PowerOfTwo(parts.n);
}

// The maximum of what value(Cursor) gives, or NaN if any of that is.
template <typename Value>
float Largest(int64_t size, const Value& value) {
  const Vec lowest = Splat<Vec>(-kInfinity);
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array is shared inline code
  Vec best[kRegisters];
  for (Vec& each : best) each = lowest;
  decltype(lowest < lowest) has_nan{};
  ForEachVec(size, [&](Cursor c) {
    const Vec x = value(c);
    has_nan |= x != x;  // NOLINT(misc-redundant-expression)
    const Vec present = c.count == kWidth ? x : c.Present(~Words{}) != 0 ? x : lowest;
    best[c.slot] = Max(best[c.slot], present);
  });
  for (int i = 1; i < kRegisters; ++i) best[0] = Max(best[0], best[i]);
  float largest = best[0][0];
  for (int i = 1; i < kWidth; ++i) largest = best[0][i] > largest ? best[0][i] : largest;
  return Any(has_nan) ? __builtin_nanf("") : largest;
}

[[gnu::flatten]] float Load(float* to, const Rows& from, float factor) {
  const int64_t size = from.size;
  return VisitFloats({from.data, 0, from.element}, [&](const auto* row) {
    float largest = 0;
    for (int64_t i = 0; i < from.count; ++i, row += from.stride, to += size) {
      LaneSum<float> squares;
      ForEachVec(size, [&](Cursor c) {
        if (c.slot == 0 && i + 8 < from.count) __builtin_prefetch(row + 8 * from.stride + c.at);
        const Vec x = c.Load(row) * factor;
        squares.Add(c, x * x);
        c.Store(to, x);
      });
      const float total = squares.Total();
      if (!(total <= largest)) largest = __builtin_isnan(total) ? kInfinity : total;
    }
    return largest;
  });
}

[[gnu::flatten]] void Store(const Rows& to, const float* from, float factor) {
  const int64_t size = to.size;
  VisitFloats({to.data, 0, to.element}, [&](auto* row) {
    for (int64_t i = 0; i < to.count; ++i, row += to.stride, from += size) {
      ForEachVec(size, [&](Cursor c) { c.Store(row, c.Load(from) * factor); });
    }
  });
}

[[gnu::flatten]] void Approach(float* nearest, const float* bias, int64_t size) {
  const float largest = Largest(size, [=](Cursor c) { return c.Load(bias); });
  const bool regular = __builtin_isfinite(largest);
  ForEachVec(size, [=](Cursor c) {
    c.Store(nearest, regular ? Max(c.Load(nearest), c.Load(bias) - largest) : Vec{});
  });
}

[[gnu::flatten]] bool Softmax(float* row, const float* bias, int64_t size) {
  const auto biased = [=](Cursor c) {
    const Vec x = c.Load(row) + c.Load(bias);
    c.Store(row, x);
    return x;
  };
  const float largest = bias != nullptr ? Largest(size, biased)
                                        : Largest(size, [=](Cursor c) { return c.Load(row); });
  if (!__builtin_isfinite(largest)) return false;
  LaneSum<float> sum;
  ForEachVec(size, [&](Cursor c) {
    const Vec weight = c.Present(FlooredExp(c.Load(row) - largest));
    sum.Add(c, weight);
    c.Store(row, weight);
  });
  const float inverse = 1 / sum.Total();
  ForEachVec(size, [=](Cursor c) { c.Store(row, c.Load(row) * inverse); });
  return true;
}

[[gnu::flatten]] void SoftmaxGrad(float* gradient, const float* weights, int64_t size) {
  LaneSum<float> sum;
  ForEachVec(size, [&](Cursor c) { sum.Add(c, c.Load(gradient) * c.Load(weights)); });
  const float mean = sum.Total();
  ForEachVec(size,
             [=](Cursor c) { c.Store(gradient, (c.Load(gradient) - mean) * c.Load(weights)); });
}

[[gnu::flatten]] void Drop(float* row, const uint8_t* kept, int64_t size, float factor,
                           bool is_gradient) {
  Words bit_of_lane{};
  for (int i = 0; i < kWidth; ++i) bit_of_lane[i] = 1U << i;
  ForEachVec(size, [&](Cursor c) {
    unsigned bits = kept[c.at >> 3] >> (c.at & 7);
    if (c.count > 8) bits |= static_cast<unsigned>(kept[(c.at >> 3) + 1]) << 8;
    const Vec x = c.Load(row);
    const Vec dropped = is_gradient ? x * 0 : Vec{};
    c.Store(row, (bit_of_lane & bits) != 0 ? x * factor : dropped);
  });
}

}  // namespace

const AttentionLoops kAttentionLoops{Load, Store, Approach, Softmax, SoftmaxGrad, Drop};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
