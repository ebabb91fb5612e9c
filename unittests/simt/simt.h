// A SIMT emulator: with include/ on its path, a C++ compiler builds unmodified .cu files to run on
// the CPU. This header is what tests steer it with. See docs/internals/development.md for what
// it can and cannot see.
//
// Work is queued, and runs only while the host waits for it. One CUDA thread runs at a time, chosen
// by a seeded generator, so a seed replays exactly.
#pragma once

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)
namespace simt {

// Each stream behaves as a GPU of its own, with room for `resident_blocks` blocks at a time.
void Configure(unsigned seed, int resident_blocks);

// For kernels behind another library's CPU tensors. From now on any address counts as device
// memory, and queued work finishes before the call that queued it returns. Any thread may call.
void UseHostMemory();

// Calls `wait`, in which the thread sleeps. It is the place to let go of an interpreter's lock.
using Blocker = std::function<void(const std::function<void()>& wait)>;

// Runs body(rank) for each rank, as if each were a process with a GPU. They are threads, of which
// one runs at a time, until it waits. `body` must not throw.
void RunRanks(int ranks, const std::function<void(int)>& body, const Blocker& blocker);
// Lets the other ranks and all GPUs run. `ready` must not call the emulator.
void WaitUntil(const std::function<bool()>& ready);

// Of the memory that ranks can share, and that some rank still holds.
int64_t SharedBytes();

// The rest is about the calling rank.
struct Counters {
  int64_t calls = 0;  // of the runtime API, launches included
  int64_t launches = 0;
  int64_t copies = 0;  // and fills
  int64_t synchronizations = 0;
  int64_t allocations = 0;
  int64_t on_default_stream = 0;
};

Counters ReadCounters();

// Lets `calls` calls of the runtime API succeed, and makes the next one return the cudaError_t
// `error`. Negative: none fails.
void FailAfter(int64_t calls, int error);
void DenyPeerAccess();
// The rank sees one device until then. Devices differ only in their numbers and bus addresses.
void ShowDevices(int count, bool native_atomics);

}  // namespace simt
#pragma GCC visibility pop
