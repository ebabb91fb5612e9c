// Random numbers that any thread of either device can compute in any order: each element of a
// tensor has a sequence of its own, which depends only on a key and the element's index.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "kernels/base/inline.h"

namespace paddle_ext {

// The sequence of one element. It is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with the
// element in the low half of the counter and the number of the draw in the high half.
class Draws {
 public:
  PADDLE_EXT_INLINE Draws(uint64_t key, uint64_t element) : key_(key), element_(element) {}

  PADDLE_EXT_INLINE uint64_t Integer() {
    const Block block = Next();
    return uint64_t{block.b} << 32 | block.a;
  }

  // In [0, 1).
  template <typename Real = float>
  PADDLE_EXT_INLINE Real Uniform() {
    const Block block = Next();
    return Fraction<Real>(block.a, block.b);
  }

  // With mean 0 and variance 1, by the method of Box and Muller.
  template <typename Real = float>
  PADDLE_EXT_INLINE Real Normal() {
    const Block block = Next();
    const Real radius = std::sqrt(-2 * std::log(1 - Fraction<Real>(block.a, block.b)));
    return radius * std::cos(static_cast<Real>(2 * M_PI) * Fraction<Real>(block.c, block.d));
  }

 private:
  struct Block {
    uint32_t a, b, c, d;
  };

  PADDLE_EXT_INLINE Block Next() {
    Block x{Low(element_), High(element_), drawn_++, 0};
    uint32_t key0 = Low(key_);
    uint32_t key1 = High(key_);
#ifndef __CUDACC__
#pragma GCC unroll 10  // so that the loop over the elements can be vectorised
#endif
    for (int round = 0; round < 10; ++round) {
      const uint64_t first = uint64_t{0xD2511F53} * x.a;
      const uint64_t second = uint64_t{0xCD9E8D57} * x.c;
      x = {High(second) ^ x.b ^ key0, Low(second), High(first) ^ x.d ^ key1, Low(first)};
      key0 += 0x9E3779B9;
      key1 += 0xBB67AE85;
    }
    return x;
  }

  // It has no more bits than Real holds, so it cannot round up to 1.
  template <typename Real>
  PADDLE_EXT_INLINE static Real Fraction(uint32_t high, uint32_t low) {
    static_assert(std::numeric_limits<Real>::is_iec559, "draw a float or a double");
    const Real coarse = static_cast<Real>(static_cast<int32_t>(high >> 8)) * Real{0x1p-24};
    if constexpr (sizeof(Real) == sizeof(float)) return coarse;
    return coarse + static_cast<Real>(static_cast<int32_t>(low >> 3)) * Real{0x1p-53};
  }

  PADDLE_EXT_INLINE static uint32_t Low(uint64_t word) { return static_cast<uint32_t>(word); }
  PADDLE_EXT_INLINE static uint32_t High(uint64_t word) { return Low(word >> 32); }

  uint64_t key_;
  uint64_t element_;
  uint32_t drawn_ = 0;
};

// The sequences of all elements. As an operand of ForEachElement, it gives the function a Draws.
struct Random {
  uint64_t key;

  PADDLE_EXT_INLINE Draws operator[](int64_t element) const {
    return {key, static_cast<uint64_t>(element)};
  }
};

}  // namespace paddle_ext
