#pragma once

#include <deque>
#include <list>
#include <vector>

#include "unittests/simt/grid.h"
#include "unittests/simt/multiprocessor.h"

struct CUstream_st {
  std::deque<simt::Grid> grids;  // since the host last waited
  size_t finished = 0;
  std::vector<simt::Multiprocessor*> multiprocessors;
  unsigned speed = 1;
  const void* owner = nullptr;
  bool capturing = false;

  bool idle() const { return grids.empty() || grids.back().unfinished == 0; }
  // The host has seen that it is idle.
  void Retire();
};

namespace simt {

using Stream = CUstream_st;

// Interleaves the blocks of all streams at random. Only events make streams wait for each other.
class Scheduler {
 public:
  void Configure(unsigned seed, int resident_blocks);
  int resident_blocks() const { return resident_blocks_; }
  World& world() { return world_; }

  Stream* CreateStream(const void* owner);
  std::vector<Stream*> StreamsOf(const void* owner);
  bool Exists(const Stream* stream) const;
  // It must be idle.
  void DestroyStream(Stream* stream);

  void Enqueue(Stream* stream, unsigned blocks, unsigned threads, std::function<void()> body);
  // Runs a few warps, or lets time pass if all are asleep. False if no stream has work.
  bool Step();

 private:
  void LoadBlocks(Stream* stream);
  Multiprocessor* Choose();

  World world_;
  int resident_blocks_ = 2;
  int64_t pause_ = 0;
  int naps_ = 0;
  uint64_t news_after_pause_ = 0;
  std::list<Stream> streams_;
  std::vector<Multiprocessor*> spare_;
};

}  // namespace simt
