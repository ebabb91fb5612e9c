#include "kernels/cpu/optim/loops.h"

#include "kernels/cpu/lanes.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

using optim::SquaredNorms;

constexpr auto kSqrt = [](Vec x) { return Sqrt(x); };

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

template <typename Rule, typename Grad, typename Weight>
[[gnu::flatten, gnu::noinline]] SquaredNorms UpdateMoments(const Grad* grad, const Weight* weight,
                                                           StateBlock block, Coefficients k) {
  SquareSum weight_sum;
  SquareSum direction_sum;
  ForEachVec(block.grad.size, [&](Cursor c) {
    c.Prefetch(grad, block.moment1, block.moment2, block.master);
    const Vec g = c.Load(grad) * k.grad_scale;
    const Vec m = k.moments.First(c.Load(block.moment1), g);
    const Vec v = k.moments.Second(c.Load(block.moment2), g);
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
    const Vec u = Rule::Direction(k.moments, m, v, w, kSqrt);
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

template <typename Rule, typename Weight>
[[gnu::flatten, gnu::noinline]] void UpdateWeights(Weight* weight, StateBlock block, Coefficients k,
                                                   float step_size) {
  ForEachVec(block.grad.size, [&](Cursor c) {
    c.Prefetch(block.master);
    Vec w = c.Load(block.master);
    if (block.direction != nullptr) {
      c.Prefetch(block.direction);
      w -= step_size * c.Load(block.direction);
    } else {
      c.Prefetch(block.moment1, block.moment2);
      w -= step_size *
           Rule::Direction(k.moments, c.Load(block.moment1), c.Load(block.moment2), w, kSqrt);
    }
    c.Store(block.master, w);
    if constexpr (kIsHalf<Weight>) {
      c.Prefetch(weight);
      c.Store(weight, w);
    }
  });
}

SquaredNorms BlockMoments(StateBlock block, Coefficients k) {
  return optim::VisitRule(k.rule, [&](auto rule) {
    return VisitFloats(block.grad, [&](const auto* grad) {
      return VisitFloats(block.weight, [&](const auto* weight) {
        return UpdateMoments<decltype(rule)>(grad, weight, block, k);
      });
    });
  });
}

void BlockWeights(StateBlock block, Coefficients k, float step_size) {
  optim::VisitRule(k.rule, [&](auto rule) {
    VisitFloats(block.weight,
                [&](auto* weight) { UpdateWeights<decltype(rule)>(weight, block, k, step_size); });
  });
}

}  // namespace

const OptimLoops kOptimLoops{SumSquares, BlockMoments, BlockWeights};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
