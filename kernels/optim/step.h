// One step of a flat, sharded optimizer (accumulate, reduce, check, update, gather) over a device
// back end and communicators.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/base/span.h"
#include "kernels/comm/communicator.h"
#include "kernels/optim/problem.h"

namespace paddle_ext::optim {

// The device's side of one step. The driver never reads a result, so that a GPU back end need not
// synchronise: a phase returns the partial sums that ranks must add before the next one, and the
// back end itself leaves the state alone once it has seen a non-finite gradient.
class Backend {
 public:
  virtual ~Backend() = default;

  // Adds the gradients to the accumulated ones, or replaces those. Clears `found_inf`.
  virtual void Accumulate(bool replace) = 0;
  // Zeroes the gradients that this rank lacks, and clips the rest if that comes before reducing.
  virtual void PrepareReduce() = 0;
  // A back end with a cache has the gradients reduced in pieces of this many bytes.
  virtual int64_t PieceBytes() const { return std::numeric_limits<int64_t>::max(); }
  // It is then shown this rank's part of each piece, which it may measure in place of its shard.
  virtual void NoteReduced(const GroupBuffers& /*group*/, Range /*part*/) {}
  // Returns this rank's terms of the measures; see MeasureLayout.
  virtual Span MeasureGrads() = 0;
  // Finds the gradient's norm, and whether the step is taken. Ranks that differ get an error.
  virtual void Decide() = 0;
  // Updates the shard's moments, and the weights of parameters that it holds whole. Returns its
  // share of the squared norms of the split ones.
  virtual Span Update() = 0;
  // Updates the weights of split parameters, and advances the beta powers and the counters.
  virtual void Finish() = 0;

  // After a step: the counts of steps skipped in a row that have newly become known, as a range.
  virtual Range NewlySkipped() = 0;
};

// A communicator is null where it would have one rank.
struct Topology {
  Communicator* world = nullptr;
  Communicator* shards = nullptr;    // the ranks that hold one copy of the state between them
  Communicator* replicas = nullptr;  // those with the same shard; set to reduce in two stages
  // In a partitioned model, the ranks in this one's place in every part. A parameter is then a
  // piece of a larger one or all of it, and the three groups above are replicas of one part.
  Communicator* parts = nullptr;
};

void Step(const Problem& problem, Backend* backend, const Topology& topology);

}  // namespace paddle_ext::optim
