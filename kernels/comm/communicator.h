#pragma once

#include "kernels/span.h"

namespace paddle_ext {

// The collectives of one group of ranks. All work in place, and every rank must make the same
// calls in the same order with the same sizes. All ranks receive identical bits.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Of float32 or float64.
  virtual void AllReduceSum(Span buffer) = 0;
  // Of float32 or a half type, which is added in float32 and rounded once. It cannot overflow.
  virtual void AllReduceMean(Span buffer) = 0;
  // `buffer` is size() equal parts, of which rank r supplies part r.
  virtual void AllGather(Span buffer) = 0;
  virtual void Broadcast(Span buffer, int root) = 0;
};

}  // namespace paddle_ext
