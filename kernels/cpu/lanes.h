// Sixteen floats, in as many registers as this file's vector level needs. Every level does the same
// IEEE operations on the same lanes (the build turns off fused multiply-add), so all give the same
// bits.
//
// The arithmetic is the compiler's own vector types. Intrinsics add what those lack: roots, half
// types, masked ends and stores past the caches. std::experimental::simd has no half types or such
// stores either, and xsimd and Highway have no package that pip could install with ours.
//
// Only for sources that CMake compiles once per level. They must not call inline functions that
// other files share: the linker could keep the copy that needs AVX-512.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/base/operands.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

constexpr int kLanes = 16;
constexpr int kRegisters = kLanes / kWidth;

using Vec = float __attribute__((vector_size(kWidth * sizeof(float))));

using Doubles = double __attribute__((vector_size(sizeof(Vec))));

inline Vec Sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, x);  // the unmasked form trips GCC 12's -Wuninitialized
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kWidth; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

template <typename T>
constexpr bool kIsHalf = sizeof(T) == 2;

using Words = uint32_t __attribute__((vector_size(kWidth * sizeof(uint32_t))));
using Halves = uint16_t __attribute__((vector_size(kWidth * sizeof(uint16_t))));

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

// Whether a comparison held in any lane.
template <typename Mask>
bool Any(Mask mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(BitCast<__m512i>(mask), BitCast<__m512i>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(BitCast<Vec>(mask)) != 0;
#else
  return (mask[0] | mask[1] | mask[2] | mask[3]) != 0;
#endif
}

inline Words Extend(Halves x) {
#if defined(__AVX512F__)
  return BitCast<Words>(_mm512_maskz_cvtepu16_epi32(0xFFFF, BitCast<__m256i>(x)));
#elif defined(__AVX2__)
  return BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

// Widening is exact, and narrowing rounds to nearest even. Neither relies on denormal floats, which
// the kernels flush.
inline Vec Widen(Halves x, BFloat16 /*type*/) { return BitCast<Vec>(Extend(x) << 16); }

// The nearest bfloat16, still in the upper half of each word.
inline Words RoundToUpperHalf(Vec x) {
  const auto bits = BitCast<Words>(x);
  const Words rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  // NOLINTNEXTLINE(misc-redundant-expression): true unless NaN, which rounding could turn to zero
  return (x == x ? rounded : bits | 0x400000) & 0xFFFF0000;
}

inline Halves Narrow(Vec x, BFloat16 /*type*/) {
  return __builtin_convertvector(RoundToUpperHalf(x) >> 16, Halves);
}

inline Vec Widen(Halves x, Float16 /*type*/) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, BitCast<__m256i>(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(BitCast<__m128i>(x));
#else
  const Words bits = Extend(x);
  const Words magnitude = bits & 0x7FFF;
  const Words normal = (magnitude << 13) + (112U << 23);  // 112 = 127 - 15, the change of bias
  const Words special = normal + (112U << 23);
  const auto subnormal = BitCast<Words>(BitCast<Vec>(magnitude | 0x3F000000) - 0.5F);
  const Words value = magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : special;
  return BitCast<Vec>(value | ((bits & 0x8000) << 16));
#endif
}

inline Halves Narrow(Vec x, Float16 /*type*/) {
#if defined(__AVX512F__)
  return BitCast<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return BitCast<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const auto bits = BitCast<Words>(x);
  const Words magnitude = bits & 0x7FFFFFFF;
  // Beside 0.5, a float's last bit is worth 2^-24, exactly a subnormal half's.
  const Words subnormal = BitCast<Words>(BitCast<Vec>(magnitude) + 0.5F) - 0x3F000000;
  const Words normal = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Words special = magnitude > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words value = magnitude < (113U << 23)   ? subnormal
                      : magnitude < (143U << 23) ? normal
                                                 : special;
  return __builtin_convertvector(value | ((bits >> 16) & 0x8000), Halves);
#endif
}

inline Vec Round(Vec x, BFloat16 /*type*/) { return BitCast<Vec>(RoundToUpperHalf(x)); }
inline Vec Round(Vec x, Float16 type) { return Widen(Narrow(x, type), type); }

// Half a page on. Through an integer, since the address may lie past the array.
inline const void* Ahead(const void* address) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + 2048;
  return reinterpret_cast<const void*>(ahead);  // NOLINT(performance-no-int-to-ptr)
}

// One register's worth of every array in a loop. Missing lanes at the end load as zero.
struct Cursor {
  int64_t at;
  int count;
  int slot;  // which of the kRegisters this is

  // The hardware's own prefetcher stops at every page, which costs small tensors a third. Unless
  // it is inlined first, GCC takes this for a call without effect, and drops it.
  template <typename... T>
  [[gnu::always_inline]] void Prefetch(const T*... arrays) const {
    if (slot == 0) (__builtin_prefetch(Ahead(arrays + at)), ...);
  }

  // Zero in the missing lanes.
  template <typename Vector>
  Vector Present(Vector value) const {
    constexpr int kCount = sizeof(value) / sizeof(value[0]);
    if (count == kCount) return value;
    decltype(value < Vector{}) lane{};
    for (int i = 0; i < kCount; ++i) lane[i] = i;
    return lane < count ? value : Vector{};
  }

  Doubles Load(const double* array) const {
    Doubles value{};
    __builtin_memcpy(&value, array + at, count * sizeof(double));
    return value;
  }
  void Store(double* array, Doubles value) const {
    __builtin_memcpy(array + at, &value, count * sizeof(double));
  }

  Vec Load(const float* array) const {
#if defined(__AVX512F__)
    if (count != kWidth) return _mm512_maskz_loadu_ps((1U << count) - 1, array + at);
#elif defined(__AVX2__)
    if (count != kWidth) return _mm256_maskload_ps(array + at, BitCast<__m256i>(Present(~Words{})));
#endif
    Vec value{};
    __builtin_memcpy(&value, array + at, count * sizeof(float));
    return value;
  }
  void Store(float* array, Vec value) const {
    if (count == kWidth) {
      __builtin_memcpy(array + at, &value, sizeof(value));
      return;
    }
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(array + at, (1U << count) - 1, value);
#elif defined(__AVX2__)
    _mm256_maskstore_ps(array + at, BitCast<__m256i>(Present(~Words{})), value);
#else
    __builtin_memcpy(array + at, &value, count * sizeof(float));
#endif
  }

  // Like Store, but past the caches, which saves reading the lines first. `array` must be aligned
  // to 64 bytes, and FinishStreams must follow.
  void Stream(float* array, Vec value) const {
    if (count != kWidth) {
      Store(array, value);
      return;
    }
#if defined(__AVX512F__)
    _mm512_stream_ps(array + at, value);
#elif defined(__AVX2__)
    _mm256_stream_ps(array + at, value);
#elif defined(__x86_64__)
    _mm_stream_ps(array + at, value);
#else
    Store(array, value);
#endif
  }

  template <typename Half>
  Vec Load(const Half* array) const {
    Halves value{};
    __builtin_memcpy(&value, array + at, count * sizeof(Half));
    return Widen(value, Half{});
  }
  template <typename Half>
  void Store(Half* array, Vec value) const {
    const Halves narrow = Narrow(value, Half{});
    __builtin_memcpy(array + at, &narrow, count * sizeof(Half));
  }
};

inline void FinishStreams() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

// Calls body(Cursor) over [0, size). With doubles, a register holds half as many lanes.
template <typename Real = float, typename Body>
[[gnu::always_inline]] inline void ForEachVec(int64_t size, const Body& body) {
  constexpr int kCount = sizeof(Vec) / sizeof(Real);
  constexpr int kStep = kCount * kRegisters;
  int64_t at = 0;
  for (; at + kStep <= size; at += kStep) {
#pragma GCC unroll 4
    for (int slot = 0; slot < kRegisters; ++slot) {
      body(Cursor{at + int64_t{slot} * kCount, kCount, slot});
    }
  }
#pragma GCC unroll 4
  for (int slot = 0; slot < kRegisters; ++slot, at += kCount) {
    if (at < size)
      body(Cursor{at, static_cast<int>(size - at < kCount ? size - at : kCount), slot});
  }
}

class SquareSum {
 public:
  void Add(const Cursor& cursor, Vec value) { lanes_[cursor.slot] += value * value; }
  void Add(const SquareSum& other) {
    for (int i = 0; i < kRegisters; ++i) lanes_[i] += other.lanes_[i];
  }

  double Total() const {
    double total = 0;
    for (const Vec lanes : lanes_) {
      for (int i = 0; i < kWidth; ++i) total += lanes[i];
    }
    return total;
  }

 private:
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array is shared inline code
  Vec lanes_[kRegisters] = {};
};

// A sum whose total is quick to take: each step adds the upper half of the lanes to the lower.
template <typename Real>
class LaneSum {
 public:
  using Vector = decltype(Cursor{}.Load(static_cast<const Real*>(nullptr)));

  void Add(const Cursor& cursor, Vector value) { lanes_[cursor.slot] += value; }

  // For a loop that is not unrolled: adds to the first register, which then becomes the last.
  void AddInTurn(Vector value) {
    value += lanes_[0];
#pragma GCC unroll 4
    for (int i = 1; i < kRegisters; ++i) lanes_[i - 1] = lanes_[i];
    lanes_[kRegisters - 1] = value;
  }

  Real Total() const {
    if constexpr (kRegisters == 4) {
      return Fold((lanes_[0] + lanes_[2]) + (lanes_[1] + lanes_[3]));
    } else if constexpr (kRegisters == 2) {
      return Fold(lanes_[0] + lanes_[1]);
    } else {
      return Fold(lanes_[0]);
    }
  }

 private:
  template <typename Whole>
  static Real Fold(Whole whole) {
    if constexpr (sizeof(Whole) == 2 * sizeof(Real)) {
      return whole[0] + whole[1];
    } else {
      // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent attribute from an alias
      typedef Real Half __attribute__((vector_size(sizeof(Whole) / 2)));
      Half low;
      Half high;
      __builtin_memcpy(&low, &whole, sizeof(low));
      __builtin_memcpy(&high, reinterpret_cast<const char*>(&whole) + sizeof(low), sizeof(high));
      return Fold(low + high);
    }
  }

  // NOLINTNEXTLINE(modernize-avoid-c-arrays): std::array is shared inline code
  Vector lanes_[kRegisters] = {};
};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
