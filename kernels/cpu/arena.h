// Page-aligned blocks, cut to fit from large mappings.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

#include "kernels/cpu/mappings.h"

namespace paddle_ext::cpu {

// Not safe for several threads. Its mappings are never all returned, so keep it for good.
class Arena {
 public:
  static constexpr size_t kPage = 4096;
  static constexpr size_t kChunk = size_t{64} << 20;

  // Null if the system refuses.
  void* Take(size_t bytes);
  // With the size that it was taken with.
  void Give(void* block, size_t bytes);

 private:
  void AddGap(char* begin, size_t bytes);
  void RemoveGap(char* begin, size_t bytes);

  Mappings mappings_;
  std::map<char*, size_t> gaps_by_address_;
  std::set<std::pair<size_t, char*>> gaps_by_size_;
};

}  // namespace paddle_ext::cpu
