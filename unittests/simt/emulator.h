#pragma once

#include <functional>
#include <mutex>

#include "unittests/simt/hosts.h"
#include "unittests/simt/memory.h"
#include "unittests/simt/scheduler.h"

namespace simt {

struct Emulator {
  std::mutex mutex;  // held by the host that runs the emulator's code or its kernels
  Scheduler scheduler;
  Memory memory;
  Hosts hosts;
  Stream* default_stream = scheduler.CreateStream(&hosts.current());
  bool uses_host_memory = false;

  // Runs the GPUs until some host can go on.
  Host* NextHost();
  void WaitUntil(const std::function<bool()>& ready, Lock* lock);
  void Finish(Stream* stream, Lock* lock);
};

Emulator& TheEmulator();

}  // namespace simt
