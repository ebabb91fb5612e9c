// Collectives move 128-bit words, and look inside them only to combine them.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "kernels/gpu/comm/mailbox.h"
#include "kernels/gpu/packs.cuh"

namespace paddle_ext::gpu {

using Word = uint4;
static_assert(sizeof(Word) == kWordBytes);

constexpr int64_t WordCount(int64_t bytes) { return (bytes + kWordBytes - 1) / kWordBytes; }

inline int BlocksFor(int64_t items, int most) {
  return static_cast<int>(std::clamp<int64_t>((items + kThreads - 1) / kThreads, 1, most));
}

// The grid's threads share out [0, count), the same way in every grid of the same size.
template <typename Body>
__device__ void ForEachIndex(int64_t count, const Body& body) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (int64_t i = int64_t{BlockIndex()} * kThreads + ThreadIndex(); i < count; i += stride) {
    body(i);
  }
}

// A tensor as words. It need be aligned only to its elements, and its last word may be partial.
template <typename T>
struct WordArray {
  static constexpr int kCount = kWordBytes / sizeof(T);
  using Elements = std::array<T, kCount>;

  T* data;
  int64_t size;

  constexpr int64_t words() const { return (size + kCount - 1) / kCount; }

  __device__ Word Load(int64_t word) const {
    return BitCast<Word>(LoadPack<kCount>(data + word * kCount, Left(word), IsWhole(word)));
  }
  __device__ void Store(int64_t word, Word value) const {
    StorePack(data + word * kCount, BitCast<Elements>(value), Left(word), IsWhole(word));
  }

 private:
  __device__ int Left(int64_t word) const {
    return static_cast<int>(std::min<int64_t>(size - word * kCount, int{kCount}));
  }
  __device__ bool IsWhole(int64_t word) const { return AreAligned(data) && Left(word) == kCount; }
};

// A sum of integers wraps. Their mean cannot overflow, and is rounded toward zero.
template <typename T>
struct Adder {
  using Scalar = T;
  using Total = std::conditional_t<std::is_same_v<T, int64_t>, __int128,
                                   std::conditional_t<std::is_integral_v<T>, int64_t, RealOf<T>>>;

  int divisor;

  __device__ Total Add(Total total, Total value) const { return total + value; }
  __device__ Total Finish(Total total) const {
    return divisor == 1 ? total : total / static_cast<Total>(divisor);
  }
};

// A NaN wins over any number.
template <typename T>
struct Chooser {
  using Scalar = T;
  using Total = RealOf<T>;

  bool largest;

  __device__ Total Add(Total best, Total value) const {
    // NOLINTNEXTLINE(misc-redundant-expression): it finds a NaN
    return (largest ? value > best : value < best) || value != value ? value : best;
  }
  __device__ Total Finish(Total best) const { return best; }
};

// Combines words in the order given, as the CPU does.
template <typename Operation>
class Fold {
 public:
  __device__ Fold(Operation operation, Word first) : operation_(operation) {
    const auto values = BitCast<Elements>(first);
    for (int i = 0; i < kCount; ++i) totals_[i] = Widen(values[i]);
  }

  __device__ void Add(Word word) {
    const auto values = BitCast<Elements>(word);
    for (int i = 0; i < kCount; ++i) totals_[i] = operation_.Add(totals_[i], Widen(values[i]));
  }

  __device__ Word Finish() const {
    Elements result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      result[i] = Narrow<T>(static_cast<RealOf<T>>(operation_.Finish(totals_[i])));
    }
    return BitCast<Word>(result);
  }

 private:
  using T = typename Operation::Scalar;
  using Elements = typename WordArray<T>::Elements;
  static constexpr int kCount = WordArray<T>::kCount;

  Operation operation_;
  std::array<typename Operation::Total, kCount> totals_;
};

// Calls visit(operation). The branch is the same for all threads, and one kernel for all types
// compiles several times faster than a kernel for each.
template <typename Visitor>
__device__ void VisitOperation(Element element, Reduction reduction, int ranks,
                               const Visitor& visit) {
  const auto visit_as = [&](auto zero) {
    using T = decltype(zero);
    if (reduction == Reduction::kSum || reduction == Reduction::kMean) {
      visit(Adder<T>{reduction == Reduction::kMean ? ranks : 1});
    } else {
      visit(Chooser<T>{reduction == Reduction::kMax});
    }
  };
  if (element == Element::kFloat16) return visit_as(__half{});
  if (element == Element::kBFloat16) return visit_as(__nv_bfloat16{});
  if (element == Element::kFloat32) return visit_as(float{});
  if (element == Element::kFloat64) return visit_as(double{});
  if (element == Element::kInt32) return visit_as(int32_t{});
  visit_as(int64_t{});  // bytes are refused on the host
}

}  // namespace paddle_ext::gpu
