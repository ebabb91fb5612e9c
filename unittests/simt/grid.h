#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "unittests/simt/sanitizers.h"

namespace simt {

// One launch. A copy or a fill is a grid of one thread.
struct Grid {
  unsigned blocks = 0;
  unsigned threads = 0;
  std::function<void()> body;
  std::vector<unsigned> waiting;  // the blocks not yet started
  unsigned unfinished = 0;

  Grid* previous = nullptr;  // in its stream, unless the host has waited for that one
  OrderingEdge launched;
  OrderingEdge finished;
};

// What all blocks share.
struct World {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): schedules must replay
  std::mt19937 random;
  int64_t nanoseconds = 0;
  // Counts whatever may end a spin loop. A sleeper is not woken before it has changed.
  uint64_t news = 1;
};

}  // namespace simt
