// Who calls a group. Two threads reach it in an order that differs between ranks, so each call says
// which thread made it, and is paired only with that thread's call on the other ranks.
#pragma once

#include <cstdint>

#include "kernels/comm/collective.h"

namespace paddle_ext::comm {

// Its numbers are the same on all ranks for threads that do the same work.
struct Caller {
  static constexpr uint32_t kMainThread = 1;

  uint32_t thread = kMainThread;  // never 0
  uint32_t pool = 0;              // if it is a worker of one
  bool for_optimizer = false;
};

// Of one group. A thread that has the group to itself stays anonymous, as ranks may give that role
// to different threads.
class Callers {
 public:
  // For a group that is everybody's, so that even the first calls of two threads are told apart.
  void ReserveForMainThread() {
    owner_ = Caller::kMainThread;
    reserved_ = true;
  }

  // Even for a call that fails, so that ranks count threads alike.
  Collective Sign(Collective call, const Caller& caller) {
    if (owner_ == 0) owner_ = caller.thread;
    // A pool gives a task to whichever worker is free, so the first to come stands for the pool.
    if (!reserved_ && caller.pool != 0 && caller.pool != delegate_.pool) delegate_ = caller;
    const bool is_delegate = caller.pool != 0 && caller.thread == delegate_.thread;
    call.thread = caller.thread == owner_ ? 0 : is_delegate ? caller.pool : caller.thread;
    if (caller.for_optimizer) call.purpose = Purpose::kOptimizer;
    return call;
  }

 private:
  uint32_t owner_ = 0;
  bool reserved_ = false;
  Caller delegate_;
};

}  // namespace paddle_ext::comm
