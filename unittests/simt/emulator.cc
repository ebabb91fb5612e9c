#include "unittests/simt/emulator.h"

#include "unittests/simt/fatal.h"

namespace simt {

Host* Emulator::NextHost() {
  Host* next = hosts.ChooseReady(&scheduler.world().random);
  if (next != nullptr) return next;
  if (!uses_host_memory) memory.ExposeDeviceMemory(true);
  while (next == nullptr) {
    if (!scheduler.Step()) Fatal("deadlock: every rank is waiting, and no GPU has work");
    next = hosts.ChooseReady(&scheduler.world().random);
  }
  if (!uses_host_memory) memory.ExposeDeviceMemory(false);
  return next;
}

void Emulator::WaitUntil(const std::function<bool()>& ready, Lock* lock) {
  if (ready()) return;
  hosts.current().ready = ready;
  hosts.Yield(NextHost(), lock);
}

void Emulator::Finish(Stream* stream, Lock* lock) {
  WaitUntil([stream] { return stream->idle(); }, lock);
  stream->Retire();
}

// Never destroyed, as its threads never end.
Emulator& TheEmulator() {
  static Emulator& emulator = *new Emulator;
  return emulator;
}

}  // namespace simt
