#include "runtime/distributed/background.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "kernels/base/errors.h"
#include "runtime/distributed/process_group.h"

namespace paddle_ext {
namespace {

class Worker {
 public:
  // It is never destroyed, since its thread may be waiting for a peer when the process ends.
  static Worker& Of(int group_id) {
    static std::mutex mutex;
    static auto* const workers = new std::map<int, Worker>;
    const std::scoped_lock lock(mutex);
    return (*workers)[group_id];
  }

  Worker() {
    std::thread([this] { Serve(); }).detach();
  }

  void Add(const void* key, std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    Task& task = tasks_.emplace_back(Task{std::move(work), {}});
    results_[key] = task.done.get_future();
    changed_.notify_one();
  }

  std::future<void> Take(const void* key) {
    const std::scoped_lock lock(mutex_);
    const auto found = results_.extract(key);
    if (found.empty()) Fail("nothing is under way for this buffer");
    return std::move(found.mapped());
  }

 private:
  struct Task {
    std::function<void()> work;
    std::promise<void> done;
  };

  Task Next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !tasks_.empty(); });
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  [[noreturn]] void Serve() {
    while (true) {
      Task task = Next();
      try {
        std::exchange(task.work, nullptr)();  // so its tensors are freed before anybody wakes
        task.done.set_value();
      } catch (...) {
        task.done.set_exception(std::current_exception());
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::map<const void*, std::future<void>> results_;
};

}  // namespace

void StartInBackground(int group_id, const void* key, std::function<void(Communicator*)> work) {
  Communicator* group = GroupCommunicator(group_id);
  SetBackgroundTimeout(group_id, std::nullopt);
  Worker::Of(group_id).Add(key, [group, run = std::move(work)] { run(group); });
}

void AwaitBackground(int group_id, const void* key) {
  std::future<void> result = Worker::Of(group_id).Take(key);
  const auto interrupted = CollectiveSettings().interrupted;
  const auto since = comm::Clock::now();
  while (result.wait_for(comm::kTick) != std::future_status::ready) {
    if (interrupted != nullptr && interrupted(since)) {
      SetBackgroundTimeout(group_id, 0);
      Fail<std::runtime_error>("interrupted while waiting for the other ranks");
    }
  }
  result.get();
}

}  // namespace paddle_ext
