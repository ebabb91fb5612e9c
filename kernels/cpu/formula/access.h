// Reads and writes a formula's tensors, some registers at a time.
//
// How a tensor is stored is decided by a branch at each access, which the CPU predicts. So one copy
// of a formula serves float32, both half types, any mix of them and any broadcasting.
#pragma once

#include <cstdint>

#include "kernels/base/operands.h"
#include "kernels/cpu/formula/kernel.h"
#include "kernels/cpu/formula/value.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

// kSize registers of `count` elements each, from element `at` on.
template <typename Real, int kSize>
struct Window {
  using Access = formula::Access;
  using Number = Value<Real, kSize>;
  static constexpr int kCount = sizeof(Vec) / sizeof(Real);

  int64_t at;
  int count;

  Number Read(formula::View view, Real single) const {
    if (__builtin_expect(view.access == Access::kReal, true)) return Load<Real>(view.data);
    if constexpr (sizeof(Real) == 4) {
      if (view.access == Access::kBFloat16) return Load<BFloat16>(view.data);
      if (view.access == Access::kFloat16) return Load<Float16>(view.data);
    }
    return single;
  }

  void Write(formula::View view, int64_t column, Number value) const {
    if (__builtin_expect(view.access == Access::kReal, true)) {
      Store<Real>(view.data, value);
    } else if (view.access == Access::kAdded) {
      Store<Real>(view.data, Load<Real>(view.data) + value);
    } else if (view.access == Access::kSingle) {
      // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent attribute from an alias
      typedef double Wide __attribute__((vector_size(kCount * sizeof(double)), aligned(8)));
      Each([&](int i, Cursor cursor) {
        char* lanes = view.data + (column + cursor.at - at) % kSumLanes * sizeof(double);
        *reinterpret_cast<Wide*>(lanes) += __builtin_convertvector(cursor.Present(value[i]), Wide);
      });
    } else if constexpr (sizeof(Real) == 4) {
      if (view.access == Access::kBFloat16) {
        Store<BFloat16>(view.data, value);
      } else {
        Store<Float16>(view.data, value);
      }
    }
  }

  // The ends of rows share one copy of these, which keeps a formula quick to compile.
  [[gnu::noinline]] Number ReadApart(formula::View view, Real single) const {
    return Read(view, single);
  }
  [[gnu::noinline]] void WriteApart(formula::View view, int64_t column, Number value) const {
    Write(view, column, value);
  }

  template <typename T>
  Number Load(const void* data) const {
    Number value;
    Each([&](int i, Cursor cursor) { value[i] = cursor.Load(static_cast<const T*>(data)); });
    return value;
  }

  template <typename T>
  void Store(void* data, Number value) const {
    Each([&](int i, Cursor cursor) { cursor.Store(static_cast<T*>(data), value[i]); });
  }

 private:
  template <typename Body>
  void Each(const Body& body) const {
#pragma GCC unroll 4
    for (int i = 0; i < kSize; ++i) body(i, Cursor{at + int64_t{i} * kCount, count, 0});
  }
};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
