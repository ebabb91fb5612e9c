#include "kernels/loss/cross_entropy.h"

#include <algorithm>
#include <cmath>

#include "kernels/base/errors.h"

namespace paddle_ext::loss {
namespace {

// Each chunk reads the whole weight, and with fewer rows that outweighs the arithmetic.
constexpr int64_t kLeastChunk = 256;

// Some rows of x, each with the factor of its gradients.
struct Selection {
  std::vector<int64_t> rows;
  std::vector<double> scales;

  int64_t size() const { return static_cast<int64_t>(rows.size()); }
};

// Where a sweep's results go. `slopes` are the gradients of the logits, for all of its rows.
struct Targets {
  Gradients gradients;
  Span losses = {};
  Span slopes = {};
  bool reads_slopes = false;
  Span summaries = {};  // in place of the losses
  Span summary_gradients = {};
};

// The value that more than half have, or 0.
double Commonest(const std::vector<double>& values) {
  double candidate = 0;
  int64_t lead = 0;
  for (const double value : values) {
    if (lead == 0) candidate = value;
    lead += value == candidate ? 1 : -1;
  }
  const auto count = static_cast<size_t>(std::count(values.begin(), values.end(), candidate));
  return 2 * count > values.size() ? candidate : 0;
}

class Projection {
 public:
  Projection(Backend* backend, const Problem& problem)
      : backend_(backend),
        problem_(problem),
        width_(problem.weight.transposed ? problem.weight.columns : problem.weight.rows),
        classes_(problem.weight.transposed ? problem.weight.rows : problem.weight.columns) {}

  // The rows that are not ignored. With no `scales`, each has 1.
  Selection Counted(const std::vector<double>& scales = {}) const {
    Selection counted;
    const int64_t classes = problem_.classes_before + classes_ + problem_.classes_after;
    for (size_t row = 0; row < problem_.labels.size(); ++row) {
      const int64_t label = problem_.labels[row];
      if (label == problem_.ignored) continue;
      if (label < 0 || label >= classes) {
        Fail("a label is ", label, ", but there are ", classes, " classes and ignore_index is ",
             problem_.ignored);
      }
      counted.rows.push_back(static_cast<int64_t>(row));
      counted.scales.push_back(scales.empty() ? 1 : scales[row]);
    }
    return counted;
  }

  // The part of the prepared weight that holds the slopes, or nothing if it holds their product.
  Span SlopesIn(Span prepared, const Selection& counted) const {
    if (prepared.size == 0 || counted.size() > width_) return {};
    return {prepared.data, counted.size() * classes_, problem_.x.element};
  }

  void ScaleRows(Span to, Span from, const Selection& selection) {
    if (selection.size() == 0) return;
    const int64_t* rows = Upload(selection.rows);
    backend_->Run(RowMove{to, from.data, selection.size(), width_, rows, rows,
                          Upload(selection.scales).data});
  }

