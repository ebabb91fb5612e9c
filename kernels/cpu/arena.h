// Page-aligned blocks, cut to fit from large mappings.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

namespace paddle_ext::cpu {

// Freed blocks join into gaps, which serve later ones. Not safe for several threads.
class Arena {
 public:
  static constexpr size_t kPage = 4096;

  // Null if the system refuses, even after every gap has been returned.
  void* Take(size_t bytes);
  // With the size that it was taken with.
  void Give(void* block, size_t bytes);

  // Returns gaps to the system, the largest first, until at most so many bytes are spare.
  void Trim(size_t keep);
  // The bytes in gaps that are large enough to return.
  size_t spare() const { return spare_; }

 private:
  bool Grow(size_t bytes);
  bool Unmap(char* begin, size_t bytes, size_t keep);
  void JoinGap(char* begin, size_t bytes);
  void AddGap(char* begin, size_t bytes);
  void RemoveGap(char* begin, size_t bytes);

  std::map<char*, size_t> gaps_by_address_;
  std::set<std::pair<size_t, char*>> gaps_by_size_;
  size_t spare_ = 0;
};

}  // namespace paddle_ext::cpu
