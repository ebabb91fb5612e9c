#include "unittests/simt/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "unittests/simt/fatal.h"
#include "unittests/simt/sanitizers.h"

namespace simt {
namespace {

constexpr size_t kAlignment = 256;  // cudaMalloc's

size_t RoundUp(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

void Protect(void* pages, size_t bytes, bool exposed) {
  if (mprotect(pages, bytes, exposed ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    Fatal("cannot protect device memory");
  }
}

}  // namespace

void* Memory::Allocate(size_t bytes, Kind kind) {
  const size_t page = getpagesize();
  const size_t page_bytes = RoundUp(bytes, page);
  void* mapping =
      mmap(nullptr, page_bytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* pages = static_cast<char*>(mapping) + page;
  char* base = pages + page_bytes - RoundUp(bytes, kAlignment);
  Protect(pages, page_bytes, true);
  std::memset(pages, 0xFF, page_bytes);
  if (__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(pages, base - pages);
    __asan_poison_memory_region(base + bytes, RoundUp(bytes, kAlignment) - bytes);
  }
  Protect(pages, page_bytes, exposed_ || kind == Kind::kPinned);
  allocations_[base] = {bytes, kind, pages, page_bytes};
  return base;
}

bool Memory::Free(void* base) {
  const auto node = allocations_.extract(static_cast<char*>(base));
  if (node.empty()) return false;
  const Allocation& allocation = node.mapped();
  if (__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(allocation.pages, allocation.page_bytes);
  }
  const size_t page = getpagesize();
  return munmap(allocation.pages - page, allocation.page_bytes + 2 * page) == 0;
}

Memory::Kind Memory::KindOf(const void* address) const {
  if (!Holds(address, 1)) return Kind::kPageable;
  return std::prev(allocations_.upper_bound(static_cast<const char*>(address)))->second.kind;
}

bool Memory::Holds(const void* address, size_t bytes) const {
  const auto* begin = static_cast<const char*>(address);
  const auto after = allocations_.upper_bound(begin);
  if (after == allocations_.begin()) return false;
  const auto& [base, allocation] = *std::prev(after);
  return begin + bytes <= base + allocation.bytes;
}

void Memory::ExposeDeviceMemory(bool exposed) {
  exposed_ = exposed;
  for (const auto& [base, allocation] : allocations_) {
    if (allocation.kind != Kind::kPinned) Protect(allocation.pages, allocation.page_bytes, exposed);
  }
}

}  // namespace simt
