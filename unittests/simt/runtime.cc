// CUDA's runtime API, on top of the scheduler and the memory.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "unittests/simt/emulator.h"
#include "unittests/simt/fatal.h"

// Each record makes a new mark, so that a stream goes on waiting for the one it was given.
struct CUevent_st {  // NOLINT(misc-use-internal-linkage)
  struct Mark {
    bool reached = false;
    simt::OrderingEdge edge;
  };
  std::shared_ptr<Mark> mark = std::make_shared<Mark>(Mark{true, {}});
};

namespace simt {
namespace {

using Kind = Memory::Kind;

// CUDA promises not to wait for the stream only for pageable copies up to this size.
constexpr size_t kLargestAsynchronousUpload = size_t{64} << 10;

Emulator& emulator = TheEmulator();  // NOLINT(bugprone-throwing-static-initialization)

// One call of the API, by the host whose turn it is.
class Call {
 public:
  Host& host() { return host_; }

  Stream* Resolve(cudaStream_t stream) {
    if (stream != nullptr) {
      if (!emulator.scheduler.Exists(stream)) Fatal("a stream is used after it was destroyed");
      return stream;
    }
    ++host_.counters.on_default_stream;
    return emulator.default_stream;
  }

  void Enqueue(Stream* stream, unsigned blocks, unsigned threads, std::function<void()> body) {
    emulator.scheduler.Enqueue(stream, blocks, threads, std::move(body));
    if (emulator.uses_host_memory) emulator.Finish(stream, &lock_);
  }

  void EnqueueCopy(Stream* stream, std::function<void()> copy) {
    ++host_.counters.copies;
    Enqueue(stream, 1, 1, std::move(copy));
  }

  void WaitFor(Stream* stream) {
    ++host_.counters.synchronizations;
    emulator.Finish(stream, &lock_);
  }

  void WaitForDevice() {
    ++host_.counters.synchronizations;
    for (Stream* stream : emulator.scheduler.StreamsOf(&host_)) emulator.Finish(stream, &lock_);
  }

  // Whether the mark is reached before the GPUs have nothing to do but spin.
  bool Poll(CUevent_st::Mark* mark) {
    ++host_.counters.synchronizations;
    const World& world = emulator.scheduler.world();
    const int64_t since = world.nanoseconds;
    emulator.WaitUntil([&] { return mark->reached || world.nanoseconds != since; }, &lock_);
    if (mark->reached) mark->edge.Observe();
    return mark->reached;
  }

