// Large mappings, built from the pages of earlier ones.
#pragma once

#include <cstddef>
#include <vector>

namespace paddle_ext::cpu {

// The system clears every page that it hands out, which can take a sixth of a training step.
// Moving used pages to a new address costs next to nothing. Since pages serve mappings of any
// size, those that wait here add little to the peak. Not safe for several threads.
class Mappings {
 public:
  // Null if the system refuses. The contents are arbitrary.
  char* Map(size_t bytes);
  void Unmap(char* begin, size_t bytes);

 private:
  std::vector<char*> spare_pieces_;
};

}  // namespace paddle_ext::cpu
