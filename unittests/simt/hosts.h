#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <random>

#include "unittests/simt/simt.h"

namespace simt {

using Lock = std::unique_lock<std::mutex>;

// The CPU side of a rank.
struct Host {
  std::function<bool()> ready;  // whether it can go on; empty once it has ended
  Counters counters;
  int64_t failing_call = -1;
  int failure = 0;  // the cudaError_t of that call
  bool peer_access = true;
  int devices = 1;
  int current_device = 0;
  bool native_atomics = true;
  std::condition_variable turn;
};

// Threads that take turns. The first host stands for all threads that are not ranks.
class Hosts {
 public:
  Host& current() { return *current_; }

  Host& Add() { return hosts_.emplace_back(); }
  void RemoveRanks();
  void set_blocker(Blocker blocker) { blocker_ = std::move(blocker); }

  // Null if all are waiting.
  Host* ChooseReady(std::mt19937* random);
  void GiveTurn(Host* next);
  // Gives the turn away, and returns when it has come back.
  void Yield(Host* next, Lock* lock);
  void AwaitTurn(Host* host, Lock* lock);

 private:
  std::deque<Host> hosts_{1};
  Host* current_ = &hosts_.front();
  Blocker blocker_;
};

}  // namespace simt
