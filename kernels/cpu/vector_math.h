// Elementary functions of the vectors of lanes.h, Vec and Doubles. They give the same bits at every
// vector level, and treat NaN, infinities, zeros and denormals as C's do. docs/internals/kernels.md
// states their errors, and why they are no library's.
//
// A source that defines PADDLE_EXT_FUSED_MATH gets faster ones for floats, with fused multiply-add.
// Their last bits differ on a CPU that lacks it, and the library must not mix the two kinds.
//
// The polynomials for floats are minimax fits, and those for doubles are Taylor's.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cpu/lanes.h"

#define PADDLE_EXT_OF_VECTORS                                           \
  template <typename V, typename Real = std::decay_t<decltype(V{}[0])>> \
  [[gnu::always_inline]] inline

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {

template <typename Real>
struct Format;

template <>
struct Format<float> {
  using Bits = Words;
  static constexpr int kMantissa = 23;
  static constexpr uint32_t kBias = 127;
  static constexpr uint32_t kRootOfHalf = 0x3F3504F3;
  static constexpr float kFirstInteger = 0x1p23F;  // from which on all are
  static constexpr float kLeastNormal = 0x1p-126F;
  static constexpr float kExpRange = 170;  // far past overflow, but within two factors' reach
  // ln 2. The first part has so few bits that its product with an exponent is exact.
  static constexpr float kLn2 = 0.693359375F;
  static constexpr float kLn2Rest = -2.12194440e-4F;
};

template <>
struct Format<double> {
  using Bits = uint64_t __attribute__((vector_size(sizeof(Doubles))));
  static constexpr int kMantissa = 52;
  static constexpr uint64_t kBias = 1023;
  static constexpr uint64_t kRootOfHalf = 0x3FE6A09E667F3BCD;
  static constexpr double kFirstInteger = 0x1p52;
  static constexpr double kLeastNormal = 0x1p-1022;
  static constexpr double kExpRange = 1400;
  static constexpr double kLn2 = 0x1.62e42feep-1;
  static constexpr double kLn2Rest = 0x1.a39ef35793c76p-33;
};

// Subtracting zero keeps the sign of a zero, which adding it would not.
template <typename V, typename Number>
[[gnu::always_inline]] inline V Splat(Number value) {
  return static_cast<std::decay_t<decltype(V{}[0])>>(value) - V{};
}

PADDLE_EXT_OF_VECTORS V Abs(V x) {
  using Bits = typename Format<Real>::Bits;
  return BitCast<V>(BitCast<Bits>(x) & ~BitCast<Bits>(Splat<V>(-0.0)));
}

// `magnitude`, which must not be negative, with the sign of `sign`.
PADDLE_EXT_OF_VECTORS V WithSign(V magnitude, V sign) {
  using Bits = typename Format<Real>::Bits;
  return BitCast<V>(BitCast<Bits>(magnitude) |
                    (BitCast<Bits>(sign) & BitCast<Bits>(Splat<V>(-0.0))));
}

// These two leave a NaN in `x` as it is.
PADDLE_EXT_OF_VECTORS V AtMost(V x, V limit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Real) == 4) return _mm256_min_ps(limit, x);
#endif
  return limit < x ? limit : x;
}

PADDLE_EXT_OF_VECTORS V AtLeast(V x, V limit) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof(Real) == 4) return _mm256_max_ps(limit, x);
#endif
  return limit > x ? limit : x;
}

// a * b + c. Each of the last two may be a scalar.
template <typename V, typename B, typename C>
[[gnu::always_inline]] inline V MultiplyAdd(V a, B b, C c) {
#ifdef PADDLE_EXT_FUSED_MATH
  [[maybe_unused]] const V factor = b - V{};
  [[maybe_unused]] const V term = c - V{};
  if constexpr (std::is_same_v<V, Vec>) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, factor, term);
#elif defined(__FMA__)
    return _mm256_fmadd_ps(a, factor, term);
