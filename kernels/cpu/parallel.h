#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/base/span.h"
#include "kernels/cpu/denormals.h"

namespace paddle_ext::cpu {

// The unit of work, in elements. Sums are taken per block and added in block order, so they do not
// depend on which threads computed them.
constexpr int64_t kBlock = 32768;

constexpr int64_t BlockCount(int64_t size) { return (size + kBlock - 1) / kBlock; }

inline Span BlockOf(Span span, int64_t index) {
  return span.Part(index * kBlock, std::min(kBlock, span.size - index * kBlock));
}

// Calls take(work, run) for each run in [0, runs), on a thread each. Its users need no OpenMP.
void RunOnThreads(int threads, int64_t runs, void (*take)(const void*, int64_t), const void* work);

// Calls body(i) for i in [0, count). Each thread takes one run of consecutive indices, and the same
// run whenever the count is the same, so a second pass finds its data in its own cache. `body`
// must not throw.
//
// A moment whose gradient stays zero decays into denormals and never leaves them, and many CPUs
// take a hundred times longer over each. So by default they are flushed.
template <typename Body>
void ParallelFor(int threads, int64_t count, const Body& body,
                 Denormals denormals = Denormals::kFlush) {
  const int64_t runs = std::min<int64_t>(threads, count);
  const auto take = [&](int64_t run) {
    const DenormalMode mode(denormals);
    for (int64_t i = count * run / runs; i < count * (run + 1) / runs; ++i) body(i);
  };
  RunOnThreads(
      threads, runs,
      [](const void* work, int64_t run) { (*static_cast<decltype(&take)>(work))(run); }, &take);
}

// The same runs, each from its end: after a first pass, that is what the cache still holds.
template <typename Body>
void ParallelForBack(int threads, int64_t count, const Body& body) {
  const int64_t runs = std::min<int64_t>(threads, count);
  ParallelFor(threads, runs, [&](int64_t run) {
    for (int64_t i = count * (run + 1) / runs; i-- > count * run / runs;) body(i);
  });
}

}  // namespace paddle_ext::cpu
