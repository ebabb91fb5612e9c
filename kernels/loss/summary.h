// What a cross-entropy needs to know of some of the classes, for both devices.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/loss/steps.h"

namespace paddle_ext::loss {

// The columns of a row's summary.
enum SummaryColumn : uint8_t { kLogSumExp, kAtLabel, kSum, kLargest, kSummarySize };

// Summarizes rows of logits. Given `gradients`, it turns the logits into theirs instead, in place.
struct Summary {
  Span logits;
  int64_t classes;
  int64_t first;     // the class of the first column
  const void* bias;  // or null
  const int64_t* labels;
  void* summaries;  // real. Row i's is at `places[i]`
  const int64_t* places;
  const void* gradients;  // of the summaries, or null
};

// A logit is the sum of its terms: the product, and any bias.
template <typename T, bool kHasBias, bool kIsBackward>
struct SummaryOfRow {
  using Real = RealOf<T>;

  Summary step;

  template <typename Row>
  PADDLE_EXT_INLINE void operator()(const Row& row) const {
    if constexpr (kHasBias) {
      Compute(row, static_cast<const T*>(step.bias));
    } else {
      Compute(row);
    }
  }

 private:
  static constexpr Real kLowest = std::numeric_limits<Real>::lowest();

  PADDLE_EXT_INLINE static Real Power(Real x) {
    return std::exp(x < kLeastExponent ? Real{kLeastExponent} : x);
  }

  template <typename Row, typename... Bias>
  PADDLE_EXT_INLINE void Compute(const Row& row, const Bias*... bias) const {
    // NOLINTBEGIN(misc-const-correctness): each direction writes one of the two
    T* const out = static_cast<T*>(step.logits.data) + row.begin;
    const T* const logits = out;
    const int64_t label = step.labels[row.index] - step.first;
    const bool has_label = label >= 0 && label < row.width;
    const int64_t place = step.places[row.index] * kSummarySize;
    Real* const summary = static_cast<Real*>(step.summaries) + place;
    // NOLINTEND(misc-const-correctness)

    if constexpr (kIsBackward) {
      const Real* const gradient = static_cast<const Real*>(step.gradients) + place;
      const auto slope = [level = summary[kLogSumExp], share = gradient[kLogSumExp],
                          of_all = gradient[kSum]](Real x) {
        return Power(x - level) * share + of_all;
      };
      row.Map([=](Real& to, auto... terms) { to = slope((terms + ...)); }, out, logits, bias...);
      if (has_label) row.Store(out + label, slope(summary[kAtLabel]) + gradient[kAtLabel]);
    } else {
      const auto logit = [](auto... terms) { return (terms + ...); };
      // It is finite even if a bias of -inf rules out all of these classes.
      const Real top =
          row.Reduce(kLowest, [](Real a, Real b) { return a > b ? a : b; }, logit, logits, bias...);
      const Real total =
          row.Sum([=](auto... terms) { return Power((terms + ...) - top); }, logits, bias...);
      Row labelled = row;
      labelled.width = has_label ? 1 : 0;
      const int64_t at = has_label ? label : 0;
      row.Store(summary + kAtLabel, labelled.Sum(logit, logits + at, (bias + at)...));
      row.Store(summary + kSum, row.Sum(logit, logits, bias...));
      row.Store(summary + kLogSumExp, top + std::log(total));
      row.Store(summary + kLargest, top);
    }
  }
};

// Calls loop(rows, width, function), which is a device's ForEachRow.
template <typename Loop>
void RunSummary(const Summary& step, const Loop& loop) {
  VisitReals(step.logits, [&](auto* logits) {
    using T = std::remove_pointer_t<decltype(logits)>;
    const auto run = [&](auto function) {
      loop(step.logits.size / step.classes, step.classes, function);
    };
    if (step.gradients != nullptr) {
      step.bias != nullptr ? run(SummaryOfRow<T, true, true>{step})
                           : run(SummaryOfRow<T, false, true>{step});
    } else {
      step.bias != nullptr ? run(SummaryOfRow<T, true, false>{step})
                           : run(SummaryOfRow<T, false, false>{step});
    }
  });
}

}  // namespace paddle_ext::loss