#elif defined(__aarch64__)
    return vfmaq_f32(term, a, factor);
#endif
  }
#endif
  return a * b + c;
}

// c0 + c1 x + c2 x^2 + ..., two terms at a time, which halves the chain of dependent operations.
template <typename V, typename Real, typename... Rest>
[[gnu::always_inline]] inline V Polynomial(V x, Real c0, Real c1, Rest... rest) {
  const V low = MultiplyAdd(x, c1, c0);
  if constexpr (sizeof...(rest) == 0) {
    return low;
  } else if constexpr (sizeof...(rest) == 1) {
    return MultiplyAdd(x * x, rest..., low);
  } else {
    return MultiplyAdd(x * x, Polynomial(x, rest...), low);
  }
}

// e^x as 2^n (1 + fraction).
template <typename V, typename Real = std::decay_t<decltype(V{}[0])>>
struct Exponential {
  using F = Format<Real>;
  using Bits = typename F::Bits;

  // Of x - excess, where `excess` is below the last bit of x, and |x| <= kExpRange.
  [[gnu::always_inline]] explicit Exponential(V x, V excess = V{}) {
    constexpr Real kRounder = F::kFirstInteger * 3 / 2;  // adding it leaves n in the last bits
    const V shifted = MultiplyAdd(x, static_cast<Real>(1.4426950408889634), kRounder);
    const V whole = shifted - kRounder;
    const V r = MultiplyAdd(whole, -F::kLn2Rest, MultiplyAdd(whole, -F::kLn2, x) - excess);
    n = BitCast<Bits>(shifted);
    V series;
    if constexpr (sizeof(Real) == 4) {
      series = Polynomial(r, 0.49999997F, 0.16666546F, 0.041667435F, 0.008366259F, 0.0013870646F);
    } else {
      series =
          Polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                     1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
    }
    fraction = MultiplyAdd(r * r, series, r);
  }

  [[gnu::always_inline]] static V PowerOfTwo(Bits exponent) {
    return BitCast<V>((exponent + F::kBias) << F::kMantissa);
  }

  // With two factors, it overflows and underflows as it should.
  [[gnu::always_inline]] V Value() const {
    const Bits half = n >> 1;
    return (1 + fraction) * PowerOfTwo(half) * PowerOfTwo(n - half);
  }

  // These two only while 2^n is a normal number, or for the first of them the next power.
  [[gnu::always_inline]] V Plus(Real term) const {
    return MultiplyAdd(1 + fraction, PowerOfTwo(n), term);
  }
  [[gnu::always_inline]] V LessOne() const {
    return MultiplyAdd(fraction, PowerOfTwo(n), PowerOfTwo(n) - 1);
  }

  Bits n;
  V fraction;
};

PADDLE_EXT_OF_VECTORS V Exp(V x) {
  const V range = Splat<V>(Format<Real>::kExpRange);
  return Exponential<V>(AtLeast(AtMost(x, range), -range)).Value();
}

// A result that would be denormal may be zero.
PADDLE_EXT_OF_VECTORS V Sigmoid(V x) {
  const V overflowing = Splat<V>((Format<Real>::kBias + 1) * Format<Real>::kLn2);
  return 1 / Exponential<V>(AtLeast(AtMost(-x, overflowing), Splat<V>(-80))).Plus(1);
}

PADDLE_EXT_OF_VECTORS V Tanh(V x) {
  const V grown = Exponential<V>(2 * AtMost(Abs(x), Splat<V>(20))).LessOne();
  return WithSign(grown / (grown + 2), x);
}

