#include "kernels/cpu/loops.h"

#include "kernels/cpu/combine.h"
#include "kernels/cpu/lanes.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

[[gnu::flatten]] double SumSquares(Span span) {
  return VisitFloats(span, [&](const auto* values) {
    const auto sum_scaled = [&](float factor) {
      SquareSum sum;
      ForEachVec(span.size, [&](Cursor c) {
        c.Prefetch(values);
        sum.Add(c, c.Load(values) * factor);
      });
      return sum.Total();
    };
    // Squares overflow from 2e19 up. Scaled down by this much, no finite block's can.
    const double total = sum_scaled(1);
    return __builtin_isinf(total) != 0 ? sum_scaled(0x1p-80F) * 0x1p160 : total;
  });
}

template <typename Combine>
void Transform(Span to, Span from, const Combine& combine) {
  VisitFloats(to, [&](auto* out) {
    VisitFloats(from, [&](const auto* in) {
      ForEachVec(to.size, [&](Cursor c) { c.Store(out, combine(c.Load(out), c.Load(in))); });
    });
  });
}

[[gnu::flatten]] void Scale(Span to, Span from, float factor) {
  Transform(to, from, [=](Vec /*old*/, Vec value) { return value * factor; });
}

[[gnu::flatten]] void Add(Span to, Span from) {
  Transform(to, from, [](Vec old, Vec value) { return old + value; });
}

Vec Direction(Vec m, Vec v, Vec w, const LambCoefficients& k) {
  return m * k.correction1 / (Sqrt(v) * k.correction2 + k.epsilon) + k.decay * w;
}

template <typename Grad, typename Weight>
[[gnu::flatten, gnu::noinline]] SquaredNorms UpdateMoments(const Grad* grad, const Weight* weight,
                                                           LambBlock block, LambCoefficients k) {
  SquareSum weight_sum;
  SquareSum direction_sum;
  ForEachVec(block.grad.size, [&](Cursor c) {
    c.Prefetch(grad, block.moment1, block.moment2, block.master);
    const Vec g = c.Load(grad) * k.grad_scale;
    const Vec m = k.beta1 * c.Load(block.moment1) + (1 - k.beta1) * g;
    const Vec v = k.beta2 * c.Load(block.moment2) + (1 - k.beta2) * g * g;
    Vec w = c.Load(block.master);  // NOLINT(misc-const-correctness): a half may replace it
    if constexpr (kIsHalf<Weight>) {
      c.Prefetch(weight);
      // A weight that is not its master's rounding was set since the last step, and wins.
      const Vec rounded = c.Load(weight);
      const auto changed = Round(w, Weight{}) != rounded;
      if (__builtin_expect(Any(changed), 0)) {
        w = changed ? rounded : w;
        c.Store(block.master, w);
      }
      weight_sum.Add(c, k.use_master_norm ? w : rounded);
    } else {
      weight_sum.Add(c, w);
    }
    const Vec u = Direction(m, v, w, k);
    direction_sum.Add(c, u);
    c.Store(block.moment1, m);
    c.Store(block.moment2, v);
    if (block.stream) {
      c.Stream(block.direction, u);
    } else if (block.direction != nullptr) {
      c.Store(block.direction, u);
    }
  });
  if (block.stream) FinishStreams();
  return {weight_sum.Total(), direction_sum.Total()};
}

template <typename Weight>
[[gnu::flatten, gnu::noinline]] void UpdateWeights(Weight* weight, LambBlock block,
                                                   LambCoefficients k, float step_size) {
  ForEachVec(block.grad.size, [&](Cursor c) {
    c.Prefetch(block.master);
    Vec w = c.Load(block.master);
    if (block.direction != nullptr) {
      c.Prefetch(block.direction);
      w -= step_size * c.Load(block.direction);
    } else {
      c.Prefetch(block.moment1, block.moment2);
      w -= step_size * Direction(c.Load(block.moment1), c.Load(block.moment2), w, k);
    }
    c.Store(block.master, w);
    if constexpr (kIsHalf<Weight>) {
      c.Prefetch(weight);
      c.Store(weight, w);
    }
  });
}

SquaredNorms LambMoments(LambBlock block, LambCoefficients k) {
  return VisitFloats(block.grad, [&](const auto* grad) {
    return VisitFloats(block.weight,
                       [&](const auto* weight) { return UpdateMoments(grad, weight, block, k); });
  });
}

void LambWeights(LambBlock block, LambCoefficients k, float step_size) {
  VisitFloats(block.weight, [&](auto* weight) { UpdateWeights(weight, block, k, step_size); });
}

}  // namespace

const Loops kLoops{SumSquares, Scale, Add, LambMoments, LambWeights, Combine, Stream};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
