// How the host's collectives move bytes between tensors and their own buffers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/comm/collective.h"
#include "kernels/cpu/machine.h"

namespace paddle_ext::comm {

inline char* At(const void* data, int64_t offset) {
  return const_cast<char*>(static_cast<const char*>(data)) + offset;
}

inline void Copy(void* to, const void* from, int64_t bytes) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

inline const cpu::Loops& Loops() {
  static const cpu::Loops& loops = cpu::Machine().loops();
  return loops;
}

// Calls body(run, done, size) over bytes [begin, begin + bytes) of one part.
template <typename Body>
void ForEachRun(const Parts& parts, int part, int64_t begin, int64_t bytes, const Body& body) {
  if (bytes == 0) return;
  int64_t row = begin / parts.run;
  for (int64_t done = 0, skip = begin % parts.run; done < bytes; skip = 0, ++row) {
    const int64_t size = std::min(parts.run - skip, bytes - done);
    body(parts.data + (row * parts.ranks + part) * parts.run + skip, done, size);
    done += size;
  }
}

inline void Read(const Parts& parts, int part, int64_t begin, int64_t bytes, void* to) {
  ForEachRun(parts, part, begin, bytes,
             [&](char* run, int64_t done, int64_t size) { Copy(At(to, done), run, size); });
}

inline void Write(const Parts& parts, int part, int64_t begin, int64_t bytes, const void* from) {
  // What cannot stay in the caches anyway is written past them, which saves reading it first.
  constexpr int64_t kMostCached = 32 << 20;
  constexpr int64_t kShortestStream = 16 << 10;
  const bool stream = parts.run >= kShortestStream && parts.bytes * parts.ranks > kMostCached;
  ForEachRun(parts, part, begin, bytes, [&](char* run, int64_t done, int64_t size) {
    if (run != At(from, done)) (stream ? Loops().stream : Copy)(run, At(from, done), size);
  });
}

}  // namespace paddle_ext::comm
