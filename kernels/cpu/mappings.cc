#include "kernels/cpu/mappings.h"

#include <sys/mman.h>

#include <cstdint>
#include <limits>

namespace paddle_ext::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
// Pages move in whole pieces, since one move must stay within what one earlier move or mmap made.
constexpr size_t kPiece = 4 * kHugePage;
constexpr size_t kMostSparePieces = (size_t{1} << 30) / kPiece;

size_t InHugePages(size_t bytes) { return (bytes + kHugePage - 1) / kHugePage * kHugePage; }

void UnmapRange(char* from, const char* to) {
  if (from < to) munmap(from, to - from);
}

// Aligned, so that huge pages move whole.
char* MapFresh(size_t bytes) {
  const size_t padded = bytes + kHugePage;
  void* memory = mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<uintptr_t>(memory);
  char* const first = static_cast<char*>(memory);
  char* const begin = first + (InHugePages(address) - address);
  UnmapRange(first, begin);
  UnmapRange(begin + bytes, first + padded);
  madvise(begin, bytes, MADV_HUGEPAGE);  // only a hint
  return begin;
}

}  // namespace

char* Mappings::Map(size_t bytes) {
  if (bytes > std::numeric_limits<size_t>::max() / 2) return nullptr;
  bytes = InHugePages(bytes);
  char* const begin = MapFresh(bytes);
  if (begin == nullptr) return nullptr;
  for (size_t at = 0; at + kPiece <= bytes && !spare_pieces_.empty(); at += kPiece) {
    char* const piece = spare_pieces_.back();
    spare_pieces_.pop_back();
    if (mremap(piece, kPiece, kPiece, MREMAP_MAYMOVE | MREMAP_FIXED, begin + at) == MAP_FAILED) {
      // The target may have been unmapped, and be another thread's by now, so it is left alone.
      UnmapRange(piece, piece + kPiece);
      UnmapRange(begin, begin + at);
      UnmapRange(begin + at + kPiece, begin + bytes);
      return nullptr;
    }
  }
  return begin;
}

void Mappings::Unmap(char* begin, size_t bytes) {
  bytes = InHugePages(bytes);
  size_t kept = 0;
  for (; kept + kPiece <= bytes && spare_pieces_.size() < kMostSparePieces; kept += kPiece) {
    spare_pieces_.push_back(begin + kept);
  }
  UnmapRange(begin + kept, begin + bytes);
}

}  // namespace paddle_ext::cpu
