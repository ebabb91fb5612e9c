#include "kernels/cpu/loss/loops.h"

#include "kernels/cpu/vector_math.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

// A running result for each lane, so that it does not depend on the vector level.
template <typename V>
struct Lanes {
  V slots[kRegisters];  // NOLINT(modernize-avoid-c-arrays): std::array's code is shared

  explicit Lanes(V start) {
    for (V& slot : slots) slot = start;
  }

  template <typename Combine>
  auto Reduce(const Combine& combine) const {
    constexpr int kCount = sizeof(V) / sizeof(slots[0][0]);
    auto result = slots[0][0];
    for (int i = 1; i < kRegisters * kCount; ++i) {
      result = combine(result, slots[i / kCount][i % kCount]);
    }
    return result;
  }
};

template <typename T>
[[gnu::flatten]] bool SoftmaxOfRow(const loss::Softmax& softmax, int64_t row, bool only_regular) {
  using Real = RealOf<T>;
  using V = std::conditional_t<sizeof(Real) == 8, Doubles, Vec>;
  const int64_t classes = softmax.classes;
  T* const logits = static_cast<T*>(softmax.logits.data) + row * classes;
  const auto add = [](Real a, Real b) { return a + b; };

  if (const auto* bias = static_cast<const T*>(softmax.bias)) {
    ForEachVec<Real>(classes, [&](Cursor c) { c.Store(logits, c.Load(logits) + c.Load(bias)); });
  }
  const V lowest = Splat<V>(-__builtin_inf());
  Lanes<V> tops(lowest);
  Lanes<V> probes(V{});  // in which a NaN shows
  ForEachVec<Real>(classes, [&](Cursor c) {
    c.Prefetch(logits);
    const V x = c.Present(Splat<V>(1)) > 0 ? c.Load(logits) : lowest;
    tops.slots[c.slot] = AtLeast(tops.slots[c.slot], x);
    probes.slots[c.slot] += x;
  });
  const Real top = tops.Reduce([](Real a, Real b) { return a > b ? a : b; });
  if (only_regular && (!__builtin_isfinite(top) || __builtin_isnan(probes.Reduce(add))))
    return false;

  Lanes<V> sums(V{});
  if (softmax.smoothing > 0) {
    ForEachVec<Real>(classes,
                     [&](Cursor c) { sums.slots[c.slot] += c.Present(c.Load(logits) - top); });
  }
  const auto power = [least = Splat<V>(loss::kLeastExponent)](V x) {
    return Exponential<V>(AtLeast(x, least)).Value();
  };
  const Cursor label{softmax.labels[row], 1, 0};
  const V at_label = label.Load(logits) - top;
  Lanes<V> totals(V{});
  ForEachVec<Real>(classes, [&](Cursor c) {
    const V powers = c.Present(power(c.Load(logits) - top));
    totals.slots[c.slot] += powers;
    c.Store(logits, powers);
  });
  const Real total = totals.Reduce(add);

  const loss::RowResult<Real> result(softmax, Log(Splat<V>(total))[0], at_label[0],
                                     sums.Reduce(add));
  const Real inverse = 1 / total;
  ForEachVec<Real>(classes,
                   [&](Cursor c) { c.Store(logits, c.Load(logits) * inverse - result.spread); });
  label.Store(logits, power(at_label) / total - result.spread - result.peak);
  if (softmax.losses != nullptr)
    static_cast<Real*>(softmax.losses)[softmax.places[row]] = result.loss;
  return true;
}

bool Softmax(const loss::Softmax& softmax, int64_t row, bool only_regular) {
  bool is_done = false;
  VisitReals(softmax.logits, [&](auto* logits) {
    is_done = SoftmaxOfRow<std::remove_pointer_t<decltype(logits)>>(softmax, row, only_regular);
  });
  return is_done;
}

}  // namespace

const LossLoops kLossLoops{Softmax};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
