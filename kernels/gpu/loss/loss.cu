#include "kernels/gpu/loss/loss.h"

#include <cmath>
#include <limits>

#include "kernels/base/loops.cuh"

namespace paddle_ext::gpu {
namespace {

template <typename T, bool kHasBias>
struct SoftmaxOfRow {
  using Real = RealOf<T>;

  loss::Softmax softmax;

  __device__ void operator()(const Row& row) const {
    if constexpr (kHasBias) {
      Compute(row, static_cast<const T*>(softmax.bias));
    } else {
      Compute(row);
    }
  }

  // A logit is the sum of its terms: the product, and any bias.
  template <typename... Bias>
  __device__ void Compute(const Row& row, const Bias*... bias) const {
    T* const out = static_cast<T*>(softmax.logits.data) + row.begin;
    const T* const logits = out;
    const int64_t label = softmax.labels[row.index];
    const auto read = [&](const T* array) {
      return Widen(*reinterpret_cast<const Native<T>*>(array + label));
    };
    // A team with no columns must not read what another is writing.
    const Real of_label = row.width > 0 ? (read(logits) + ... + read(bias)) : 0;

    const Real top = row.Reduce(
        -std::numeric_limits<Real>::infinity(), [](Real a, Real b) { return std::fmax(a, b); },
        [](auto... terms) { return (terms + ...); }, logits, bias...);
    const auto shifted = [=](auto... terms) { return (terms + ...) - top; };
    const auto power = [=](auto... terms) {
      const Real x = shifted(terms...);
      return std::exp(x < loss::kLeastExponent ? Real{loss::kLeastExponent} : x);
    };
    const Real sum = softmax.smoothing > 0 ? row.Sum(shifted, logits, bias...) : 0;
    const Real total = row.Sum(power, logits, bias...);
    const loss::RowResult<Real> result(softmax, std::log(total), shifted(of_label), sum);

    const Real inverse = 1 / total;
    const Real spread = result.spread;
    row.Map([=](Real& slope, auto... terms) { slope = power(terms...) * inverse - spread; }, out,
            logits, bias...);
    row.Store(out + label, power(of_label) * inverse - spread - result.peak);
    if (softmax.losses != nullptr) {
      row.Store(static_cast<Real*>(softmax.losses) + softmax.places[row.index], result.loss);
    }
  }
};

}  // namespace

void Run(const loss::Softmax& softmax, Stream stream) {
  VisitReals(softmax.logits, [&](auto* logits) {
    using T = std::remove_pointer_t<decltype(logits)>;
    const int64_t rows = softmax.logits.size / softmax.classes;
    if (softmax.bias != nullptr) {
      ForEachRow(stream, rows, softmax.classes, SoftmaxOfRow<T, true>{softmax});
    } else {
      ForEachRow(stream, rows, softmax.classes, SoftmaxOfRow<T, false>{softmax});
    }
  });
}

void Run(const loss::RowMove& move, Stream stream) {
  VisitReals(move.to, [&](auto* to) {
    using T = std::remove_pointer_t<decltype(to)>;
    ForEachRow(stream, move.count, move.width, loss::MoveRow<T>{move});
  });
}

void Run(const loss::Scaling& scaling, Stream stream) {
  loss::RunScaling(
      scaling, [&](auto... arguments) { ForEachElement(stream, scaling.to.size, arguments...); });
}

}  // namespace paddle_ext::gpu
