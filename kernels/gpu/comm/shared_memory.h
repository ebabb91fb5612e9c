#pragma once

#include <cuda.h>

#include <optional>

#include "kernels/gpu/comm/descriptor_socket.h"
#include "kernels/gpu/runtime.h"

namespace paddle_ext::gpu {

constexpr CUmemAllocationHandleType kByDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Linking the driver would keep the package from loading on a machine without one.
template <typename Function>
Function* FindInDriver(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  Check(cudaGetDriverEntryPointByVersion(name, &function, 11080, cudaEnableDefault),
        "search the driver");
#else
  Check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), "search the driver");
#endif
  if (function == nullptr) Fail<std::runtime_error>("the CUDA driver lacks ", name);
  return reinterpret_cast<Function*>(function);
}

#define PADDLE_EXT_FROM_DRIVER(name) \
  decltype(name)* const name##_ = FindInDriver<decltype(name)>(#name)

template <typename T>
T* PointerAt(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// Device memory that processes share, mapped for the current device. It lasts until the last of
// them has let go, however the others end, and its pages hold nothing else. With cudaIpc*, it would
// end with the process that made it, and could expose the rest of a 2 MiB page.
//
// Create or Import follows the constructor, so that the destructor undoes the steps before one that
// throws. Destroying it waits for the device.
class SharedMemory {
 public:
  explicit SharedMemory(size_t bytes) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.requestedHandleTypes = kByDescriptor;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = CurrentDevice();
    size_t page = 0;
    Require(cuMemGetAllocationGranularity_(&page, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
            "find the size of a page");
    size_ = (bytes + page - 1) / page * page;
    constexpr size_t kAlignment = 256;                    // cudaMalloc's
    offset_ = (size_ - bytes) / kAlignment * kAlignment;  // at the end, where an overrun faults
  }
  ~SharedMemory() {
    if (mapped_) {
      FinishKernels();  // unlike cudaFree, unmapping need not wait for them
      cuMemUnmap_(address_, size_);
    }
    if (address_ != 0) cuMemAddressFree_(address_, size_);
    if (handle_) cuMemRelease_(*handle_);
  }
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  void* Create() {
    Handle handle = 0;
    Require(cuMemCreate_(&handle, size_, &properties_, 0), "allocate shared memory");
    return Map(handle);
  }
  // What another process has made, with the same size.
  void* Import(const Descriptor& exported) {
    Handle handle = 0;
    Require(
        cuMemImportFromShareableHandle_(&handle, PointerAt<void>(exported.number()), kByDescriptor),
        "import shared memory");
    return Map(handle);
  }
  Descriptor Export() const {
    int number = -1;
    Require(cuMemExportToShareableHandle_(&number, handle_.value_or(0), kByDescriptor, 0),
            "export shared memory");
    return Descriptor(number);
  }

 private:
  using Handle = CUmemGenericAllocationHandle;

  void* Map(Handle handle) {
    handle_ = handle;
    Require(cuMemAddressReserve_(&address_, size_, 0, 0, 0), "reserve addresses");
    Require(cuMemMap_(address_, size_, 0, handle, 0), "map shared memory");
    mapped_ = true;
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    Require(cuMemSetAccess_(address_, size_, &access, 1), "allow access to shared memory");
    return PointerAt<void>(address_ + offset_);
  }

  void FinishKernels() const noexcept {
    try {
      const DeviceScope scope(properties_.location.id);
      Dismiss(cudaDeviceSynchronize());
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then CUDA has ended them
    }
  }

  void Require(CUresult result, const char* action) const {
    if (result == CUDA_SUCCESS) return;
    const char* text = nullptr;
    cuGetErrorString_(result, &text);
    Fail<std::runtime_error>("CUDA failed to ", action, ": ", text ? text : "unknown error");
  }

  PADDLE_EXT_FROM_DRIVER(cuGetErrorString);
  PADDLE_EXT_FROM_DRIVER(cuMemAddressFree);
  PADDLE_EXT_FROM_DRIVER(cuMemAddressReserve);
  PADDLE_EXT_FROM_DRIVER(cuMemCreate);
  PADDLE_EXT_FROM_DRIVER(cuMemExportToShareableHandle);
  PADDLE_EXT_FROM_DRIVER(cuMemGetAllocationGranularity);
  PADDLE_EXT_FROM_DRIVER(cuMemImportFromShareableHandle);
  PADDLE_EXT_FROM_DRIVER(cuMemMap);
  PADDLE_EXT_FROM_DRIVER(cuMemRelease);
  PADDLE_EXT_FROM_DRIVER(cuMemSetAccess);
  PADDLE_EXT_FROM_DRIVER(cuMemUnmap);

  CUmemAllocationProp properties_{};
  size_t size_ = 0;
  size_t offset_ = 0;
  std::optional<Handle> handle_;
  CUdeviceptr address_ = 0;
  bool mapped_ = false;
};

}  // namespace paddle_ext::gpu
