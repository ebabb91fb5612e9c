#include "kernels/cpu/bounded_arena.h"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <system_error>
#include <thread>

namespace paddle_ext::cpu {
namespace {

constexpr size_t kMostSpare = size_t{1} << 30;
// As much as glibc may leave at the top of a heap.
constexpr size_t kMostUnwatched = size_t{64} << 20;
// Under a limit, what we keep could make an allocation fail that we never see, such as NumPy's.
constexpr size_t kMostUnderLimit = size_t{4} << 20;
constexpr std::chrono::milliseconds kTick{5};
constexpr int kMostIdleTicks = std::chrono::seconds{1} / kTick;

bool IsLimited(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

// The process's resident memory, without files. Zero if it is unknown.
size_t ResidentBytes() {
  size_t mapped = 0;
  size_t resident = 0;
  size_t of_files = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> of_files;
  return (resident - of_files) * static_cast<size_t>(sysconf(_SC_PAGESIZE));
}

}  // namespace

BoundedArena& BoundedArena::Instance() {
  static auto* const instance = new BoundedArena;
  return *instance;
}

BoundedArena::BoundedArena() {
  // A DataLoader forks, perhaps while another thread frees. Its workers would be left with a copy
  // of each spare page that the trainer writes to again.
  const auto before = [] {
    Instance().mutex_.lock();
    Instance().arena_.Trim(0);
  };
  const auto in_parent = [] { Instance().mutex_.unlock(); };
  const auto in_child = [] {
    Instance().on_ = Instance().watched_ = false;
    Instance().mutex_.unlock();
  };
  pthread_atfork(before, in_parent, in_child);
}

void BoundedArena::TurnOn() {
  const std::scoped_lock lock(mutex_);
  on_ = true;
}

void* BoundedArena::Take(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (!on_) return nullptr;
  idle_ticks_ = 0;
  const size_t spare = arena_.spare();
  void* block = arena_.Take(bytes);
  if (arena_.spare() > spare) LimitSpare();
  return block;
}

void BoundedArena::Give(void* block, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  arena_.Give(block, bytes);
  LimitSpare();
}

void BoundedArena::LimitSpare() {
  if (!on_) {
    arena_.Trim(0);
  } else if (arena_.spare() > kMostUnderLimit && (IsLimited(RLIMIT_AS) || IsLimited(RLIMIT_DATA))) {
    arena_.Trim(kMostUnderLimit);
  } else if (arena_.spare() > kMostUnwatched) {
    watched_ = watched_ || StartWatching();
    arena_.Trim(watched_ ? kMostSpare : kMostUnwatched);
  }
}

bool BoundedArena::StartWatching() {
  const size_t ceiling = ResidentBytes();
  if (ceiling == 0) return false;
  try {
    std::thread(&BoundedArena::Watch, this, ceiling).detach();
  } catch (const std::system_error&) {
    return false;
  }
  idle_ticks_ = 0;
  return true;
}

// Nothing tells us when NumPy or glibc takes memory, so this looks, and returns as much.
void BoundedArena::Watch(size_t ceiling) {
  for (bool watching = true; watching;) {
    std::this_thread::sleep_for(kTick);
    const size_t growth = std::max(ResidentBytes(), ceiling) - ceiling;
    const std::scoped_lock lock(mutex_);
    const size_t spare = arena_.spare();
    const size_t unwanted = ++idle_ticks_ > kMostIdleTicks ? spare : std::min(spare, growth);
    arena_.Trim(std::max(spare - unwanted, kMostUnwatched));
    watching = watched_ = arena_.spare() > kMostUnwatched;
  }
}

}  // namespace paddle_ext::cpu
