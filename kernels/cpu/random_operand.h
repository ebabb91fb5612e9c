// Lets the CPU's ForEachElement take a Random.
#pragma once

#include "kernels/base/random.h"
#include "kernels/cpu/chunks.h"

namespace paddle_ext::cpu {

template <>
class Chunk<Random> {
 public:
  Chunk(const Loops& /*loops*/, Random random, int64_t at, int /*count*/)
      : random_(random), at_(at) {}

  PADDLE_EXT_INLINE Draws operator[](int i) const { return random_[at_ + i]; }
  void Finish() {}

 private:
  Random random_;
  int64_t at_;
};

}  // namespace paddle_ext::cpu
