// The CUDA runtime API and the device intrinsics, on top of the scheduler and the memory.
#include <cuda_runtime.h>

#include <cstring>
#include <utility>
#include <vector>

#include "unittests/simt/fatal.h"
#include "unittests/simt/memory.h"
#include "unittests/simt/scheduler.h"
#include "unittests/simt/simt.h"

namespace simt {
namespace {

using Kind = Memory::Kind;

// CUDA promises not to wait for the stream only for pageable copies up to this size.
constexpr size_t kLargestAsynchronousUpload = size_t{64} << 10;

struct Emulator {
  Scheduler scheduler;
  Memory memory;
  Stream* default_stream = scheduler.CreateStream();
  Counters counters;
  int64_t failing_call = -1;
};

// Never destroyed, as its threads never end.
Emulator& emulator = *new Emulator;  // NOLINT(bugprone-throwing-static-initialization)

// Every API call starts with this.
bool Admit() { return emulator.counters.calls++ != emulator.failing_call; }

cudaError_t Valid(bool valid) { return valid ? cudaSuccess : cudaErrorInvalidValue; }

Stream* Resolve(cudaStream_t stream) {
  if (stream != nullptr) return stream;
  ++emulator.counters.on_default_stream;
  return emulator.default_stream;
}

// For all streams if `stream` is null.
void WaitFor(Stream* stream) {
  ++emulator.counters.synchronizations;
  if (stream != nullptr && stream->grids.empty()) return;
  emulator.memory.ExposeDeviceMemory(true);
  stream != nullptr ? emulator.scheduler.Finish(stream) : emulator.scheduler.FinishAll();
  emulator.memory.ExposeDeviceMemory(false);
}

void EnqueueCopy(Stream* stream, std::function<void()> copy) {
  ++emulator.counters.copies;
  emulator.scheduler.Enqueue(stream, 1, 1, std::move(copy));
}

cudaError_t Allocate(void** pointer, size_t bytes, Kind kind) {
  if (!Admit()) return cudaErrorUnknown;
  ++emulator.counters.allocations;
  *pointer = bytes > 0 ? emulator.memory.Allocate(bytes, kind) : nullptr;
  return *pointer != nullptr || bytes == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}

}  // namespace

void Configure(unsigned seed, int resident_blocks) {
  emulator.scheduler.Configure(seed, resident_blocks);
}

Counters ReadCounters() { return emulator.counters; }

void FailAfter(int64_t calls) { emulator.failing_call = emulator.counters.calls + calls; }

Position Here() { return Multiprocessor::Running()->position(); }

bool Barrier(bool vote) { return Multiprocessor::Running()->Barrier(vote); }

uint64_t Shuffle(unsigned mask, uint64_t value, int source_lane) {
  if (mask != ~0U) Fatal("only shuffles of a whole warp are emulated");
  return Multiprocessor::Running()->Shuffle(value, source_lane);
}

void Sleep() { Multiprocessor::Running()->Sleep(); }

int64_t Nanoseconds() { return emulator.scheduler.world().nanoseconds; }

void BeforeAtomic(const void* address, bool system_scope, bool writes) {
  if (Multiprocessor* running = Multiprocessor::Running()) {
    if (!system_scope && emulator.memory.KindOf(address) != Kind::kDevice) {
      Fatal("an atomic that the host or another GPU can see lacks system scope");
    }
    if (writes) running->Yield();
  }
  if (writes) ++emulator.scheduler.world().news;
}

int Launch(unsigned blocks, unsigned threads, CUstream_st* stream, std::function<void()> body) {
  if (!Admit()) return cudaErrorUnknown;
  if (blocks == 0 || blocks >= 1U << 31 || threads == 0 || threads > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  ++emulator.counters.launches;
  emulator.scheduler.Enqueue(Resolve(stream), blocks, threads, std::move(body));
  return cudaSuccess;
}

}  // namespace simt

using simt::Admit;
using simt::emulator;
using simt::Kind;
using simt::Valid;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorUnknown:
      break;
  }
  return "unknown error";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return Admit() ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*multiprocessors*/, int /*device*/) {
  *value = emulator.scheduler.resident_blocks();
  return Admit() ? cudaSuccess : cudaErrorUnknown;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return simt::Allocate(pointer, bytes, Kind::kDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return simt::Allocate(pointer, bytes, Kind::kPinned);
}

cudaError_t cudaFree(void* pointer) {
  if (!Admit()) return cudaErrorUnknown;
  simt::WaitFor(nullptr);
  return Valid(pointer == nullptr || emulator.memory.Free(pointer));
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (!Admit()) return cudaErrorUnknown;
  if (bytes == 0) return cudaSuccess;
  if (!emulator.memory.Holds(to, bytes)) return cudaErrorInvalidValue;
  simt::EnqueueCopy(simt::Resolve(stream), [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (!Admit()) return cudaErrorUnknown;
  if (bytes == 0) return cudaSuccess;
  if ((kind != cudaMemcpyDeviceToHost && !emulator.memory.Holds(to, bytes)) ||
      (kind != cudaMemcpyHostToDevice && !emulator.memory.Holds(from, bytes))) {
    return cudaErrorInvalidValue;
  }
  stream = simt::Resolve(stream);
  if (emulator.memory.KindOf(from) == Kind::kPageable) {
    if (bytes > simt::kLargestAsynchronousUpload) simt::WaitFor(stream);
    const auto* begin = static_cast<const char*>(from);
    simt::EnqueueCopy(stream, [to, staged = std::vector<char>(begin, begin + bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    });
    return cudaSuccess;
  }
  simt::EnqueueCopy(stream, [=] { std::memcpy(to, from, bytes); });
  if (emulator.memory.KindOf(to) == Kind::kPageable) simt::WaitFor(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  if (!Admit()) return cudaErrorUnknown;
  *stream = emulator.scheduler.CreateStream();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (!Admit()) return cudaErrorUnknown;
  simt::WaitFor(simt::Resolve(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (!Admit()) return cudaErrorUnknown;
  simt::WaitFor(stream);
  emulator.scheduler.DestroyStream(stream);
  return cudaSuccess;
}

// Emulated ranks share a process, so a handle is just the address.
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  if (!Admit()) return cudaErrorUnknown;
  *handle = {};
  std::memcpy(handle, static_cast<const void*>(&pointer), sizeof(pointer));
  return Valid(emulator.memory.Export(pointer));
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned /*flags*/) {
  if (!Admit()) return cudaErrorUnknown;
  std::memcpy(static_cast<void*>(pointer), &handle, sizeof(*pointer));
  return Valid(emulator.memory.KindOf(*pointer) == Kind::kExported);
}

cudaError_t cudaIpcCloseMemHandle(void* /*pointer*/) {
  return Admit() ? cudaSuccess : cudaErrorUnknown;
}
