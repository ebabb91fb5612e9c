#include "kernels/cpu/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <limits>

namespace paddle_ext::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSmallestMapping = 8 * kHugePage;
// Returning a gap splits a mapping, and Linux allows a process only 65,530 of those.
constexpr size_t kSmallestSpare = size_t{256} << 10;

size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* Map(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<char*>(memory);
}

// Huge pages take a 512th of the page faults, but need aligned addresses.
char* MapHugePages(size_t bytes) {
  char* const first = Map(bytes + kHugePage);
  if (first == nullptr) return nullptr;
  // As high as possible: Linux maps downwards, so this one then touches the one before.
  const size_t above = reinterpret_cast<uintptr_t>(first) % kHugePage;
  char* const begin = first + (kHugePage - above);
  munmap(first, begin - first);
  if (above > 0) munmap(begin + bytes, above);
  madvise(begin, bytes, MADV_HUGEPAGE);  // only a hint
  return begin;
}

}  // namespace

void* Arena::Take(size_t bytes) {
  if (bytes > std::numeric_limits<size_t>::max() / 2) return nullptr;
  bytes = RoundUp(bytes, kPage);
  const bool fits = !gaps_by_size_.empty() && gaps_by_size_.rbegin()->first >= bytes;
  if (!fits && !Grow(bytes)) return nullptr;
  const auto [size, begin] = *gaps_by_size_.lower_bound({bytes, nullptr});
  RemoveGap(begin, size);
  // From the top, so that the rest can join the next mapping.
  AddGap(begin, size - bytes);
  return begin + (size - bytes);
}

void Arena::Give(void* block, size_t bytes) {
  JoinGap(static_cast<char*>(block), RoundUp(bytes, kPage));
}

void Arena::Trim(size_t keep) {
  while (spare_ > keep) {
    const auto [size, begin] = *gaps_by_size_.rbegin();
    if (!Unmap(begin, size, size - std::min(size, spare_ - keep))) return;
  }
}

bool Arena::Grow(size_t bytes) {
  // The new pages stand in for old ones that are of no use now, or else they would lift the peak.
  if (bytes >= kSmallestMapping) Trim(spare_ - std::min(spare_, bytes));
  size_t mapped = std::max(RoundUp(bytes, kHugePage), kSmallestMapping);
  char* begin = MapHugePages(mapped);
  if (begin == nullptr) {
    while (!gaps_by_size_.empty()) {
      const auto [size, gap] = *gaps_by_size_.rbegin();
      if (!Unmap(gap, size, 0)) break;
    }
    mapped = bytes;
    begin = Map(mapped);
  }
  if (begin != nullptr) JoinGap(begin, mapped);
  return begin != nullptr;
}

// Leaves at most `keep` bytes at the top of a gap, and cuts between huge pages.
bool Arena::Unmap(char* begin, size_t bytes, size_t keep) {
  const auto address = reinterpret_cast<uintptr_t>(begin);
  const size_t cut = std::min(bytes, RoundUp(address + bytes - keep, kHugePage) - address);
  if (munmap(begin, cut) != 0) return false;
  RemoveGap(begin, bytes);
  AddGap(begin + cut, bytes - cut);
  return true;
}

void Arena::JoinGap(char* begin, size_t bytes) {
  if (const auto next = gaps_by_address_.find(begin + bytes); next != gaps_by_address_.end()) {
    bytes += next->second;
    RemoveGap(next->first, next->second);
  }
  if (const auto next = gaps_by_address_.lower_bound(begin); next != gaps_by_address_.begin()) {
    if (const auto [start, size] = *std::prev(next); start + size == begin) {
      RemoveGap(start, size);
      begin = start;
      bytes += size;
    }
  }
  AddGap(begin, bytes);
}

void Arena::AddGap(char* begin, size_t bytes) {
  if (bytes == 0) return;
  gaps_by_address_.emplace(begin, bytes);
  gaps_by_size_.emplace(bytes, begin);
  if (bytes >= kSmallestSpare) spare_ += bytes;
}

void Arena::RemoveGap(char* begin, size_t bytes) {
  gaps_by_address_.erase(begin);
  gaps_by_size_.erase({bytes, begin});
  if (bytes >= kSmallestSpare) spare_ -= bytes;
}

}  // namespace paddle_ext::cpu
