// The loads and stores of one thread of a formula, at the columns that it takes at once.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/formula/plan.h"
#include "kernels/gpu/formula/value.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/shapes.h"

namespace paddle_ext::gpu {

constexpr int kFloatLanes = 4;  // neighbouring columns, which are a pack
constexpr int kPlainColumns = kFloatLanes * shapes::kFormulaPacks;

// Whether a kPlain kernel for that element suits the plan.
inline bool IsPlain(const formula::Plan& plan, Element element) {
  bool is_plain = plan.MostColumns() >= kPlainColumns;
  for (int i = 0; i < plan.count; ++i) {
    const auto [data, access, stored] = plan.operands[i].view;
    if (access == formula::Access::kAbsent) continue;
    const bool is_single = access == formula::Access::kSingle;
    const bool is_summed = access == formula::Access::kAdded || (is_single && i >= plan.inputs);
    is_plain &= !plan.is_double && (stored == element || is_summed);
    is_plain &= is_single || plan.sizes[plan.operands[i].size] % kFloatLanes == 0;
    is_plain &=
        is_single || reinterpret_cast<uintptr_t>(data) % (kFloatLanes * SizeOf(stored)) == 0;
  }
  return is_plain;
}

template <typename T, bool kPlain>
struct FormulaPlace {
  using Real = RealOf<T>;
  using Access = formula::Access;
  using View = formula::View;
  // Formulas in float64 are bound by their arithmetic, and need the registers.
  static constexpr int kLanes = sizeof(Real) == 4 ? kFloatLanes : 1;
  static constexpr int kPacks = kPlain ? shapes::kFormulaPacks : 1;
  static constexpr int kCount = kLanes * kPacks;
  using Number = Value<Real, kCount>;

  struct Input {
    View view;
    Real single;
  };

  struct Output {
    View view;
    double sum;  // of this thread's columns

    __device__ bool wanted() const { return view.access != Access::kAbsent; }
  };

  int64_t at;
  int left;  // how many columns the row has from `at` on
  int step;  // from one pack to the next
  int64_t size;

  __device__ bool Has(int lane) const { return lane / kLanes * step + (kPlain ? 0 : lane) < left; }

  __device__ __forceinline__ Number Load(const Input& input, int piece = 0) const {
    const bool has_columns =
        input.view.access != Access::kAbsent && input.view.access != Access::kSingle;
    Number value = input.single;
    if constexpr (kPlain) {
      value = Read(reinterpret_cast<const T*>(input.view.data), piece, has_columns, input.single);
    } else if (has_columns) {
      Visit(input.view, [&](const auto* data) { value = Read(data, piece); });
    }
    return value;
  }

  __device__ __forceinline__ void Store(Output& output, Number value) const {
    Store(output, 0, value);
  }
  __device__ __forceinline__ void Store(Output& output, int piece, Number value) const {
    if (output.view.access == Access::kSingle) {
      ForEachSum(value, [&](Real sum) { output.sum += sum; });
    } else if (output.view.access == Access::kAdded) {
      Real* const slot = reinterpret_cast<Real*>(output.view.data);
      Write(slot, piece, value + Read(slot, piece));
    } else if constexpr (kPlain) {
      if (output.wanted()) Write(reinterpret_cast<T*>(output.view.data), piece, value);
    } else if (output.wanted()) {
      Visit(output.view, [&](auto* data) { Write(data, piece, value); });
    }
  }

  // To compute a value again costs a GPU less than to store it.
  __device__ void Keep(int /*kept*/, Number /*value*/) const {}
  template <typename Again>
  __device__ __forceinline__ Number Kept(int /*kept*/, const Again& compute) const {
    return compute();
  }

  // Calls take(sum) for each pack in turn.
  template <typename Take>
  __device__ __forceinline__ void ForEachSum(Number value, const Take& take) const {
    for (int first = 0; first < kCount; first += kLanes) {
      Real sum = value[first];
      for (int i = first + 1; i < first + kLanes; ++i) sum += kPlain || Has(i) ? value[i] : 0;
      if (first == 0 || Has(first)) take(sum);
    }
  }

  // As on the CPU, a uniform branch decides how a tensor is stored.
  template <typename Visitor>
  __device__ __forceinline__ static void Visit(View view, const Visitor& visit) {
    if constexpr (sizeof(Real) == 4) {
      if (view.element == Element::kFloat16) return visit(reinterpret_cast<__half*>(view.data));
      if (view.element == Element::kBFloat16) {
        return visit(reinterpret_cast<__nv_bfloat16*>(view.data));
      }
    }
    visit(reinterpret_cast<Real*>(view.data));
  }

 private:
  template <typename Stored>
  struct alignas(sizeof(Stored) * kLanes) Pack : Loaded<Stored, kLanes> {};

  template <typename Stored>
  __device__ bool IsWhole(const Stored* data) const {
    return kPlain ||
           (left >= kLanes && reinterpret_cast<uintptr_t>(data) % sizeof(Pack<Stored>) == 0);
  }

  // The missing lanes of a pack repeat its first. A pack that is not read is all `filler`.
  template <typename Stored>
  __device__ __forceinline__ Number Read(const Stored* row, int piece, bool reads = true,
                                         Real filler = 0) const {
    Number value;
    for (int first = 0; first < kCount; first += kLanes) {
      std::array<Stored, kLanes> items;
      for (Stored& item : items) item = Narrow<Stored>(filler);
      auto pack = BitCast<Pack<Stored>>(items);
      if (reads && (first == 0 || Has(first))) {
        const Stored* const data = row + at + piece * size + first / kLanes * step;
        if (kPlain && shapes::kFormulaLead > 0 && Has(first + shapes::kFormulaLead * kCount)) {
          Prefetch(data + shapes::kFormulaLead * kPacks * step);
        }
        if (IsWhole(data)) {
          pack = *reinterpret_cast<const Pack<Stored>*>(data);
        } else {
          for (int i = 0; i < kLanes; ++i) items[i] = data[i < left ? i : 0];
          pack = BitCast<Pack<Stored>>(items);
        }
      }
      const auto lanes = pack.values();
      for (int i = 0; i < kLanes; ++i) value[first + i] = lanes[i];
    }
    return value;
  }

  template <typename Stored>
  __device__ __forceinline__ void Write(Stored* row, int piece, Number value) const {
    for (int first = 0; first < kCount; first += kLanes) {
      std::array<Stored, kLanes> items;
      for (int i = 0; i < kLanes; ++i) items[i] = Narrow<Stored>(value[first + i]);
      if (first > 0 && !Has(first)) continue;
      Stored* const data = row + at + piece * size + first / kLanes * step;
      if (IsWhole(data)) {
        *reinterpret_cast<Pack<Stored>*>(data) = BitCast<Pack<Stored>>(items);
      } else {
        for (int i = 0; i < kLanes; ++i) {
          if (i < left) data[i] = items[i];
        }
      }
    }
  }
};

}  // namespace paddle_ext::gpu
