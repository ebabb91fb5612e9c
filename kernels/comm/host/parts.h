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

// A tensor cut into a part for each rank. Cut along a later axis, a part is several runs of bytes.
class Parts {
 public:
  static Parts Split(const Collective& call, int ranks, const void* input) {
    return {input, ranks, call.bytes() / ranks, call.Product(0, call.split_axis)};
  }
  // Each part has the shape of `piece`.
  static Parts Joined(const Collective& piece, int ranks, const void* output) {
    return {output, ranks, piece.bytes(), piece.Product(0, piece.concat_axis)};
  }

  // Null unless the part is one run.
  char* Contiguous(int part) const { return runs_ == 1 ? At(data_, part * run_) : nullptr; }

  void Read(int part, int64_t begin, int64_t bytes, void* to) const {
    ForEachRun(part, begin, bytes,
               [&](char* run, int64_t done, int64_t size) { Copy(At(to, done), run, size); });
  }
  void Write(int part, int64_t begin, int64_t bytes, const void* from) const {
    // What cannot stay in the caches anyway is written past them, which saves reading it first.
    const bool stream = run_ >= kShortestStream && run_ * runs_ * ranks_ > kMostCached;
    ForEachRun(part, begin, bytes, [&](char* run, int64_t done, int64_t size) {
      if (run != At(from, done)) (stream ? Loops().stream : Copy)(run, At(from, done), size);
    });
  }

 private:
  static constexpr int64_t kMostCached = 32 << 20;
  static constexpr int64_t kShortestStream = 16 << 10;

  Parts(const void* data, int ranks, int64_t part_bytes, int64_t runs)
      : data_(data), ranks_(ranks), run_(part_bytes / std::max<int64_t>(runs, 1)), runs_(runs) {}

  template <typename Body>
  void ForEachRun(int part, int64_t begin, int64_t bytes, const Body& body) const {
    if (bytes == 0) return;
    int64_t row = begin / run_;
    for (int64_t done = 0, skip = begin % run_; done < bytes; skip = 0, ++row) {
      const int64_t size = std::min(run_ - skip, bytes - done);
      body(At(data_, (row * ranks_ + part) * run_ + skip), done, size);
      done += size;
    }
  }

  const void* data_;
  int ranks_;
  int64_t run_;
  int64_t runs_;
};

}  // namespace paddle_ext::comm
