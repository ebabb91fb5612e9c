#include "kernels/cpu/arena.h"

#include <sys/mman.h>

#include <iterator>

namespace paddle_ext::cpu {
namespace {

// A chunk's last page stays unused, so that gaps never join across two chunks.
constexpr size_t kUsable = Arena::kChunk - Arena::kPage;
// A step empties and refills some chunks, whose pages would otherwise fault in again.
constexpr ptrdiff_t kSpareChunks = 2;

bool GetsOwnMapping(size_t bytes) { return bytes > Arena::kChunk / 2; }

size_t InWholePages(size_t bytes) {
  return (bytes + Arena::kPage - 1) / Arena::kPage * Arena::kPage;
}

char* Map(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, bytes, MADV_HUGEPAGE);  // only a hint
  return static_cast<char*>(memory);
}

}  // namespace

void* Arena::Take(size_t bytes) {
  if (GetsOwnMapping(bytes)) return Map(bytes);
  bytes = InWholePages(bytes);
  const auto tightest = gaps_by_size_.lower_bound({bytes, nullptr});
  const bool fits = tightest != gaps_by_size_.end();
  const auto [size, begin] = fits ? *tightest : std::pair{kUsable, Map(kChunk)};
  if (begin == nullptr) return nullptr;
  if (fits) RemoveGap(begin, size);
  if (size > bytes) AddGap(begin + bytes, size - bytes);
  return begin;
}

void Arena::Give(void* block, size_t bytes) {
  if (GetsOwnMapping(bytes)) {
    munmap(block, bytes);
    return;
  }
  char* begin = static_cast<char*>(block);
  bytes = InWholePages(bytes);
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
  const auto spare = gaps_by_size_.lower_bound({kUsable, nullptr});
  if (bytes == kUsable && std::distance(spare, gaps_by_size_.end()) >= kSpareChunks) {
    munmap(begin, kChunk);
  } else {
    AddGap(begin, bytes);
  }
}

void Arena::AddGap(char* begin, size_t bytes) {
  gaps_by_address_.emplace(begin, bytes);
  gaps_by_size_.emplace(bytes, begin);
}

void Arena::RemoveGap(char* begin, size_t bytes) {
  gaps_by_address_.erase(begin);
  gaps_by_size_.erase({bytes, begin});
}

}  // namespace paddle_ext::cpu
