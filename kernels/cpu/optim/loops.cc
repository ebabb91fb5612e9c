#include "kernels/cpu/optim/loops.h"

#include "kernels/cpu/lanes.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

using optim::SquaredNorms;

constexpr auto kSqrt = [](Vec x) { return Sqrt(x); };

// Calls body(Cursor) over [begin, begin + most), as far as that lies before `end`.
template <typename Body>
void ForEachVecOfRun(int64_t begin, int64_t most, int64_t end, const Body& body) {
  ForEachVec(end - begin < most ? end - begin : most, [&](Cursor c) {
    c.at += begin;
    body(c);
  });
}

// For a loop over few arrays, which reads faster from several places in each.
template <int kParts, typename Body>
void ForEachVecInParts(int64_t size, const Body body) {
  const int64_t part = size / (kParts * int64_t{kLanes}) * kLanes;
  ForEachVec(part, [=](Cursor c) {
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) body(Cursor{c.at + i * part, c.count, c.slot}, i);
  });
  ForEachVecOfRun(kParts * part, size, size, [=](Cursor c) { body(c, 0); });
}

// Asks for lines that are needed once, so that they leave the last cache to those that a second
// pass needs. Only AMD's CPUs are known to gain. For a single pass, their own prefetching is
// better.
template <typename... T>
[[gnu::always_inline]] inline void PrefetchOnce(Cursor c, const T*... arrays) {
  if (c.slot == 0) (__builtin_prefetch(arrays + c.at + 128, /*rw=*/0, /*locality=*/0), ...);
}

bool GainsFromPrefetchOnce() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

[[gnu::flatten]] double SumSquares(Span span) {
  return VisitFloats(span, [&](const auto* values) {
    const auto sum_scaled = [&](float factor) {
      SquareSum first;
      SquareSum second;
      ForEachVecInParts<4>(span.size, [&](Cursor c, int part) {
        (part % 2 == 0 ? first : second).Add(c, c.Load(values) * factor);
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
    ForEachVecOfRun(begin, run, block.grad.size, [=](Cursor c) {
      const Vec w = LoadMaster(c, weight, block.master);
      c.Store(block.master, w - step_size * Advance<Rule>(c, grad, block, k.moments, w));
    });
    if constexpr (kIsHalf<Weight>) {
      ForEachVecOfRun(begin, run, block.grad.size,
                      [=](Cursor c) { c.Store(weight, c.Load(block.master)); });
    }
  }
}

template <typename Weight>
[[gnu::always_inline]] inline void Move(Cursor c, Weight* weight, float* master, Vec step) {
  const Vec w = c.Load(master) - step;
  c.Store(master, w);
  if constexpr (kIsHalf<Weight>) c.Store(weight, w);
}

[[gnu::flatten]] void MoveWeights(KeptMove move) {
  VisitFloats(move.weight, [=](auto* weight) {
    ForEachVecInParts<2>(move.weight.size, [=](Cursor c, int /*part*/) {
      Move(c, weight, move.master, move.step_size * c.Load(move.direction));
    });
  });
}

// This pass waits for the memory, and the earlier move for the cache, so in short turns they
// overlap.
template <typename Rule, typename Grad, typename Weight>
[[gnu::flatten, gnu::noinline]] SquaredNorms UpdateMoments(const Grad* grad, const Weight* weight,
                                                           StateBlock block, Coefficients k,
                                                           KeptMove earlier) {
  constexpr int64_t kTurn = 64;
  const bool prefetches = block.direction != nullptr && GainsFromPrefetchOnce();
  const int64_t size =
      block.grad.size > earlier.weight.size ? block.grad.size : earlier.weight.size;
  SquareSum weight_sum;
  SquareSum direction_sum;
  for (int64_t begin = 0; begin < size; begin += kTurn) {
    if (begin < earlier.weight.size) {
      ForEachVecOfRun(begin, kTurn, earlier.weight.size, [&](Cursor c) {
        Move(c, static_cast<Weight*>(earlier.weight.data), earlier.master,
             earlier.step_size * c.Load(earlier.direction));
      });
    }
    ForEachVecOfRun(begin, kTurn, block.grad.size, [&](Cursor c) {
      if (prefetches) PrefetchOnce(c, grad, block.moment1, block.moment2);
      const Vec w = LoadMaster(c, weight, block.master);
      weight_sum.Add(c, kIsHalf<Weight> && !k.use_master_norm ? c.Load(weight) : w);
      // A clip may have moved the missing lanes off zero.
      const Vec u = c.Present(Advance<Rule>(c, grad, block, k.moments, w));
      direction_sum.Add(c, u);
      if (block.direction != nullptr) c.Store(block.direction, u);
    });
  }
  return {weight_sum.Total(), direction_sum.Total()};
}

template <typename Rule, typename Weight>
[[gnu::flatten, gnu::noinline]] void UpdateWeights(Weight* weight, StateBlock block, Coefficients k,
                                                   float step_size) {
  ForEachVec(block.grad.size, [=](Cursor c) {
    const Vec direction = Rule::Direction(k.moments, c.Load(block.moment1), c.Load(block.moment2),
                                          c.Load(block.master), kSqrt);
    Move(c, weight, block.master, step_size * direction);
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

SquaredNorms BlockMoments(StateBlock block, Coefficients k, KeptMove earlier) {
  SquaredNorms norms{};
  VisitBlock<true>(block, k.rule, [&](auto rule, const auto* grad, const auto* weight) {
    norms = UpdateMoments<decltype(rule)>(grad, weight, block, k, earlier);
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

const OptimLoops kOptimLoops{SumSquares, BlockMoments, MoveWeights, BlockWeights, BlockAtOnce};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
