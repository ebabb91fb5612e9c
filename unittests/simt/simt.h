// A SIMT emulator: with include/ on its path, a C++ compiler builds unmodified .cu files to run on
// the CPU. This header is what tests steer it with. See docs/cuda.md for what it can and cannot see.
//
// Work is queued, and runs only while the host waits for it. One CUDA thread runs at a time, chosen
// by a seeded generator, so a seed replays exactly. One host thread may use the emulator.
#pragma once

#include <cstdint>

#pragma GCC visibility push(default)
namespace simt {

// Each stream behaves as a GPU of its own, with room for `resident_blocks` blocks at a time.
void Configure(unsigned seed, int resident_blocks);

// Since the process started.
struct Counters {
  int64_t calls = 0;  // of the runtime API, launches included
  int64_t launches = 0;
  int64_t copies = 0;  // and fills
  int64_t synchronizations = 0;
  int64_t allocations = 0;
  int64_t on_default_stream = 0;
};

Counters ReadCounters();

// Lets `calls` calls of the runtime API succeed, and makes the next one fail.
void FailAfter(int64_t calls);

}  // namespace simt
#pragma GCC visibility pop
