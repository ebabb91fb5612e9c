#include "kernels/cpu/optim/loops.h"

#include "kernels/cpu/lanes.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

// No loop here prefetches. Along huge pages the hardware does it better, by 8% of a step.

using optim::SquaredNorms;

constexpr auto kSqrt = [](Vec x) { return Sqrt(x); };

// For a loop over few arrays, which reads faster from two places in each.
template <typename Body>
[[gnu::always_inline]] inline void ForEachVecInHalves(int64_t size, const Body body) {
  const int64_t half = size / (2 * int64_t{kLanes}) * kLanes;
  ForEachVec(half, [=](Cursor c) {
    body(c, 0);
    body(Cursor{c.at + half, c.count, c.slot}, 1);
  });
  ForEachVec(size - 2 * half, [=](Cursor c) { body(Cursor{c.at + 2 * half, c.count, c.slot}, 0); });
}

[[gnu::flatten]] double SumSquares(Span span) {
  return VisitFloats(span, [&](const auto* values) {
    const auto sum_scaled = [&](float factor) {
      SquareSum first;
      SquareSum second;
      ForEachVecInHalves(span.size, [&](Cursor c, int half) {
        (half == 0 ? first : second).Add(c, c.Load(values) * factor);
      });
      first.Add(second);
      return first.Total();
    };
    // Squares overflow from 2e19 up. Scaled down by this much, no finite block's can.
    const double total = sum_scaled(1);
    return __builtin_isinf(total) != 0 ? sum_scaled(0x1p-80F) * 0x1p160 : total;
  });
}

inline bool MayRoundOtherwise(Vec x, Vec rounded, Float16 type) {
  return Any(Round(x, type) != rounded);
}

// Less than half a step apart takes fewer instructions to tell than the rounding does.
inline bool MayRoundOtherwise(Vec x, Vec rounded, BFloat16 /*type*/) {
  return Any(BitCast<Words>(x) - BitCast<Words>(rounded) + 0x7FFF > 0xFFFE);
}

// A weight that is not its master's rounding was set since the last step, and wins.
template <typename Weight>
[[gnu::always_inline]] inline Vec LoadMaster(Cursor c, const Weight* weight, float* master) {
  Vec w = c.Load(master);  // NOLINT(misc-const-correctness): a half may replace it
  if constexpr (kIsHalf<Weight>) {
    const Vec rounded = c.Load(weight);
    if (__builtin_expect(MayRoundOtherwise(w, rounded, Weight{}), 0)) {
      w = Round(w, Weight{}) != rounded ? rounded : w;
      c.Store(master, w);
    }
  }
  return w;
}

// Advances the moments, and returns the direction in which `w` moves.
template <typename Rule, typename Grad>
[[gnu::always_inline]] inline Vec Advance(Cursor c, const Grad* grad, const StateBlock& block,
                                          const optim::Moments& moments, Vec w) {
  const Vec g = moments.Gradient(c.Load(grad));
  const Vec m = moments.First(c.Load(block.moment1), g);
  Vec v = moments.Second(c.Load(block.moment2), g);  // NOLINT(misc-const-correctness)
  c.Store(block.moment1, m);
  c.Store(block.moment2, v);
  if constexpr (!Rule::kNeedsNorms) {
    if (block.moment2_max != nullptr) {
      v = optim::Larger(v, c.Load(block.moment2_max));
      c.Store(block.moment2_max, v);
    }
  }
  return Rule::Direction(moments, m, v, w, kSqrt);
}