  // It sets the gradients of the weight and the bias, and those rows of the others. With no
  // rows, it writes nothing.
  void Sweep(const Selection& selection, const Targets& targets) {
    const int64_t total = selection.size();
    if (total == 0) return;
    std::vector<int64_t> labels(total);
    for (int64_t i = 0; i < total; ++i) labels[i] = problem_.labels[selection.rows[i]];
    const int64_t* const all_labels = Upload(labels);
    const int64_t* const all_rows = Upload(selection.rows);
    const Span all_scales = Upload(selection.scales);

    // A chunk's logits are no larger than the weight.
    const int64_t chunks = (total - 1) / std::max(width_, kLeastChunk) + 1;
    const int64_t most = (total - 1) / chunks + 1;
    const Element element = problem_.x.element;
    const Span row_memory = backend_->Allocate(most * width_, element);
    const Span slope_memory =
        targets.slopes.size > 0 ? targets.slopes : backend_->Allocate(most * classes_, element);
    const Gradients& gradients = targets.gradients;

    for (int64_t begin = 0; begin < total; begin += most) {
      const int64_t count = std::min(most, total - begin);
      const int64_t* const rows = all_rows + begin;
      const Span scales = all_scales.Part(begin, count);
      const Operand x{row_memory.Part(0, count * width_), count, width_};
      const Operand slopes{slope_memory.Part(0, count * classes_), count, classes_};
      if (!targets.reads_slopes) {
        backend_->Run(RowMove{x.values, problem_.x.data, count, width_, nullptr, rows, nullptr});
        backend_->Multiply(slopes.values, x, problem_.weight, /*adds=*/false);
        if (targets.summaries.size > 0) {
          backend_->Run(Summary{slopes.values, classes_, problem_.classes_before,
                                problem_.bias.data, all_labels + begin, targets.summaries.data,
                                rows, targets.summary_gradients.data});
        } else {
          backend_->Run(Softmax{slopes.values, classes_, problem_.bias.data, all_labels + begin,
                                targets.losses.data, rows, problem_.smoothing, problem_.floor});
        }
      }
      if (gradients.x.size > 0) {
        backend_->Multiply(x.values, slopes, problem_.weight.Transposed(), /*adds=*/false);
        backend_->Run(
            RowMove{gradients.x, x.values.data, count, width_, rows, nullptr, scales.data});
      }
      if (gradients.weight.size > 0) {
        backend_->Run(
            RowMove{x.values, problem_.x.data, count, width_, nullptr, rows, scales.data});
        const bool by_class = problem_.weight.transposed;
        backend_->Multiply(gradients.weight, (by_class ? slopes : x).Transposed(),
                           by_class ? x : slopes, begin > 0 || gradients.adds_to_weight);
      }
      if (gradients.bias.size > 0) {
        const Operand factors{row_memory.Part(0, count), 1, count};
        backend_->Run(Scaling{factors.values, scales, 1, /*adds=*/false});
        backend_->Multiply(gradients.bias, factors, slopes, begin > 0);
      }
    }
  }

  // Adds the products of the ignored rows' zero slopes, if any of them could be NaN.
  void AddIgnored(const Gradients& gradients) {
    Selection ignored;
    bool spoils_weight = false;
    for (int64_t row = 0; row < static_cast<int64_t>(problem_.labels.size()); ++row) {
      if (problem_.labels[row] != problem_.ignored) continue;
      ignored.rows.push_back(row);
      spoils_weight |= backend_->SeesNonFinite(problem_.x.Part(row * width_, width_));
    }
    const int64_t count = ignored.size();
    if (count == 0) return;
    spoils_weight &= gradients.weight.size > 0;
    // Whatever is not finite in the weight has reached the other rows, which are quicker to read.
    const bool is_alone = count * width_ == gradients.x.size;
    const bool spoils_x = backend_->SeesNonFinite(is_alone ? problem_.weight.values : gradients.x);
    if (!spoils_weight && !spoils_x) return;

    const Element element = problem_.x.element;
    const Span zeros = backend_->Allocate(std::max(count, classes_), element);
    const Operand slopes{zeros.Part(0, classes_), 1, classes_};
    const Operand line{backend_->Allocate(width_, element), 1, width_};
    const int64_t* const rows = Upload(ignored.rows);
    backend_->Zero(zeros);
    if (spoils_x) {
      const int64_t* const first = Upload(std::vector<int64_t>(count));
      backend_->Multiply(line.values, slopes, problem_.weight.Transposed(), /*adds=*/false);
      backend_->Run(RowMove{gradients.x, line.values.data, count, width_, rows, first, nullptr});
    }
    if (spoils_weight) {
      const Operand x{backend_->Allocate(count * width_, element), count, width_};
      const bool by_class = problem_.weight.transposed;
      backend_->Run(RowMove{x.values, problem_.x.data, count, width_, nullptr, rows, nullptr});
      backend_->Multiply(line.values, {zeros.Part(0, count), 1, count}, x, /*adds=*/false);
      backend_->Multiply(gradients.weight, (by_class ? slopes : line).Transposed(),
                         by_class ? line : slopes, /*adds=*/true);
    }
  }

 private:
  template <typename T>
  Span Upload(const std::vector<T>& values, Element element) {
    const Span span = backend_->Allocate(static_cast<int64_t>(values.size()), element);
    backend_->Upload(span, values.data());
    return span;
  }

