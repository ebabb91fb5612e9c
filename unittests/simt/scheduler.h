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
};

namespace simt {

using Stream = CUstream_st;

// Interleaves the blocks of all streams at random. Streams never wait for each other.
class Scheduler {
 public:
  void Configure(unsigned seed, int resident_blocks);
  int resident_blocks() const { return resident_blocks_; }
  World& world() { return world_; }

  Stream* CreateStream() { return &streams_.emplace_back(); }
  // It must be idle.
  void DestroyStream(Stream* stream);

  void Enqueue(Stream* stream, unsigned blocks, unsigned threads, std::function<void()> body);
  // Other streams advance meanwhile.
  void Finish(Stream* stream);
  void FinishAll();

 private:
  void LoadBlocks(Stream* stream);
  Multiprocessor* Choose();

  World world_;
  int resident_blocks_ = 2;
  std::list<Stream> streams_;
  std::vector<Multiprocessor*> spare_;
};

}  // namespace simt
