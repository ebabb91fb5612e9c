#include "unittests/simt/multiprocessor.h"

#include <algorithm>
#include <cfenv>
#include <thread>
#include <utility>
#include <vector>

#include "unittests/simt/fatal.h"

namespace simt {
namespace {

Multiprocessor* running = nullptr;

void Wait(sem_t* semaphore) {
  while (sem_wait(semaphore) != 0) continue;  // interrupted by a signal
}

}  // namespace

Multiprocessor::Multiprocessor(World* world) : world_(world) {
  sem_init(&start_, 0, 0);
  sem_init(&stop_, 0, 0);
  std::thread([this] { Serve(); }).detach();
}

void Multiprocessor::Load(Grid* grid, unsigned block) {
  grid_ = grid;
  block_ = block;
  fresh_ = true;
  asleep_at_ = 0;
}

void Multiprocessor::Advance() {
  running = this;
  sem_post(&start_);
  Wait(&stop_);
  running = nullptr;
}

void Multiprocessor::Serve() {
  std::fesetenv(FE_DFL_ENV);  // the thread that made this one may flush denormals
  Fiber home;
  home_ = &home;
  while (true) {
    Wait(&start_);
    if (std::exchange(fresh_, false)) {
      while (threads_.size() < grid_->threads) threads_.emplace_back();
      for (unsigned i = 0; i < grid_->threads; ++i) threads_[i].state = State::kReady;
    }
    RunSomeWarps();
    if (Count(State::kExited, 0, grid_->threads) == grid_->threads) {
      --std::exchange(grid_, nullptr)->unfinished;
      ++blocks_run_;
    }
    sem_post(&stop_);
  }
}

void Multiprocessor::RunSomeWarps() {
  const unsigned warps = (grid_->threads + kWarpSize - 1) / kWarpSize;
  std::vector<unsigned> runnable;
  for (auto budget = 1 + world_->random() % (size_t{4} * warps); budget > 0;) {
    runnable.clear();
    for (unsigned first = 0; first < grid_->threads; first += kWarpSize) {
      const auto end = threads_.begin() + std::min(first + kWarpSize, grid_->threads);
      if (std::any_of(threads_.begin() + first, end, [&](const Thread& t) { return CanRun(t); })) {
        runnable.push_back(first);
      }
    }
    if (runnable.empty() && !CompleteBarrier()) {
      asleep_at_ = world_->news;
      return;
    }
    std::shuffle(runnable.begin(), runnable.end(), world_->random);
    runnable.resize(std::min<size_t>(runnable.size(), budget));
    for (const unsigned first : runnable) RunWarp(first);
    budget -= runnable.size();
  }
}

// Lanes do not run in lockstep: each goes as far as it can alone, as it may since Volta.
void Multiprocessor::RunWarp(unsigned first) {
  const unsigned lanes = std::min<unsigned>(kWarpSize, grid_->threads - first);
  do {
    const unsigned scramble = world_->random() % kWarpSize;
    for (unsigned turn = 0; turn < kWarpSize; ++turn) {
      const unsigned lane = turn ^ scramble;
      if (lane >= lanes || !CanRun(threads_[first + lane])) continue;
      current_ = first + lane;
      home_->SwitchTo(&threads_[current_].fiber);
    }
  } while (CompleteShuffle(first, lanes));
}

bool Multiprocessor::CompleteShuffle(unsigned first, unsigned lanes) {
  if (Count(State::kAtShuffle, first, lanes) < kWarpSize) return false;
  for (unsigned i = first; i < first + kWarpSize; ++i) {
    threads_[i].received = threads_[first + threads_[i].source_lane].offered;
    threads_[i].state = State::kReady;
  }
  return true;
}

// When no thread can run.
bool Multiprocessor::CompleteBarrier() {
  const unsigned all = grid_->threads;
  if (Count(State::kAsleep, 0, all) > 0 || Count(State::kExited, 0, all) == all) return false;
  if (Count(State::kAtShuffle, 0, all) > 0) Fatal("not every lane of a warp reaches a shuffle");
  if (Count(State::kAtBarrier, 0, all) < all)
    Fatal("not every thread of a block reaches a barrier");
  for (unsigned i = 0; i < all; ++i) threads_[i].state = State::kReady;
  votes_[++barriers_passed_ % 2] = false;
  return true;
}

bool Multiprocessor::CanRun(const Thread& thread) const {
  return thread.state == State::kReady ||
         (thread.state == State::kAsleep && thread.news_at_waking != world_->news);
}

unsigned Multiprocessor::Count(State state, unsigned first, unsigned threads) const {
  const auto begin = threads_.begin() + first;
  return std::count_if(begin, begin + threads, [&](const Thread& t) { return t.state == state; });
}

// A fiber serves the same thread index in block after block.
void Multiprocessor::RunThreads() {
  Multiprocessor& self = *running;
  while (true) {
    Grid& grid = *self.grid_;
    grid.launched.Observe();
    if (grid.previous != nullptr) grid.previous->finished.Observe();
    self.exit_edges_[(self.blocks_run_ + 1) % 2].Observe();
    self.threads_[self.current_].news_at_waking = 0;
    grid.body();
    self.exit_edges_[self.blocks_run_ % 2].Signal();
    grid.finished.Signal();
    self.Park(State::kExited);
  }
}

void Multiprocessor::Park(State state) {
  Thread& thread = threads_[current_];
  thread.state = state;
  thread.fiber.SwitchTo(home_);
}

Multiprocessor* Multiprocessor::Running() { return running; }

Position Multiprocessor::position() const {
  return {current_, block_, grid_->threads, grid_->blocks};
}

bool Multiprocessor::Barrier(bool vote) {
  const size_t parity = barriers_passed_ % 2;
  votes_[parity] = votes_[parity] || vote;
  barrier_edges_[parity].Signal();
  Park(State::kAtBarrier);
  barrier_edges_[parity].Observe();
  return votes_[parity];
}

uint64_t Multiprocessor::Shuffle(uint64_t value, int source_lane) {
  Thread& thread = threads_[current_];
  thread.offered = value;
  thread.source_lane = source_lane;
  Park(State::kAtShuffle);
  return thread.received;
}

void Multiprocessor::Sleep() {
  Park(State::kAsleep);
  threads_[current_].news_at_waking = world_->news;
}

void Multiprocessor::Yield() { Park(State::kReady); }

}  // namespace simt
