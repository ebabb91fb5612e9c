#include "unittests/simt/scheduler.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>
#include <utility>

#include "unittests/simt/fatal.h"

void CUstream_st::Retire() {
  if (!grids.empty()) grids.back().finished.Observe();
  grids.clear();
  finished = 0;
}

namespace simt {
namespace {

constexpr int64_t kShortestPause = 1000;
constexpr int64_t kLongestPause = int64_t{24} * 3600 * 1000 * 1000 * 1000;
constexpr int kMostNaps = 500;

}  // namespace

void Scheduler::Configure(unsigned seed, int resident_blocks) {
  world_.random.seed(seed);
  resident_blocks_ = resident_blocks;
  for (Stream& stream : streams_) stream.speed = 1;
}

Stream* Scheduler::CreateStream(const void* owner) {
  streams_.emplace_back().owner = owner;
  return &streams_.back();
}

std::vector<Stream*> Scheduler::StreamsOf(const void* owner) {
  std::vector<Stream*> found;
  for (Stream& stream : streams_) {
    if (stream.owner == owner) found.push_back(&stream);
  }
  return found;
}

bool Scheduler::Exists(const Stream* stream) const {
  return std::any_of(streams_.begin(), streams_.end(),
                     [&](const Stream& other) { return &other == stream; });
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

bool Scheduler::Step() {
  for (Stream& stream : streams_) LoadBlocks(&stream);
  if (Multiprocessor* chosen = Choose()) {
    chosen->Advance();
    return true;
  }
  const auto idle = [](const Stream& stream) { return stream.idle(); };
  if (std::all_of(streams_.begin(), streams_.end(), idle)) return false;
  // Every thread sleeps, so only a deadline can help.
  pause_ = world_.news == news_after_pause_ ? 2 * pause_ : kShortestPause;
  if (pause_ > kLongestPause) {  // or a thread of the host, which needs real time
    if (++naps_ > kMostNaps) Fatal("deadlock: every resident block has been spinning for days");
    pause_ = kLongestPause;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  } else {
    naps_ = 0;
  }
  world_.nanoseconds += pause_;
  news_after_pause_ = ++world_.news;
  return true;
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