 private:
  Lock lock_{emulator.mutex};
  Host& host_ = emulator.hosts.current();
};

// Returns what body(call) does, unless this call was chosen to fail.
template <typename Body>
cudaError_t Serve(const Body& body) {
  Call call;
  Host& host = call.host();
  if (host.counters.calls++ == host.failing_call) return static_cast<cudaError_t>(host.failure);
  return body(call);
}

cudaError_t Valid(bool valid) { return valid ? cudaSuccess : cudaErrorInvalidValue; }

bool OnDevice(const void* address, size_t bytes) {
  return emulator.uses_host_memory || emulator.memory.Holds(address, bytes);
}

cudaError_t Allocate(void** pointer, size_t bytes, Kind kind) {
  return Serve([&](Call& call) {
    ++call.host().counters.allocations;
    *pointer = bytes > 0 ? emulator.memory.Allocate(bytes, kind) : nullptr;
    return *pointer != nullptr || bytes == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

std::string BusIdOf(int device) { return "0000:0" + std::to_string(device) + ":00.0"; }

}  // namespace

int Launch(unsigned blocks, unsigned threads, CUstream_st* stream, std::function<void()> body) {
  return Serve([&](Call& call) {
    if (blocks == 0 || blocks >= 1U << 31 || threads == 0 || threads > 1024) {
      return cudaErrorInvalidConfiguration;
    }
    ++call.host().counters.launches;
    call.Enqueue(call.Resolve(stream), blocks, threads, std::move(body));
    return cudaSuccess;
  });
}

}  // namespace simt

using simt::Call;
using simt::emulator;
using simt::Kind;
using simt::OnDevice;
using simt::Serve;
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
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorPeerAccessUnsupported:
      return "peer access is not supported between these two devices";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorUnknown:
      break;
  }
  return "unknown error";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  return Serve([&](Call& call) {
    *count = call.host().devices;
    return cudaSuccess;
  });
}

cudaError_t cudaGetDevice(int* device) {
  return Serve([&](Call& call) {
    *device = call.host().current_device;
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return Serve([&](Call& call) {
    if (device < 0 || device >= call.host().devices) return cudaErrorInvalidValue;
    call.host().current_device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return Serve([&](Call&) {
    return Valid(std::snprintf(id, length, "%s", simt::BusIdOf(device).c_str()) < length);
  });
}

cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* id) {
  return Serve([&](Call& call) {
    for (*device = 0; *device < call.host().devices; ++*device) {
      if (simt::BusIdOf(*device) == id) return cudaSuccess;
    }
    return cudaErrorInvalidValue;
  });
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr /*atomics*/, int from, int to) {
  return Serve([&](Call& call) {
    *value = call.host().native_atomics ? 1 : 0;
    return Valid(from != to);
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*multiprocessors*/, int /*device*/) {
  return Serve([&](Call&) {
    *value = emulator.scheduler.resident_blocks();
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return simt::Allocate(pointer, bytes, Kind::kDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return simt::Allocate(pointer, bytes, Kind::kPinned);
}

cudaError_t cudaFree(void* pointer) {
  return Serve([&](Call& call) {
    call.WaitForDevice();
    return Valid(pointer == nullptr || emulator.memory.Free(pointer));
  });
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return Serve([&](Call& call) {
    if (!OnDevice(to, bytes)) return cudaErrorInvalidValue;
    call.EnqueueCopy(call.Resolve(stream), [=] { std::memset(to, value, bytes); });
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Serve([&](Call& call) {
    if ((kind != cudaMemcpyDeviceToHost && !OnDevice(to, bytes)) ||
        (kind != cudaMemcpyHostToDevice && !OnDevice(from, bytes))) {
      return cudaErrorInvalidValue;
    }
    stream = call.Resolve(stream);
    if (kind == cudaMemcpyHostToDevice) {
      if (bytes > simt::kLargestAsynchronousUpload) call.WaitFor(stream);
      const auto* begin = static_cast<const char*>(from);
      call.EnqueueCopy(stream, [to, staged = std::vector<char>(begin, begin + bytes)] {
        std::memcpy(to, staged.data(), staged.size());
      });
      return cudaSuccess;
    }
    call.EnqueueCopy(stream, [=] { std::memcpy(to, from, bytes); });
    if (kind == cudaMemcpyDeviceToHost) call.WaitFor(stream);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return Serve([&](Call& call) {
    *stream = emulator.scheduler.CreateStream(&call.host());
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() { return cudaFree(nullptr); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Serve([&](Call& call) {
    call.WaitFor(call.Resolve(stream));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Serve([&](Call& call) {
    call.WaitFor(stream);
    emulator.scheduler.DestroyStream(stream);
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return Serve([&](Call&) {
    *event = new CUevent_st;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Serve([&](Call& call) {
    event->mark = std::make_shared<CUevent_st::Mark>();
    call.Enqueue(call.Resolve(stream), 1, 1, [mark = event->mark] {
      mark->edge.Signal();
      mark->reached = true;
      ++emulator.scheduler.world().news;
    });
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return Serve([&](Call& call) {
    call.Enqueue(call.Resolve(stream), 1, 1, [mark = event->mark] {
      while (!mark->reached) simt::Sleep();
      mark->edge.Observe();
    });
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Serve(
      [&](Call& call) { return call.Poll(event->mark.get()) ? cudaSuccess : cudaErrorNotReady; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Serve([&](Call&) {
    delete event;
    return cudaSuccess;
  });
}

// Nothing is recorded: it is enough to see that capture is refused.
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return Serve([&](Call&) { return Valid(!std::exchange(stream->capturing, true)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* /*graph*/) {
  return Serve([&](Call&) { return Valid(std::exchange(stream->capturing, false)); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return Serve([&](Call& call) {
    const bool capturing = call.Resolve(stream)->capturing;
    *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
  });
}
