// The thread on whose behalf a kernel runs.
#include <functional>
#include <optional>
#include <utility>

#include "runtime/abi/redirect.h"
#include "runtime/distributed/process_group.h"

namespace paddle_ext {
namespace {

comm::Caller (*identify_thread)() = nullptr;
thread_local std::optional<comm::Caller> this_thread;

comm::Caller& ThisThread() {
  if (!this_thread) this_thread = identify_thread != nullptr ? identify_thread() : comm::Caller{};
  return *this_thread;
}

#ifndef PADDLE_EXT_PADDLE2
// Both IRs' executors hand every op to their threads through this.
const PaddleFunction& StockAddTask() {
  static const PaddleFunction function(
      "_ZN6paddle9framework11interpreter14AsyncWorkQueue7AddTaskERKNS0_10OpFuncTypeE"
      "St8functionIFvvEE");
  return function;
}

void AddTask(const void* queue, const void* kind, std::function<void()> task) {
  // An executor's thread counts as the main one anyway, so most programs' tasks stay as they are.
  if (const comm::Caller caller = ThisThread(); caller.thread != comm::Caller::kMainThread) {
    task = [caller, run = std::move(task)] {
      const auto before = std::exchange(this_thread, caller);
      run();  // which keeps its exceptions for the caller
      this_thread = before;
    };
  }
  StockAddTask().Stock<decltype(AddTask)>()(queue, kind, std::move(task));
}
#endif

}  // namespace

void IdentifyCallersWith(comm::Caller (*identify)()) { identify_thread = identify; }

void FollowCallersIntoExecutors() {
#ifndef PADDLE_EXT_PADDLE2
  [[maybe_unused]] static const bool followed = StockAddTask().RedirectTo(AddTask);
#endif
}

comm::Caller CurrentCaller() { return ThisThread(); }

bool CallForOptimizer(bool for_optimizer) {
  return std::exchange(ThisThread().for_optimizer, for_optimizer);
}

}  // namespace paddle_ext