template <typename Rule, typename Grad, typename Weight>
[[gnu::flatten, gnu::noinline]] void UpdateAtOnce(const Grad* grad, Weight* weight,
                                                  StateBlock block, Coefficients k,
                                                  float step_size) {
  // Halves are rounded in a loop of their own. After the root and the quotient, that would make a
  // chain too long for the CPU to overlap with the next.
  const int64_t run = kIsHalf<Weight> ? 256 : block.grad.size;
  for (int64_t begin = 0; begin < block.grad.size; begin += run) {
    const int64_t size = block.grad.size - begin < run ? block.grad.size - begin : run;
    ForEachVec(size, [=](Cursor c) {
      c.at += begin;
      const Vec w = LoadMaster(c, weight, block.master);
      c.Store(block.master, w - step_size * Advance<Rule>(c, grad, block, k.moments, w));
    });
    if constexpr (kIsHalf<Weight>) {
      ForEachVec(size, [=](Cursor c) { c.Store(weight + begin, c.Load(block.master + begin)); });
    }
  }
}

template <typename Rule, typename Grad, typename Weight>
[[gnu::flatten, gnu::noinline]] SquaredNorms UpdateMoments(const Grad* grad, const Weight* weight,
                                                           StateBlock block, Coefficients k) {
  SquareSum weight_sum;
  SquareSum direction_sum;
  ForEachVec(block.grad.size, [&](Cursor c) {
    const Vec w = LoadMaster(c, weight, block.master);
    weight_sum.Add(c, kIsHalf<Weight> && !k.use_master_norm ? c.Load(weight) : w);
    // A clip may have moved the missing lanes off zero.
    const Vec u = c.Present(Advance<Rule>(c, grad, block, k.moments, w));
    direction_sum.Add(c, u);
    if (block.direction != nullptr) c.Store(block.direction, u);
  });
  return {weight_sum.Total(), direction_sum.Total()};
}

template <typename Rule, typename Weight>
[[gnu::flatten, gnu::noinline]] void UpdateWeights(Weight* weight, StateBlock block, Coefficients k,
                                                   float step_size) {
  // Captured by value, or each store makes the compiler read the pointers again.
  const auto move = [=, master = block.master](Cursor c, Vec direction) {
    const Vec w = c.Load(master) - step_size * direction;
    c.Store(master, w);
    if constexpr (kIsHalf<Weight>) c.Store(weight, w);
  };
  if (const float* kept = block.direction) {
    ForEachVecInHalves(block.grad.size, [=](Cursor c, int /*half*/) { move(c, c.Load(kept)); });
    return;
  }
  ForEachVec(block.grad.size, [=](Cursor c) {
    move(c, Rule::Direction(k.moments, c.Load(block.moment1), c.Load(block.moment2),
                            c.Load(block.master), kSqrt));
  });
}

// Calls visit(rule, grad, weight) with the block's types, if its rule is of this kind.
template <bool kNeedsNorms, typename Visitor>
void VisitBlock(const StateBlock& block, optim::Rule id, const Visitor& visit) {
  optim::VisitRule(id, [&](auto rule) {
    if constexpr (decltype(rule)::kNeedsNorms == kNeedsNorms) {
      VisitFloats(block.grad, [&](const auto* grad) {
        VisitFloats(block.weight, [&](auto* weight) { visit(rule, grad, weight); });
      });
    }
  });
}

SquaredNorms BlockMoments(StateBlock block, Coefficients k) {
  SquaredNorms norms{};
  VisitBlock<true>(block, k.rule, [&](auto rule, const auto* grad, const auto* weight) {
    norms = UpdateMoments<decltype(rule)>(grad, weight, block, k);
  });
  return norms;
}

void BlockWeights(StateBlock block, Coefficients k, float step_size) {
  VisitBlock<true>(block, k.rule, [&](auto rule, const auto* /*grad*/, auto* weight) {
    UpdateWeights<decltype(rule)>(weight, block, k, step_size);
  });
}

void BlockAtOnce(StateBlock block, Coefficients k, float step_size) {
  VisitBlock<false>(block, k.rule, [&](auto rule, const auto* grad, auto* weight) {
    UpdateAtOnce<decltype(rule)>(grad, weight, block, k, step_size);
  });
}

}  // namespace

const OptimLoops kOptimLoops{SumSquares, BlockMoments, BlockWeights, BlockAtOnce};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
