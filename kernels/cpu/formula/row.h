// The Row that a formula's code runs on, on the CPU. Like lanes.h, it is for sources that are
// compiled once for each vector level.
//
// How a tensor is stored is decided by a branch at each access, which the CPU predicts. So one copy
// of a formula serves float32, both half types, any mix of them and any broadcasting.
#pragma once

#include <cstdint>

#include "kernels/base/operands.h"
#include "kernels/cpu/formula/kernel.h"
#include "kernels/cpu/formula/value.h"

#define PADDLE_EXT_FORMULA inline

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

template <typename Real>
class Row {
  using Access = formula::Access;
  using View = formula::View;
  using Vector = typename Value<Real>::Vector;
  static constexpr int kCount = sizeof(Vector) / sizeof(Real);
  static constexpr bool kHasHalves = sizeof(Real) == 4;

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

  // One register of columns.
  template <bool kIsFull>
  struct Place {
    int64_t at;
    int count;
    int64_t size;

    Number Load(const Input& input, int piece = 0) const {
      const Cursor cursor{at + piece * size, count, 0};
      if constexpr (!kIsFull) return ReadApart(input.view, input.single, cursor);
      return Read(input.view, input.single, cursor);
    }

    void Store(const Output& output, Number value) const { Store(output, 0, value); }
    void Store(const Output& output, int piece, Number value) const {
      const Cursor cursor{at + piece * size, count, 0};
      if (!output.wanted()) return;
      if constexpr (kIsFull) {
        Write(output.view, cursor, at, value.lanes);
      } else {
        WriteApart(output.view, cursor, at, value.lanes);
      }
    }

    Number Or(Number value, Real missing) const {
      if constexpr (kIsFull) return value;
      const Vector present = Cursor{at, count, 0}.Present(Splat<Vector>(1));
      return present != 0 ? value.lanes : Splat<Vector>(missing);
    }
  };

  // Every level adds the same columns in the same lane. The registers take turns, and LaneSum's
  // total does not depend on whose turn it is.
  class Sum {
   public:
    template <typename At>
    void Add(const At& at, Number value) {
      constexpr int64_t kRun = 2048;  // a lane's error grows with its number of terms
      if (__builtin_expect(at.at % kRun == 0 && at.at > 0, false)) {
        earlier_ += lanes_.Total();
        lanes_ = {};
      }
      lanes_.AddInTurn(at.Or(value, 0).lanes);
    }
    Number Total() const { return earlier_ + lanes_.Total(); }

   private:
    LaneSum<Real> lanes_;
    double earlier_ = 0;
  };

  class Largest {
   public:
    template <typename At>
    void Add(const At& at, Number value) {
      const Vector lanes = at.Or(value, -__builtin_inf()).lanes;
      most_ = AtLeast(most_, lanes);
      is_nan_ |= lanes != lanes;  // NOLINT(misc-redundant-expression)
    }
    Number Total() const {
      Real most = most_[0];
      for (int i = 1; i < kCount; ++i) most = most_[i] > most ? most_[i] : most;
      // Adding zero hides which of +0 and -0 came first.
      return Any(BitCast<Words>(is_nan_)) ? __builtin_nan("") : most + 0.0;
    }

   private:
    Vector most_ = Splat<Vector>(-__builtin_inf());
    decltype(Vector{} < Vector{}) is_nan_{};
  };

  explicit Row(const FormulaRow& row) : row_(row) {}

  Number Attribute(int index) const { return row_.attributes[index]; }
  Number Size(int size) const { return static_cast<double>(row_.sizes[size]); }
  Sum StartSum() const { return {}; }
  Largest StartLargest() const { return {}; }

  Input InputAt(int index) const {
    const View view = row_.inputs[index];
    return {view, view.access == Access::kSingle ? ReadSingle(view) : 0};
  }
  Output OutputAt(int index) const { return {row_.outputs[index]}; }
  // The caller adds up the lanes.
  void Finish(const Output& /*output*/) const {}

  // For a tensor with one number for each row.
  Number Load(const Input& input) const { return input.single; }
  void Store(const Output& output, Number value) const {
    if (output.wanted()) WriteApart(AsRow(output.view), {0, 1, 0}, 0, value.lanes);
  }

  template <typename Body>
  void ForEachColumn(int size, const Body& body) const {
    const int64_t stride = row_.sizes[size];
    const int64_t columns = row_.columns[size];
    int64_t at = 0;
    for (; at + kCount <= columns; at += kCount) body(Place<true>{at, kCount, stride});
    if (at < columns) body(Place<false>{at, static_cast<int>(columns - at), stride});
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
      return ReadApart(AsRow(view), 0, {0, 1, 0})[0];
    }
    return *reinterpret_cast<const Real*>(view.data);
  }

  static Vector Read(View view, Real single, Cursor cursor) {
    if (__builtin_expect(view.access == Access::kReal, true)) {
      return cursor.Load(reinterpret_cast<const Real*>(view.data));
    }
    if constexpr (kHasHalves) {
      if (view.access == Access::kBFloat16) {
        return cursor.Load(reinterpret_cast<const BFloat16*>(view.data));
      }
      if (view.access == Access::kFloat16) {
        return cursor.Load(reinterpret_cast<const Float16*>(view.data));
      }
    }
    return Splat<Vector>(single);
  }

  static void Write(View view, Cursor cursor, int64_t column, Vector value) {
    Real* reals = reinterpret_cast<Real*>(view.data);
    if (__builtin_expect(view.access == Access::kReal, true)) {
      cursor.Store(reals, value);
    } else if (view.access == Access::kAdded) {
      cursor.Store(reals, cursor.Load(reals) + value);
    } else if (view.access == Access::kSingle) {
      // NOLINTNEXTLINE(modernize-use-using): GCC drops a dependent attribute from an alias
      typedef double Wide __attribute__((vector_size(kCount * sizeof(double)), aligned(8)));
      *reinterpret_cast<Wide*>(view.data + column % kSumLanes * sizeof(double)) +=
          __builtin_convertvector(cursor.Present(value), Wide);
    } else if constexpr (kHasHalves) {
      if (view.access == Access::kBFloat16) {
        cursor.Store(reinterpret_cast<BFloat16*>(view.data), value);
      } else {
        cursor.Store(reinterpret_cast<Float16*>(view.data), value);
      }
    }
  }

  // The ends of rows share one copy, which keeps a formula quick to compile.
  [[gnu::noinline]] static Vector ReadApart(View view, Real single, Cursor cursor) {
    return Read(view, single, cursor);
  }
  [[gnu::noinline]] static void WriteApart(View view, Cursor cursor, int64_t column, Vector value) {
    Write(view, cursor, column, value);
  }

  const FormulaRow& row_;
};

template <typename Formula, typename Real>
[[gnu::flatten]] void ComputeRow(const FormulaRow& row) {
  Formula::Compute(Row<Real>(row));
}

template <typename Formula>
constexpr FormulaKernel kKernelOf{ComputeRow<Formula, float>, ComputeRow<Formula, double>};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