// A positive, finite x as 2^exponent (1 + fraction), with the last factor within sqrt(2) of 1.
template <typename V, typename Real = std::decay_t<decltype(V{}[0])>>
struct Factors {
  [[gnu::always_inline]] explicit Factors(V x) {
    using F = Format<Real>;
    using Bits = typename F::Bits;
    const auto is_denormal = x < F::kLeastNormal;
    const Bits bits = BitCast<Bits>(is_denormal ? x * F::kFirstInteger : x) +
                      ((F::kBias << F::kMantissa) - F::kRootOfHalf);
    const Bits biased = bits >> F::kMantissa;
    const V offset = Splat<V>(F::kFirstInteger + F::kBias);
    exponent = BitCast<V>(biased | BitCast<Bits>(Splat<V>(F::kFirstInteger))) -
               (is_denormal ? offset + F::kMantissa : offset);
    fraction = BitCast<V>(bits - (biased << F::kMantissa) + F::kRootOfHalf) - 1;
  }

  V exponent;
  V fraction;
};

// `usual` where x is positive and finite, and otherwise what its logarithm is.
PADDLE_EXT_OF_VECTORS V WithEdgesOfLog(V x, V usual) {
  const V infinity = Splat<V>(__builtin_inf());
  return x > 0 ? (x < infinity ? usual : x) : (x == 0 ? -infinity : Splat<V>(__builtin_nan("")));
}

// log(x) + rest, for a small rest. log(1 + f) is 2 atanh(s), where s = f / (2 + f).
PADDLE_EXT_OF_VECTORS V LogPlus(V x, V rest) {
  const Factors<V> factors(x);
  const V f = factors.fraction;
  const V s = f / (2 + f);
  const V z = s * s;
  V series;
  if constexpr (sizeof(Real) == 4) {
    series = z * Polynomial(z, 0.66666776F, 0.39977583F, 0.29870808F);
  } else {
    series = z * Polynomial(z, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15, 2. / 17,
                            2. / 19, 2. / 21);
  }
  const V half_square = f * f / 2;
  const V small = s * (half_square + series) + (factors.exponent * Format<Real>::kLn2Rest + rest);
  return WithEdgesOfLog(x, factors.exponent * Format<Real>::kLn2 + (f - (half_square - small)));
}

PADDLE_EXT_OF_VECTORS V Log(V x) { return LogPlus(x, V{}); }

PADDLE_EXT_OF_VECTORS V Log1p(V x) {
  const V sum = 1 + x;
  return sum == 1 ? x : LogPlus(sum, (x - (sum - 1)) / sum);
}

[[gnu::always_inline]] inline Vec Erf(Vec x) {
  const Vec size = AtMost(Abs(x), Splat<Vec>(4));
  const Vec series = Polynomial(size * size, 0.12837917F, -0.37612626F, 0.11283579F, -0.026853347F,
                                0.005187162F, -0.0007997853F, 7.806903e-05F);
  const Vec near = MultiplyAdd(size, series, size);
  const Exponential<Vec> complement(Polynomial(size - 1, -1.8496056F, -2.638963F, -0.84316605F,
                                               -0.041306876F, 0.009569956F, -0.0016041225F,
                                               0.00013335535F));
  const Vec far = -complement.Plus(-1);
  return WithSign(size < 1 ? near : far, x);
}

// A Vec's lanes as doubles, in two registers. Never an argument: no register could pass it.
using WideVec = double __attribute__((vector_size(2 * sizeof(Vec))));

// sin(x + quarters * pi / 2)
[[gnu::always_inline]] inline Vec TurnedSin(Vec x, uint32_t quarters) {
  constexpr float kRounder = 0x1.8p23F;
  const Vec shifted = x * 0.63661977F + kRounder;
  const WideVec turns = __builtin_convertvector(shifted - kRounder, WideVec);
  const WideVec rest = (__builtin_convertvector(x, WideVec) - turns * 0x1.921fb544p0) -
                       turns * 0x1.0b4611a626331p-34;
  const Vec r = __builtin_convertvector(rest, Vec);
  const Vec z = r * r;
  const Vec sine = r * (1 + z * Polynomial(z, -0.16666655F, 0.008332191F, -0.00019518619F));
  const Vec cosine =
      1 - z * (0.5F - z * Polynomial(z, 0.041666646F, -0.0013887301F, 2.4430661e-05F));
  const Words quadrant = BitCast<Words>(shifted) + quarters;
  Vec value =
      BitCast<Vec>(BitCast<Words>((quadrant & 1) == 0 ? sine : cosine) ^ ((quadrant & 2) << 30));
  // Beyond this, a float picks the quadrant too roughly.
  if (const auto is_large = Abs(x) > 0x1p17F; __builtin_expect(Any(is_large), false)) {
#pragma GCC unroll 1
    for (int i = 0; i < kWidth; ++i) {
      if (!is_large[i]) continue;
      value[i] = static_cast<float>(quarters == 0 ? __builtin_sin(x[i]) : __builtin_cos(x[i]));
    }
  }
  return value;
}

