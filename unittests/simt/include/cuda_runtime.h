// The part of CUDA that kernels/gpu uses, under CUDA's own names. nvcc checks the same sources
// against the real headers.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstring>

#include "unittests/simt/device.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local
#ifndef __clang__
#define __builtin_assume(condition) static_cast<void>(0)
#endif

inline constexpr simt::BuiltIn<&simt::Position::thread> threadIdx;
inline constexpr simt::BuiltIn<&simt::Position::block> blockIdx;
inline constexpr simt::BuiltIn<&simt::Position::threads> blockDim;
inline constexpr simt::BuiltIn<&simt::Position::blocks> gridDim;

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorPeerAccessUnsupported = 217,
  cudaErrorNotReady = 600,
  cudaErrorUnknown = 999
};
enum cudaMemcpyKind {
  cudaMemcpyHostToDevice = 1,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice
};
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed = 2 };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };
enum cudaDeviceP2PAttr { cudaDevP2PAttrNativeAtomicSupported = 3 };

constexpr unsigned cudaEventDisableTiming = 2;
constexpr unsigned cudaHostAllocPortable = 1;
constexpr unsigned cudaHostAllocMapped = 2;
constexpr unsigned cudaStreamNonBlocking = 1;

using cudaStream_t = CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
using cudaGraph_t = struct CUgraph_st*;

struct cudaFuncAttributes {};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  cudaStream_t stream;
};

#pragma GCC visibility push(default)
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device);
cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* id);
cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attribute, int from, int to);
cudaError_t cudaMalloc(void** pointer, size_t bytes);
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags);
cudaError_t cudaFree(void* pointer);
cudaError_t cudaFreeHost(void* pointer);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode);
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
#pragma GCC visibility pop

struct cudaDeviceProp {
  const char* name;
};

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  properties->name = "emulated GPU";
  return cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, Kernel* /*kernel*/) {
  int device = 0;
  return cudaGetDevice(&device);  // there is nothing to load, but it can fail as any call can
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of kernel parameters");
  const auto bind = [=](Parameters... copies) { return [=] { kernel(copies...); }; };
  return static_cast<cudaError_t>(
      simt::Launch(config->gridDim.x, config->blockDim.x, config->stream, bind(arguments...)));
}

inline void __syncthreads() { simt::Barrier(false); }
inline int __syncthreads_or(int vote) { return simt::Barrier(vote != 0); }
inline void __nanosleep(unsigned /*nanoseconds*/) { simt::Sleep(); }
[[gnu::const]] inline bool __isGlobal(const void* /*pointer*/) { return true; }

template <typename Real>
Real __shfl_xor_sync(unsigned mask, Real value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(value));
  bits = simt::Shuffle(mask, bits, (threadIdx.x ^ lane_mask) % simt::kWarpSize);
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

inline int __any_sync(unsigned mask, int vote) {
  for (int distance = 1; distance < simt::kWarpSize; distance *= 2) {
    vote |= __shfl_xor_sync(mask, vote, distance);
  }
  return static_cast<int>(vote != 0);
}

inline unsigned __float_as_uint(float value) {
  unsigned bits = 0;
  std::memcpy(&bits, &value, sizeof(bits));
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof(bits));
  return value;
}

inline void __stcs(uint4* to, uint4 value) { *to = value; }
inline float __fdividef(float x, float y) { return x / y; }
#define __expf(x) std::exp(x)  // the C library has declared a function of this name

using std::fma;
using std::isfinite;
using std::isinf;
using std::isnan;
