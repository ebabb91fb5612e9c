#pragma once

#include <cstddef>
#include <cstdint>
#include <map>

namespace simt {

// Device and pinned memory. It starts as NaNs and ends at an unmapped page, and device memory is
// unmapped altogether while the host runs, so that a launcher that reads it crashes as on a GPU.
class Memory {
 public:
  enum class Kind : uint8_t { kPageable, kPinned, kDevice, kShared };

  // Null if there is no room.
  void* Allocate(size_t bytes, Kind kind);
  // False unless `base` is what Allocate returned.
  bool Free(void* base);

  Kind KindOf(const void* address) const;
  // Whether the bytes lie within one allocation.
  bool Holds(const void* address, size_t bytes) const;
  void ExposeDeviceMemory(bool exposed);

 private:
  struct Allocation {
    size_t bytes;
    Kind kind;
    char* pages;  // between two unmapped ones
    size_t page_bytes;
  };

  std::map<const char*, Allocation> allocations_;
  bool exposed_ = false;
};

}  // namespace simt