[[gnu::always_inline]] inline Vec Sin(Vec x) { return TurnedSin(x, 0); }
[[gnu::always_inline]] inline Vec Cos(Vec x) { return TurnedSin(x, 1); }

// y log|x| is taken in doubles, as its absolute error is the result's relative one.
[[gnu::always_inline]] inline Vec Pow(Vec x, Vec y) {
  const Vec size = Abs(x);
  const Vec infinity = Splat<Vec>(__builtin_inf());
  const Factors<Vec> factors(size);
  const WideVec f = __builtin_convertvector(factors.fraction, WideVec);
  const WideVec s = f / (2 + f);
  const WideVec z = s * s;
  const WideVec series = 2. / 3 + z * (2. / 5 + z * (2. / 7 + z * (2. / 9 + z * (2. / 11))));
  const Vec exponent = WithEdgesOfLog(size, factors.exponent);
  const WideVec product =
      (__builtin_convertvector(exponent, WideVec) * 0.6931471805599453 + s * (2 + z * series)) *
      __builtin_convertvector(y, WideVec);
  const Vec rounded = __builtin_convertvector(product, Vec);
  const Vec excess =
      __builtin_convertvector(__builtin_convertvector(rounded, WideVec) - product, Vec);
  const Vec range = Splat<Vec>(Format<float>::kExpRange);
  const Vec power = Exponential<Vec>(AtLeast(AtMost(rounded, range), -range),
                                     Abs(rounded) < range ? excess : Vec{})
                        .Value();

  const auto is_integer = [](Vec v) { return (v >= 0x1p23F) | ((v + 0x1p23F) - 0x1p23F == v); };
  const auto is_whole = is_integer(Abs(y));
  const Vec magnitude = (size == 1) & ((x == 1) | (Abs(y) <= infinity)) ? Splat<Vec>(1) : power;
  const Vec value = is_whole & ~is_integer(Abs(y) / 2) ? WithSign(magnitude, x) : magnitude;
  const auto is_complex = (x < 0) & (size < infinity) & ~is_whole;
  return y == 0 ? Splat<Vec>(1) : is_complex ? Splat<Vec>(__builtin_nan("")) : value;
}

// For doubles, the C library computes these one lane at a time.
template <typename Function>
Doubles EachLane(Doubles x, const Function& function) {
  for (int i = 0; i < kWidth / 2; ++i) x[i] = function(x[i], i);
  return x;
}

inline Doubles Sqrt(Doubles x) {
  return EachLane(x, [](double lane, int /*i*/) { return __builtin_sqrt(lane); });
}
inline Doubles Erf(Doubles x) {
  return EachLane(x, [](double lane, int /*i*/) { return __builtin_erf(lane); });
}
inline Doubles Sin(Doubles x) {
  return EachLane(x, [](double lane, int /*i*/) { return __builtin_sin(lane); });
}
inline Doubles Cos(Doubles x) {
  return EachLane(x, [](double lane, int /*i*/) { return __builtin_cos(lane); });
}
inline Doubles Pow(Doubles x, Doubles y) {
  return EachLane(x, [y](double lane, int i) { return __builtin_pow(lane, y[i]); });
}

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL

#undef PADDLE_EXT_OF_VECTORS
