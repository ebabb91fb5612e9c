#include "kernels/cpu/arena.h"

#include <iterator>

namespace paddle_ext::cpu {
namespace {

// A chunk's last page stays unused, so that gaps never join across two chunks.
constexpr size_t kUsable = Arena::kChunk - Arena::kPage;

bool GetsOwnMapping(size_t bytes) { return bytes > Arena::kChunk / 2; }

size_t InWholePages(size_t bytes) {
  return (bytes + Arena::kPage - 1) / Arena::kPage * Arena::kPage;
}

}  // namespace

void* Arena::Take(size_t bytes) {
  if (GetsOwnMapping(bytes)) return mappings_.Map(bytes);
  bytes = InWholePages(bytes);
  const auto tightest = gaps_by_size_.lower_bound({bytes, nullptr});
  const bool fits = tightest != gaps_by_size_.end();
  const auto [size, begin] = fits ? *tightest : std::pair{kUsable, mappings_.Map(kChunk)};
  if (begin == nullptr) return nullptr;
  if (fits) RemoveGap(begin, size);
  if (size > bytes) AddGap(begin + bytes, size - bytes);
  return begin;
}

void Arena::Give(void* block, size_t bytes) {
  if (GetsOwnMapping(bytes)) {
    mappings_.Unmap(static_cast<char*>(block), bytes);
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
  // One empty chunk stays, so that a lone block does not map and unmap one each time.
  if (bytes == kUsable && gaps_by_size_.lower_bound({kUsable, nullptr}) != gaps_by_size_.end()) {
    mappings_.Unmap(begin, kChunk);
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
