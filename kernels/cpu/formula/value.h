// The numbers of a formula on the CPU: one register of neighbouring columns.
#pragma once

#include <type_traits>

#include "kernels/cpu/vector_math.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

template <typename Real>
struct Value {
  using Vector = std::conditional_t<sizeof(Real) == 4, Vec, Doubles>;

  struct Condition {
    decltype(Vector{} < Vector{}) lanes;

    friend Condition operator&&(Condition a, Condition b) { return {a.lanes & b.lanes}; }
    friend Condition operator||(Condition a, Condition b) { return {a.lanes | b.lanes}; }
    friend Condition operator!(Condition a) { return {~a.lanes}; }
    friend Value Where(Condition c, Value a, Value b) { return c.lanes ? a.lanes : b.lanes; }
  };

  // NOLINTBEGIN(misc-explicit-constructor): so that the code reads as the formula does
  Value(double number) : lanes(Splat<Vector>(number)) {}
  Value(Vector vector) : lanes(vector) {}
  // NOLINTEND(misc-explicit-constructor)

  friend Value operator-(Value a) { return -a.lanes; }
  friend Value operator+(Value a, Value b) { return a.lanes + b.lanes; }
  friend Value operator-(Value a, Value b) { return a.lanes - b.lanes; }
  friend Value operator*(Value a, Value b) { return a.lanes * b.lanes; }
  friend Value operator/(Value a, Value b) { return a.lanes / b.lanes; }
  friend Condition operator<(Value a, Value b) { return {a.lanes < b.lanes}; }
  friend Condition operator<=(Value a, Value b) { return {a.lanes <= b.lanes}; }
  friend Condition operator==(Value a, Value b) { return {a.lanes == b.lanes}; }
  friend Condition operator!=(Value a, Value b) { return {a.lanes != b.lanes}; }

  // NOLINTBEGIN(misc-redundant-expression): true unless NaN, which these two pass on
  friend Value Minimum(Value a, Value b) {
    return b.lanes == b.lanes ? AtMost(a.lanes, b.lanes) : b.lanes;
  }
  friend Value Maximum(Value a, Value b) {
    return b.lanes == b.lanes ? AtLeast(a.lanes, b.lanes) : b.lanes;
  }
  // NOLINTEND(misc-redundant-expression)

  friend Value Abs(Value x) { return Abs(x.lanes); }
  friend Value Sqrt(Value x) { return Sqrt(x.lanes); }
  friend Value Rsqrt(Value x) { return 1 / Sqrt(x.lanes); }
  friend Value Exp(Value x) { return Exp(x.lanes); }
  friend Value Log(Value x) { return Log(x.lanes); }
  friend Value Log1p(Value x) { return Log1p(x.lanes); }
  friend Value Tanh(Value x) { return Tanh(x.lanes); }
  friend Value Sigmoid(Value x) { return Sigmoid(x.lanes); }
  friend Value Erf(Value x) { return Erf(x.lanes); }
  friend Value Sin(Value x) { return Sin(x.lanes); }
  friend Value Cos(Value x) { return Cos(x.lanes); }
  friend Value Power(Value x, Value y) { return Pow(x.lanes, y.lanes); }

  Vector lanes;
};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
