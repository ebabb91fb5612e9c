// What tests and kernels call, other than CUDA's runtime API.
#include <thread>
#include <vector>

#include "unittests/simt/emulator.h"
#include "unittests/simt/fatal.h"
#include "unittests/simt/simt.h"

namespace simt {
namespace {

Emulator& emulator = TheEmulator();  // NOLINT(bugprone-throwing-static-initialization)

}  // namespace

void Configure(unsigned seed, int resident_blocks) {
  const Lock lock(emulator.mutex);
  emulator.scheduler.Configure(seed, resident_blocks);
}

void UseHostMemory() {
  const Lock lock(emulator.mutex);
  emulator.uses_host_memory = true;
  emulator.memory.ExposeDeviceMemory(true);
}

void RunRanks(int ranks, const std::function<void(int)>& body, const Blocker& blocker) {
  Lock lock(emulator.mutex);
  emulator.hosts.set_blocker(blocker);
  int running = ranks;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    Host* host = &emulator.hosts.Add();
    host->ready = [] { return true; };
    threads.emplace_back([&, host, rank] {
      Lock own(emulator.mutex);
      emulator.hosts.AwaitTurn(host, &own);
      own.unlock();
      body(rank);
      own.lock();
      host->ready = nullptr;
      --running;
      emulator.hosts.GiveTurn(emulator.NextHost());
    });
  }
  emulator.WaitUntil([&] { return running == 0; }, &lock);
  for (std::thread& thread : threads) thread.join();
  emulator.hosts.RemoveRanks();
}

void WaitUntil(const std::function<bool()>& ready) {
  Lock lock(emulator.mutex);
  emulator.WaitUntil(ready, &lock);
}

Counters ReadCounters() {
  const Lock lock(emulator.mutex);
  return emulator.hosts.current().counters;
}

void FailAfter(int64_t calls, int error) {
  const Lock lock(emulator.mutex);
  Host& host = emulator.hosts.current();
  host.failing_call = calls < 0 ? -1 : host.counters.calls + calls;
  host.failure = error;
}

void DenyPeerAccess() {
  const Lock lock(emulator.mutex);
  emulator.hosts.current().peer_access = false;
}

void ShowDevices(int count, bool native_atomics) {
  const Lock lock(emulator.mutex);
  Host& host = emulator.hosts.current();
  host.devices = count;
  host.native_atomics = native_atomics;
}

Position Here() { return Multiprocessor::Running()->position(); }

bool Barrier(bool vote) { return Multiprocessor::Running()->Barrier(vote); }

uint64_t Shuffle(unsigned mask, uint64_t value, int source_lane) {
  if (mask != ~0U) Fatal("only shuffles of a whole warp are emulated");
  return Multiprocessor::Running()->Shuffle(value, source_lane);
}

void Sleep() { Multiprocessor::Running()->Sleep(); }

int64_t Nanoseconds() { return emulator.scheduler.world().nanoseconds; }

void BeforeAtomic(const void* address, bool system_scope, bool writes) {
  if (!system_scope && emulator.memory.KindOf(address) != Memory::Kind::kDevice) {
    Fatal("an atomic that the host or another GPU can see lacks system scope");
  }
  if (!writes) return;
  Multiprocessor::Running()->Yield();
  ++emulator.scheduler.world().news;
}

}  // namespace simt
