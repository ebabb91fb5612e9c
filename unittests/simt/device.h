// What emulated kernels and their launchers call, through the CUDA headers in include/.
#pragma once

#include <cstdint>
#include <functional>

struct CUstream_st;

#pragma GCC visibility push(default)
namespace simt {

constexpr int kWarpSize = 32;

// Grids and blocks have one dimension.
struct Position {
  unsigned thread;
  unsigned block;
  unsigned threads;
  unsigned blocks;
};

// Constant for as long as a CUDA thread runs.
[[gnu::const]] Position Here();

// Such as threadIdx. A macro would also replace the members of CUDA's structs that have its name.
template <unsigned Position::* kField>
struct BuiltIn {
  struct Coordinate {
    operator unsigned() const { return Here().*kField; }
  };
  Coordinate x{};
};

// Returns whether any thread of the block voted.
bool Barrier(bool vote);
// All lanes of the warp must take part. Returns the value of `source_lane`.
uint64_t Shuffle(unsigned mask, uint64_t value, int source_lane);
// Parks the thread until an atomic has been written or time has passed.
void Sleep();
// The clock is virtual: it moves only while every thread sleeps.
int64_t Nanoseconds();
void BeforeAtomic(const void* address, bool system_scope, bool writes);

// Returns a cudaError_t.
int Launch(unsigned blocks, unsigned threads, CUstream_st* stream, std::function<void()> body);

}  // namespace simt
#pragma GCC visibility pop
