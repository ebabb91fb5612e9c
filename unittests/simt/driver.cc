// CUDA's driver API for shared memory, which is freed with its last handle or mapping.
//
// ThreadSanitizer must see one address on all ranks. So a handle is that address, and a reservation
// is for the handle that the thread got last.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <string>

#include "unittests/simt/emulator.h"

namespace {

using Handle = CUmemGenericAllocationHandle;

constexpr size_t kPage = size_t{2} << 20;

struct Shared {
  size_t bytes;
  int references;
};

// What a descriptor's file holds. Another process has an emulator of its own, and cannot import it.
struct Exported {
  Handle handle;
  pid_t process;
};

std::map<Handle, Shared> shared;  // NOLINT(bugprone-throwing-static-initialization)
thread_local Handle latest = 0;

// Returns what `body` does, unless this call was chosen to fail.
template <typename Body>
CUresult Serve(const Body& body) {
  const simt::Lock lock(simt::TheEmulator().mutex);
  simt::Host& host = simt::TheEmulator().hosts.current();
  if (host.counters.calls++ == host.failing_call) return static_cast<CUresult>(host.failure);
  return body(host);
}

CUresult Valid(bool valid) { return valid ? CUDA_SUCCESS : cudaErrorInvalidValue; }

bool IsWhole(Handle handle, size_t bytes) {
  return shared.count(handle) > 0 && shared.at(handle).bytes == bytes;
}

CUresult Refer(Handle handle, int change) {
  if (shared.count(handle) == 0) return cudaErrorInvalidValue;
  shared.at(handle).references += change;
  if (shared.at(handle).references > 0) return CUDA_SUCCESS;
  shared.erase(handle);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return Valid(simt::TheEmulator().memory.Free(reinterpret_cast<void*>(handle)));
}

}  // namespace

int64_t simt::SharedBytes() {
  const Lock lock(TheEmulator().mutex);
  size_t total = 0;
  for (const auto& [handle, memory] : shared) total += memory.bytes;
  return static_cast<int64_t>(total);
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = cudaGetErrorString(result);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* page, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  *page = kPage;
  return Serve([](simt::Host&) { return CUDA_SUCCESS; });
}

CUresult cuMemCreate(Handle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  return Serve([&](simt::Host& host) {
    if (bytes % kPage != 0 || properties->location.id != host.current_device) return Valid(false);
    ++host.counters.allocations;
    const void* memory = simt::TheEmulator().memory.Allocate(bytes, simt::Memory::Kind::kShared);
    if (memory == nullptr) return cudaErrorMemoryAllocation;
    *handle = latest = reinterpret_cast<Handle>(memory);
    shared[latest] = {bytes, 1};
    return CUDA_SUCCESS;
  });
}

CUresult cuMemRelease(Handle handle) {
  return Serve([&](simt::Host&) { return Refer(handle, -1); });
}

CUresult cuMemExportToShareableHandle(void* descriptor, Handle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  return Serve([&](simt::Host&) {
    const Exported content{handle, getpid()};
    const int file = *static_cast<int*>(descriptor) = memfd_create("simt", MFD_CLOEXEC);
    return Valid(file >= 0 && write(file, &content, sizeof(content)) > 0);
  });
}

// NOLINTNEXTLINE(misc-const-correctness): CUDA's signature
CUresult cuMemImportFromShareableHandle(Handle* handle, void* descriptor,
                                        CUmemAllocationHandleType /*type*/) {
  return Serve([&](const simt::Host& host) {
    Exported content{};
    const auto file = static_cast<int>(reinterpret_cast<intptr_t>(descriptor));
    if (pread(file, &content, sizeof(content), 0) <= 0) return Valid(false);
    if (!host.peer_access || content.process != getpid()) return cudaErrorPeerAccessUnsupported;
    return Refer(*handle = latest = content.handle, 1);
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  return Serve([&](simt::Host&) { return Valid(IsWhole(*address = latest, bytes)); });
}

CUresult cuMemAddressFree(CUdeviceptr /*address*/, size_t bytes) {
  return Serve([&](simt::Host&) { return Valid(bytes % kPage == 0); });
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, Handle handle,
                  unsigned long long /*flags*/) {
  return Serve([&](simt::Host&) {
    const bool valid = address == handle && offset == 0 && IsWhole(handle, bytes);
    return valid ? Refer(handle, 1) : Valid(false);
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return Serve(
      [&](simt::Host&) { return IsWhole(address, bytes) ? Refer(address, -1) : Valid(false); });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
                        size_t /*count*/) {
  return Serve([&](const simt::Host& host) {
    return Valid(IsWhole(address, bytes) && access->location.id == host.current_device);
  });
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function,
                                    unsigned long long /*flags*/) {
#define ENTRY(function)                          \
  {                                              \
    #function, reinterpret_cast<void*>(function) \
  }
  const std::map<std::string, void*> functions{ENTRY(cuGetErrorString),
                                               ENTRY(cuMemAddressFree),
                                               ENTRY(cuMemAddressReserve),
                                               ENTRY(cuMemCreate),
                                               ENTRY(cuMemExportToShareableHandle),
                                               ENTRY(cuMemGetAllocationGranularity),
                                               ENTRY(cuMemImportFromShareableHandle),
                                               ENTRY(cuMemMap),
                                               ENTRY(cuMemRelease),
                                               ENTRY(cuMemSetAccess),
                                               ENTRY(cuMemUnmap)};
  return Serve([&](simt::Host&) {
    *function = functions.count(name) > 0 ? functions.at(name) : nullptr;
    return cudaSuccess;
  });
}
