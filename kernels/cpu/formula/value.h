// The numbers of a formula on the CPU: some registers of neighbouring columns.
//
// An exponential is a chain of operations longer than a CPU looks ahead, so a loop over single
// registers leaves most of it idle. Several registers at once give it independent work.
#pragma once

#include <type_traits>

#include "kernels/cpu/vector_math.h"

// Defines a function by an expression of its operands' registers x[i] and y[i].
#define PADDLE_EXT_BY_REGISTER(Result, declaration, expression)                     \
  friend Result declaration {                                                       \
    Result result;                                                                  \
    _Pragma("GCC unroll 4") for (int i = 0; i < kSize; ++i) result[i] = expression; \
    return result;                                                                  \
  }

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

template <typename Register, int kSize>
struct Registers {
  Register& operator[](int i) { return items[i]; }
  void Fill(Register value) {
#pragma GCC unroll 4
    for (int i = 0; i < kSize; ++i) items[i] = value;
  }

  Register items[kSize];  // NOLINT(modernize-avoid-c-arrays): std::array is shared inline code
};

template <typename Real>
using VectorOf = std::conditional_t<sizeof(Real) == 4, Vec, Doubles>;

// What is the same for a whole row has one register, and converts to any number of them.
// NOLINTBEGIN(misc-explicit-constructor): so that the code reads as the formula does
template <typename Real, int kSize = 1>
struct Value : Registers<VectorOf<Real>, kSize> {
  using Vector = VectorOf<Real>;
  using Mask = decltype(Vector{} < Vector{});

  struct Condition : Registers<Mask, kSize> {
    Condition() = default;
    Condition(Registers<Mask, 1> one) { this->Fill(one[0]); }
  };

  Value() = default;
  Value(double number) { this->Fill(Splat<Vector>(number)); }
  Value(Registers<Vector, 1> one) { this->Fill(one[0]); }
  // NOLINTEND(misc-explicit-constructor)

  PADDLE_EXT_BY_REGISTER(Condition, operator&&(Condition x, Condition y), x[i] & y[i])
  PADDLE_EXT_BY_REGISTER(Condition, operator||(Condition x, Condition y), x[i] | y[i])
  PADDLE_EXT_BY_REGISTER(Condition, operator!(Condition x), ~x[i])
  PADDLE_EXT_BY_REGISTER(Value, Where(Condition c, Value x, Value y), c[i] ? x[i] : y[i])
  PADDLE_EXT_BY_REGISTER(Value, operator-(Value x), -x[i])
  PADDLE_EXT_BY_REGISTER(Value, operator+(Value x, Value y), x[i] + y[i])
  PADDLE_EXT_BY_REGISTER(Value, operator-(Value x, Value y), x[i] - y[i])
  PADDLE_EXT_BY_REGISTER(Value, operator*(Value x, Value y), x[i] * y[i])
  PADDLE_EXT_BY_REGISTER(Value, operator/(Value x, Value y), x[i] / y[i])
  PADDLE_EXT_BY_REGISTER(Condition, operator<(Value x, Value y), x[i] < y[i])
  PADDLE_EXT_BY_REGISTER(Condition, operator<=(Value x, Value y), x[i] <= y[i])
  PADDLE_EXT_BY_REGISTER(Condition, operator==(Value x, Value y), x[i] == y[i])
  PADDLE_EXT_BY_REGISTER(Condition, operator!=(Value x, Value y), x[i] != y[i])
  // NOLINTBEGIN(misc-redundant-expression): true unless NaN, which these two pass on
  PADDLE_EXT_BY_REGISTER(Value, Minimum(Value x, Value y), y[i] == y[i] ? AtMost(x[i], y[i]) : y[i])
  PADDLE_EXT_BY_REGISTER(Value, Maximum(Value x, Value y),
                         y[i] == y[i] ? AtLeast(x[i], y[i]) : y[i])
  // NOLINTEND(misc-redundant-expression)
  PADDLE_EXT_BY_REGISTER(Value, Abs(Value x), Abs(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Sqrt(Value x), Sqrt(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Rsqrt(Value x), 1 / Sqrt(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Exp(Value x), Exp(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Log(Value x), Log(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Log1p(Value x), Log1p(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Tanh(Value x), Tanh(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Sigmoid(Value x), Sigmoid(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Erf(Value x), Erf(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Sin(Value x), Sin(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Cos(Value x), Cos(x[i]))
  PADDLE_EXT_BY_REGISTER(Value, Power(Value x, Value y), Pow(x[i], y[i]))
};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL

#undef PADDLE_EXT_BY_REGISTER
