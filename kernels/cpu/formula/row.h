// The Row that a formula's code runs on, on the CPU. Like lanes.h, it is for sources that are
// compiled once for each vector level.
#pragma once

#include <cstdint>

#define PADDLE_EXT_FUSED_MATH
#include "kernels/cpu/formula/access.h"

#define PADDLE_EXT_FORMULA inline

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

// How many one step takes. Each costs time to compile, which doubles and old CPUs are not worth.
#if defined(__AVX512F__)
constexpr int kFloatRegisters = 2;
#elif defined(__AVX2__) || defined(__aarch64__)
constexpr int kFloatRegisters = 4;
#else
constexpr int kFloatRegisters = 1;
#endif

template <typename Real>
class Row {
  using Access = formula::Access;
  using View = formula::View;
  using Vector = VectorOf<Real>;
  static constexpr int kCount = sizeof(Vector) / sizeof(Real);
  static constexpr int kGroup = sizeof(Real) == 4 ? kFloatRegisters : 1;

 public:
  using Number = Value<Real>;

  struct Input {
    View view;
    Real single;
  };

  struct Output {
    View view;

    bool wanted() const { return view.access != Access::kAbsent; }
  };

  // The columns of one step. At the end of a row it is a single register, which may not be full.
  template <bool kIsEnd>
  struct Place {
    static constexpr int kSize = kIsEnd ? 1 : kGroup;
    using Numbers = Value<Real, kSize>;

    int64_t column;
    int count;
    int64_t size;

    Numbers Load(const Input& input, int piece = 0) const {
      const Window<Real, kSize> window{column + piece * size, count};
      if constexpr (kIsEnd) return window.ReadApart(input.view, input.single);
      return window.Read(input.view, input.single);
    }

    void Store(const Output& output, Numbers value) const { Store(output, 0, value); }
    void Store(const Output& output, int piece, Numbers value) const {
      const Window<Real, kSize> window{column + piece * size, count};
      if (!output.wanted()) return;
      if constexpr (kIsEnd) return window.WriteApart(output.view, column, value);
      window.Write(output.view, column, value);
    }

    // A costly value goes from one pass to the next through the cache. `kept` has whole registers.
    void Keep(Real* kept, Numbers value) const {
      Window<Real, kSize>{column, kCount}.template Store<Real>(kept, value);
    }
    template <typename Again>
    Numbers Kept(const Real* kept, const Again& /*compute*/) const {
      return Window<Real, kSize>{column, kCount}.template Load<Real>(kept);
    }

    // Calls take(register), with `missing` in the lanes past the row's end.
    template <typename Take>
    void Each(Numbers value, Real missing, const Take& take) const {
      if constexpr (kIsEnd) {
        const Vector present = Cursor{column, count, 0}.Present(Splat<Vector>(1));
        value[0] = present != 0 ? value[0] : Splat<Vector>(missing);
      }
#pragma GCC unroll 4
      for (int i = 0; i < kSize; ++i) take(value[i]);
    }
  };

  // Every level adds the same columns in the same lane. The registers take turns, and LaneSum's
  // total does not depend on whose turn it is.
  class Sum {
   public:
    template <typename At>
    void Add(const At& at, typename At::Numbers value) {
      constexpr int64_t kRun = 2048;  // a lane's error grows with its number of terms
      if (__builtin_expect(at.column % kRun == 0 && at.column > 0, false)) {
        earlier_ += lanes_.Total();
        lanes_ = {};
      }
      at.Each(value, 0, [&](Vector terms) { lanes_.AddInTurn(terms); });
    }
    Number Total() const { return earlier_ + lanes_.Total(); }

   private:
    LaneSum<Real> lanes_;
    double earlier_ = 0;
  };

  class Largest {
   public:
    template <typename At>
    void Add(const At& at, typename At::Numbers value) {
      at.Each(value, -__builtin_inf(), [&](Vector terms) {
        most_ = AtLeast(most_, terms);
        is_nan_ |= terms != terms;  // NOLINT(misc-redundant-expression)
      });
    }
    Number Total() const {
      Real most = most_[0];
      for (int i = 1; i < kCount; ++i) most = most_[i] > most ? most_[i] : most;
      // Adding zero hides which of +0 and -0 came first.
      return Any(BitCast<Words>(is_nan_)) ? __builtin_nan("") : most + 0.0;
    }

   private:
    Vector most_ = Splat<Vector>(-__builtin_inf());
    typename Number::Mask is_nan_{};
  };

  explicit Row(const FormulaRow& row) : row_(row) {}

  Number Attribute(int index) const { return row_.attributes[index]; }
  Number Size(int size) const { return static_cast<double>(row_.sizes[size]); }
  Sum StartSum() const { return {}; }
  Largest StartLargest() const { return {}; }

  Real* KeptAt(int index) const { return static_cast<Real*>(row_.kept) + index * row_.kept_size; }

  Input InputAt(int index, bool is_needed = true) const {
    const View view = is_needed ? row_.inputs[index] : View{};
    return {view, view.access == Access::kSingle ? ReadSingle(view) : 0};
  }
  Output OutputAt(int index) const { return {row_.outputs[index]}; }
  // The caller adds up the lanes.
  void Finish(const Output& /*output*/) const {}

  // For a tensor with one number for each row.
  Number Load(const Input& input) const { return input.single; }
  void Store(const Output& output, Number value) const {
    if (output.wanted()) Window<Real, 1>{0, 1}.WriteApart(AsRow(output.view), 0, value);
  }

  template <typename Body>
  void ForEachColumn(int size, const Body& body) const {
    constexpr int kStep = kCount * kGroup;
    const int64_t stride = row_.sizes[size];
    const int64_t columns = row_.columns[size];
    int64_t at = 0;
    for (; at + kStep <= columns; at += kStep) body(Place<false>{at, kCount, stride});
#pragma GCC unroll 1
    for (; at < columns; at += kCount) {
      body(
          Place<true>{at, static_cast<int>(columns - at < kCount ? columns - at : kCount), stride});
    }
  }

 private:
  static View AsRow(View single) {
    single.access = single.element == Element::kFloat16    ? Access::kFloat16
                    : single.element == Element::kBFloat16 ? Access::kBFloat16
                                                           : Access::kReal;
    return single;
  }

  static Real ReadSingle(View view) {
    if (view.element == Element::kFloat16 || view.element == Element::kBFloat16) {
      return Window<Real, 1>{0, 1}.ReadApart(AsRow(view), 0)[0][0];
    }
    return *reinterpret_cast<const Real*>(view.data);
  }

  const FormulaRow& row_;
};

template <typename Formula, typename Real>
[[gnu::flatten]] void ComputeRow(const FormulaRow& row) {
  Formula::Compute(Row<Real>(row));
}

template <typename Formula>
constexpr FormulaKernel kKernelOf{ComputeRow<Formula, float>, ComputeRow<Formula, double>,
                                  Formula::kKept};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