  const int64_t* Upload(const std::vector<int64_t>& values) {
    return static_cast<const int64_t*>(Upload(values, Element::kInt64).data);
  }

  Span Upload(const std::vector<double>& values) {
    if (problem_.x.element == Element::kFloat64) return Upload(values, Element::kFloat64);
    return Upload(std::vector<float>(values.begin(), values.end()), Element::kFloat32);
  }

  Backend* backend_;
  const Problem& problem_;
  int64_t width_;
  int64_t classes_;
};

}  // namespace

void Forward(Backend* backend, const Problem& problem, Span losses, const Gradients& prepared) {
  Projection projection(backend, problem);
  const Selection counted = projection.Counted();
  Targets targets{prepared, losses, projection.SlopesIn(prepared.weight, counted)};
  backend->Zero(losses);
  backend->Zero(prepared.x);
  if (const int64_t used = targets.slopes.bytes(); used > 0 || counted.size() == 0) {
    const Span bytes{prepared.weight.data, prepared.weight.bytes()};
    backend->Zero(bytes.Part(used, bytes.size - used));
    backend->Zero(prepared.bias);
    targets.gradients = {prepared.x, {}, {}};
  }
  projection.Sweep(counted, targets);
}

namespace {

void BackwardOfCounted(Backend* backend, const Problem& problem, const Gradients& prepared,
                       const std::vector<double>& loss_gradients, const Gradients& gradients) {
  Projection projection(backend, problem);
  const Selection counted = projection.Counted(loss_gradients);
  backend->Zero(gradients.x);
  if (gradients.x.size > 0 && prepared.x.size > 0) {
    projection.ScaleRows(gradients.x, prepared.x, counted);
  } else if (gradients.x.size > 0) {
    projection.Sweep(counted, {{gradients.x, {}, {}}});
  }
  if (gradients.weight.size + gradients.bias.size == 0) return;

  const Gradients sums{{}, gradients.weight, gradients.bias, gradients.adds_to_weight};
  if (counted.size() == 0) {
    if (!sums.adds_to_weight) backend->Zero(sums.weight);
    backend->Zero(sums.bias);
    return;
  }
  const Span slopes = projection.SlopesIn(prepared.weight, counted);
  if (slopes.size > 0 || prepared.weight.size == 0) {
    projection.Sweep(counted, {sums, {}, slopes, slopes.size > 0});
    return;
  }
  const double shared = Commonest(counted.scales);
  Selection others;
  for (int64_t i = 0; i < counted.size(); ++i) {
    if (counted.scales[i] == shared) continue;
    others.rows.push_back(counted.rows[i]);
    others.scales.push_back(counted.scales[i] - shared);
  }
  projection.Sweep(others, {sums});
  const bool adds = others.size() > 0;
  if (sums.weight.size > 0) {
    backend->Run(Scaling{sums.weight, prepared.weight, shared, adds || sums.adds_to_weight});
  }
  if (sums.bias.size > 0) backend->Run(Scaling{sums.bias, prepared.bias, shared, adds});
}

}  // namespace

void Backward(Backend* backend, const Problem& problem, const Gradients& prepared,
              const std::vector<double>& loss_gradients, const Gradients& gradients) {
  BackwardOfCounted(backend, problem, prepared, loss_gradients, gradients);
  if (std::isfinite(problem.floor)) Projection(backend, problem).AddIgnored(gradients);
}

void Summarize(Backend* backend, const Problem& problem, Span summaries) {
  Projection projection(backend, problem);
  Targets targets{};
  targets.summaries = summaries;
  backend->Zero(summaries);
  projection.Sweep(projection.Counted(), targets);
}

void SummarizeBackward(Backend* backend, const Problem& problem, Span summaries,
                       Span summary_gradients, const Gradients& gradients) {
  Projection projection(backend, problem);
  const Selection counted = projection.Counted();
  Targets targets{gradients};
  targets.summaries = summaries;
  targets.summary_gradients = summary_gradients;
  backend->Zero(gradients.x);
  if (counted.size() == 0) {
    backend->Zero(gradients.weight);
    backend->Zero(gradients.bias);
  }
  projection.Sweep(counted, targets);
}

}  // namespace paddle_ext::loss
