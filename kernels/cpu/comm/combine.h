// The inner loops of the collectives. Like lanes.h, only for sources compiled once per level.
#pragma once

#include <type_traits>

#include "kernels/cpu/lanes.h"
#include "kernels/cpu/loops.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

// How one register of elements is read and written. Floats and half types are combined as floats.
template <typename T>
struct AsFloats {
  using Register = Vec;
  static constexpr int kCount = kWidth;
  static Vec Load(const void* array, int64_t at, int count) {
    return Cursor{at, count, 0}.Load(static_cast<const T*>(array));
  }
  static void Store(void* array, int64_t at, int count, Vec value) {
    Cursor{at, count, 0}.Store(static_cast<T*>(array), value);
  }
};

template <typename T>
struct AsIs {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias of a dependent type
  typedef T Register __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kCount = sizeof(Vec) / sizeof(T);
  static Register Load(const void* array, int64_t at, int count) {
    Register value{};
    __builtin_memcpy(&value, static_cast<const T*>(array) + at, count * sizeof(T));
    return value;
  }
  static void Store(void* array, int64_t at, int count, Register value) {
    __builtin_memcpy(static_cast<T*>(array) + at, &value, count * sizeof(T));
  }
};

template <typename Access, typename Pair, typename Last>
[[gnu::flatten, gnu::noinline]] void Fold(Combination job, const Pair& pair, const Last& last) {
  const auto step = [&](int64_t at, int count) {
    auto value = Access::Load(job.sources[0], at, count);
    for (int i = 1; i < job.count; ++i)
      value = pair(value, Access::Load(job.sources[i], at, count));
    value = last(value);
    Access::Store(job.output.data, at, count, value);
    if (job.copy != nullptr) Access::Store(job.copy, at, count, value);
  };
  int64_t at = 0;
  for (; at + Access::kCount <= job.output.size; at += Access::kCount) step(at, Access::kCount);
  if (at < job.output.size) step(at, static_cast<int>(job.output.size - at));
}

// A NaN wins over any number.
template <typename Access>
void Extreme(Combination job) {
  const auto same = [](auto x) { return x; };
  // NOLINTBEGIN(misc-redundant-expression): b != b finds a NaN
  if (job.reduction == Reduction::kMax) {
    Fold<Access>(job, [](auto a, auto b) { return ((b > a) | (b != b)) ? b : a; }, same);
  } else {
    Fold<Access>(job, [](auto a, auto b) { return ((b < a) | (b != b)) ? b : a; }, same);
  }
  // NOLINTEND(misc-redundant-expression)
}

template <typename Access>
void Sum(Combination job) {
  Fold<Access>(job, [](auto a, auto b) { return a + b; }, [](auto x) { return x; });
}

template <typename Access, typename Scalar>
void CombineFloats(Combination job) {
  const auto add = [](auto a, auto b) { return a + b; };
  const auto ranks = static_cast<Scalar>(job.ranks);
  if (job.reduction == Reduction::kSum) {
    Sum<Access>(job);
  } else if (job.reduction != Reduction::kMean) {
    Extreme<Access>(job);
  } else if ((job.ranks & (job.ranks - 1)) == 0) {  // the same bits as dividing, and faster
    Fold<Access>(job, add, [share = 1 / ranks](auto x) { return x * share; });
  } else {
    Fold<Access>(job, add, [ranks](auto x) { return x / ranks; });
  }
}

// A sum wraps. A mean cannot overflow, and is rounded toward zero.
template <typename T, typename Unsigned, typename Wide>
void CombineIntegers(Combination job) {
  if (job.reduction == Reduction::kSum) {
    Sum<AsIs<Unsigned>>(job);
  } else if (job.reduction != Reduction::kMean) {
    Extreme<AsIs<T>>(job);
  } else {
    for (int64_t at = 0; at < job.output.size; ++at) {
      Wide sum = 0;
      for (int i = 0; i < job.count; ++i) sum += AsIs<T>::Load(job.sources[i], at, 1)[0];
      const typename AsIs<T>::Register mean{static_cast<T>(sum / job.ranks)};
      AsIs<T>::Store(job.output.data, at, 1, mean);
      if (job.copy != nullptr) AsIs<T>::Store(job.copy, at, 1, mean);
    }
  }
}

inline void Combine(Combination job) {
  if (job.output.element == Element::kFloat64) {
    CombineFloats<AsIs<double>, double>(job);
  } else if (job.output.element == Element::kInt32) {
    CombineIntegers<int32_t, uint32_t, int64_t>(job);
  } else if (job.output.element == Element::kInt64) {
    CombineIntegers<int64_t, uint64_t, __int128>(job);
  } else {
    VisitFloats(job.output, [&](auto* values) {
      CombineFloats<AsFloats<std::remove_pointer_t<decltype(values)>>, float>(job);
    });
  }
}

[[gnu::flatten]] inline void Stream(void* to, const void* from, int64_t bytes) {
  constexpr int64_t kLine = 64;
  const auto to_next_line = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine);
  int64_t at = to_next_line < bytes ? to_next_line : bytes;
  __builtin_memcpy(to, from, at);
  for (; at + int64_t{sizeof(Vec)} <= bytes; at += sizeof(Vec)) {
    Vec value;
    __builtin_memcpy(&value, static_cast<const char*>(from) + at, sizeof(Vec));
    Cursor{0, kWidth, 0}.Stream(reinterpret_cast<float*>(static_cast<char*>(to) + at), value);
  }
  __builtin_memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, bytes - at);
  FinishStreams();
}

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
