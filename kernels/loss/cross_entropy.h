// The cross-entropy of each row of `x * weight + bias`, taken a chunk of rows at a time.
//
// Computing the logits again in the backward pass would cost a fourth product. So the forward pass
// prepares the gradients as if each loss had the gradient 1, and the backward pass scales them.
// That is exact for x. The weight's is a sum over the rows, so it serves those that share one
// gradient, as all do under a sum or a mean, and only the other rows are computed again. If there
// are so few rows that the logits' gradient is no larger than the weight's, that is kept instead.
//
// Rows whose label is ignored take no part in any product. But with a floor the op stands in for
// Paddle's, whose products turn the zero slopes of those rows into NaN if a factor is not finite.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/base/span.h"
#include "kernels/loss/steps.h"
#include "kernels/loss/summary.h"

namespace paddle_ext::loss {

// A contiguous matrix, with its sizes as it is stored.
struct Operand {
  Span values;
  int64_t rows;
  int64_t columns;
  bool transposed = false;

  Operand Transposed() const { return {values, rows, columns, !transposed}; }
};

class Backend {
 public:
  virtual ~Backend() = default;

  // It lasts as long as the back end.
  virtual Span Allocate(int64_t size, Element element) = 0;
  virtual void Upload(Span to, const void* host) = 0;
  virtual void Zero(Span to) = 0;
  // Whether it has an infinity or a NaN. A back end that would have to wait for that says no.
  virtual bool SeesNonFinite(Span values) = 0;
  // `out` is of the operands' type, or real.
  virtual void Multiply(Span out, const Operand& a, const Operand& b, bool adds) = 0;
  virtual void Run(const Softmax& softmax) = 0;
  virtual void Run(const RowMove& move) = 0;
  virtual void Run(const Scaling& scaling) = 0;
  virtual void Run(const Summary& summary) = 0;
};

struct Problem {
  Span x;
  Operand weight;  // width by classes, once it is transposed
  Span bias;
  std::vector<int64_t> labels;
  int64_t ignored;
  double smoothing;
  double floor;
  int64_t classes_before = 0;  // if the weight has only some of them
  int64_t classes_after = 0;
};

// One that is not wanted is empty.
struct Gradients {
  Span x;
  Span weight;
  Span bias;
  bool adds_to_weight = false;  // in place of overwriting it
};

// `losses` and the prepared weight and bias are real. That weight has a number for each class,
// times the lesser of the rows and the width. The bias is prepared only along with it.
void Forward(Backend* backend, const Problem& problem, Span losses, const Gradients& prepared);

// What was not prepared is computed from the start.
void Backward(Backend* backend, const Problem& problem, const Gradients& prepared,
              const std::vector<double>& loss_gradients, const Gradients& gradients);

// For a weight that has only some of the classes. `summaries` are real, and 0 for an ignored row.
void Summarize(Backend* backend, const Problem& problem, Span summaries);

// It computes the logits again: the other classes' share was not known the first time.
void SummarizeBackward(Backend* backend, const Problem& problem, Span summaries,
                       Span summary_gradients, const Gradients& gradients);

}  // namespace paddle_ext::loss
