#include "unittests/simt/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "unittests/simt/fatal.h"

namespace simt {
namespace {

constexpr int64_t kShortestPause = 1000;
constexpr int64_t kLongestPause = int64_t{24} * 3600 * 1000 * 1000 * 1000;

}  // namespace

void Scheduler::Configure(unsigned seed, int resident_blocks) {
  world_.random.seed(seed);
  resident_blocks_ = resident_blocks;
  for (Stream& stream : streams_) stream.speed = 1;
}

void Scheduler::DestroyStream(Stream* stream) {
  spare_.insert(spare_.end(), stream->multiprocessors.begin(), stream->multiprocessors.end());
  streams_.remove_if([&](const Stream& other) { return &other == stream; });
}

void Scheduler::Enqueue(Stream* stream, unsigned blocks, unsigned threads,
                        std::function<void()> body) {
  Grid* previous = stream->grids.empty() ? nullptr : &stream->grids.back();
  Grid& grid = stream->grids.emplace_back();
  grid.blocks = grid.unfinished = blocks;
  grid.threads = threads;
  grid.body = std::move(body);
  grid.previous = previous;
  grid.waiting.resize(blocks);
  std::iota(grid.waiting.begin(), grid.waiting.end(), 0);
  std::shuffle(grid.waiting.begin(), grid.waiting.end(), world_.random);
  grid.launched.Signal();
}

void Scheduler::Finish(Stream* stream) {
  if (stream->grids.empty()) return;
  int64_t pause = kShortestPause;
  uint64_t news_after_pause = 0;
  while (stream->grids.back().unfinished > 0) {
    for (Stream& any : streams_) LoadBlocks(&any);
    if (Multiprocessor* chosen = Choose()) {
      chosen->Advance();
      continue;
    }
    // Every thread sleeps, so only a deadline can help.
    pause = world_.news == news_after_pause ? 2 * pause : kShortestPause;
    if (pause > kLongestPause) Fatal("deadlock: every resident block has been spinning for a day");
    world_.nanoseconds += pause;
    news_after_pause = ++world_.news;
  }
  stream->grids.back().finished.Observe();
  stream->grids.clear();
  stream->finished = 0;
}

void Scheduler::FinishAll() {
  for (Stream& stream : streams_) Finish(&stream);
}

void Scheduler::LoadBlocks(Stream* stream) {
  while (stream->finished < stream->grids.size() &&
         stream->grids[stream->finished].unfinished == 0) {
    ++stream->finished;
  }
  if (stream->finished == stream->grids.size()) return;
  Grid& grid = stream->grids[stream->finished];
  for (size_t i = 0; i < static_cast<size_t>(resident_blocks_) && !grid.waiting.empty(); ++i) {
    if (i == stream->multiprocessors.size()) {
      if (spare_.empty()) spare_.push_back(new Multiprocessor(&world_));
      stream->multiprocessors.push_back(spare_.back());
      spare_.pop_back();
    }
    if (stream->multiprocessors[i]->loaded()) continue;
    stream->multiprocessors[i]->Load(&grid, grid.waiting.back());
    grid.waiting.pop_back();
  }
}

// Streams keep very different speeds for a while, so that one rank gets as far ahead as it can.
Multiprocessor* Scheduler::Choose() {
  Multiprocessor* chosen = nullptr;
  unsigned total_speed = 0;
  for (Stream& stream : streams_) {
    for (Multiprocessor* candidate : stream.multiprocessors) {
      if (!candidate->CanAdvance()) continue;
      if (world_.random() % 128 == 0) stream.speed = 1U << (world_.random() % 3 * 4);
      total_speed += stream.speed;
      if (world_.random() % total_speed < stream.speed) chosen = candidate;
    }
  }
  return chosen;
}

}  // namespace simt
