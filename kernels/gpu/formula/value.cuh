// The numbers of a formula on the GPU: the columns that a thread takes at once.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cmath>

// Defines a function of Values, by an expression of their lanes x[i] and y[i].
#define PADDLE_EXT_BY_LANE(Result, declaration, expression)  \
  friend __device__ __forceinline__ Result declaration {     \
    Result result;                                           \
    for (int i = 0; i < kCount; ++i) result[i] = expression; \
    return result;                                           \
  }

namespace paddle_ext::gpu {

// Within 2 ulps, without the branch of a true quotient. It gives 0 in place of a denormal result.
__device__ inline float Reciprocal(float x) { return __fdividef(1, x); }
__device__ inline double Reciprocal(double x) { return 1 / x; }

template <typename Real, int kCount>
struct Value {
  struct Condition : std::array<bool, kCount> {
    PADDLE_EXT_BY_LANE(Condition, operator&&(Condition x, Condition y), x[i] && y[i])
    PADDLE_EXT_BY_LANE(Condition, operator||(Condition x, Condition y), x[i] || y[i])
    PADDLE_EXT_BY_LANE(Condition, operator!(Condition x), !x[i])
    PADDLE_EXT_BY_LANE(Value, Where(Condition c, Value x, Value y), c[i] ? x[i] : y[i])
  };

  Value() = default;
  // NOLINTNEXTLINE(misc-explicit-constructor): so that the code reads as the formula does
  __device__ Value(double number) {
    for (Real& lane : lanes) lane = static_cast<Real>(number);
  }

  __device__ Real& operator[](int i) { return lanes[i]; }

  PADDLE_EXT_BY_LANE(Value, operator-(Value x), -x[i])
  PADDLE_EXT_BY_LANE(Value, operator+(Value x, Value y), x[i] + y[i])
  PADDLE_EXT_BY_LANE(Value, operator-(Value x, Value y), x[i] - y[i])
  PADDLE_EXT_BY_LANE(Value, operator*(Value x, Value y), x[i] * y[i])
  PADDLE_EXT_BY_LANE(Value, operator/(Value x, Value y), x[i] / y[i])
  PADDLE_EXT_BY_LANE(Condition, operator<(Value x, Value y), x[i] < y[i])
  PADDLE_EXT_BY_LANE(Condition, operator<=(Value x, Value y), x[i] <= y[i])
  PADDLE_EXT_BY_LANE(Condition, operator==(Value x, Value y), x[i] == y[i])
  PADDLE_EXT_BY_LANE(Condition, operator!=(Value x, Value y), x[i] != y[i])
  PADDLE_EXT_BY_LANE(Value, Minimum(Value x, Value y), y[i] < x[i] || isnan(y[i]) ? y[i] : x[i])
  PADDLE_EXT_BY_LANE(Value, Maximum(Value x, Value y), y[i] > x[i] || isnan(y[i]) ? y[i] : x[i])
  PADDLE_EXT_BY_LANE(Value, Abs(Value x), std::abs(x[i]))
  PADDLE_EXT_BY_LANE(Value, Sqrt(Value x), std::sqrt(x[i]))
  PADDLE_EXT_BY_LANE(Value, Rsqrt(Value x), 1 / std::sqrt(x[i]))
  PADDLE_EXT_BY_LANE(Value, Exp(Value x), std::exp(x[i]))
  PADDLE_EXT_BY_LANE(Value, Log(Value x), std::log(x[i]))
  PADDLE_EXT_BY_LANE(Value, Log1p(Value x), std::log1p(x[i]))
  PADDLE_EXT_BY_LANE(Value, Tanh(Value x), std::tanh(x[i]))
  PADDLE_EXT_BY_LANE(Value, Sigmoid(Value x), Reciprocal(1 + std::exp(-x[i])))
  PADDLE_EXT_BY_LANE(Value, Erf(Value x), std::erf(x[i]))
  PADDLE_EXT_BY_LANE(Value, Sin(Value x), std::sin(x[i]))
  PADDLE_EXT_BY_LANE(Value, Cos(Value x), std::cos(x[i]))
  PADDLE_EXT_BY_LANE(Value, Power(Value x, Value y), std::pow(x[i], y[i]))

  // A constant's reciprocal is taken by the compiler, unless float cannot hold it.
  friend __device__ __forceinline__ Value operator/(Value x, double y) {
    return sizeof(Real) == 4 && 1e-30 < y && y < 1e30 ? x * (1 / y) : x / Value(y);
  }

  std::array<Real, kCount> lanes;
};

}  // namespace paddle_ext::gpu

#undef PADDLE_EXT_BY_LANE
