// Elementary functions of vectors, accurate to a few units in the last place.
//
// They are made of arithmetic alone, so that they give the same bits on every processor, which C's library would not.
// A NaN gives a NaN, and an infinity gives the function's limit.
#pragma once
#include "vectors.h"

// Integers as wide as the values. A comparison of vectors gives these too.
using VectorBits = decltype(Vector{} < Vector{});

constexpr bool IS_FLOAT = sizeof(real) == 4;
constexpr int MANTISSA_BITS = IS_FLOAT ? 23 : 52;
constexpr int EXPONENT_BIAS = IS_FLOAT ? 127 : 1023;
constexpr double LN_2 = 0.693147180559945309417;

// Where this is defined, a few functions name their x86 instruction. GCC would spend two or more on the same bits.
#if VECTOR_BYTES <= NATIVE_BYTES && defined(__FMA__)
#define X86_INSTRUCTION(name, operands, ...)  \
  if constexpr (IS_FLOAT) {                   \
    __asm__(name "ps " operands __VA_ARGS__); \
  } else {                                    \
    __asm__(name "pd " operands __VA_ARGS__); \
  }
#endif

// Returns the values, limited to a range. A NaN among them stays, and a bound that is NaN is no bound.
INLINE Vector clamp(Vector values, Vector low, Vector high) {
#ifdef X86_INSTRUCTION
  X86_INSTRUCTION("vmax", "%1, %2, %0", : "=v"(values) : "v"(values), "v"(low))
  X86_INSTRUCTION("vmin", "%1, %2, %0", : "=v"(values) : "v"(values), "v"(high))
  return values;
#else
  values = low > values ? low : values;
  return high < values ? high : values;
#endif
}

// Returns consecutive numbers, from `first` on.
INLINE Vector number_lanes(Index first) {
  static constexpr real NUMBERS[BLOCK] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(NUMBERS) + real(first);
}

// Returns a vector of the channels from `first_channel` on, with zeros in the lanes past the last of `channels`.
INLINE Vector clear_padding(Vector values, Index first_channel, Index channels) {
  return number_lanes(first_channel - channels) < 0 ? values : Vector{};
}

INLINE Vector absolute(Vector values) {
  return Vector(VectorBits(values) & ~VectorBits(broadcast(-0.0)));
}

INLINE Vector square_root(Vector values) {
#ifdef X86_INSTRUCTION
  X86_INSTRUCTION("vsqrt", "%0, %0", : "+v"(values))
#else
  for (int i = 0; i < LANES; i++) {
    values[i] = IS_FLOAT ? __builtin_sqrtf(values[i]) : __builtin_sqrt(values[i]);
  }
#endif
  return values;
}

// Returns x to the power of `halves` / 2.
INLINE Vector raise_to_halves(Vector x, Index halves) {
  Vector power = halves % 2 ? square_root(x) : broadcast(1);
  for (Index left = halves < 0 ? -halves : halves; left > 1; left -= 2) {
    power *= x;
  }
  return halves < 0 ? 1 / power : power;
}

// Returns the polynomial of the first COUNT coefficients, of which the first is the constant term.
template <int COUNT>
INLINE Vector evaluate_polynomial(const real* coefficients, Vector x) {
  Vector sum = broadcast(coefficients[COUNT - 1]);
  UNROLLED for (int i = COUNT - 2; i >= 0; i--) {
#ifdef X86_INSTRUCTION
    X86_INSTRUCTION("vfmadd213", "%2, %1, %0", : "+v"(sum) : "v"(x), "v"(broadcast(coefficients[i])))
#else
    sum = multiply_add(sum, x, broadcast(coefficients[i]));
#endif
  }
  return sum;
}

// e^x as 2·half_power·(1 + fraction). The power is halved so that the largest one does not overflow.
struct SplitExponential {
  Vector half_power;
  Vector fraction;
};

INLINE SplitExponential split_exponential(Vector x) {
  // The Taylor series of (e^r - 1) / r.
  static constexpr real SERIES[] = {1,          1. / 2,      1. / 6,       1. / 24,       1. / 120,       1. / 720,
                                    1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600};
  // Adding this rounds a value to a whole number n, and leaves the exponent of 2^(n - 1) in the lowest bits.
  constexpr real ROUNDER = 1.5 * (Index(1) << MANTISSA_BITS) + (EXPONENT_BIAS - 1);
  constexpr real LN_2_REST = IS_FLOAT ? LN_2 - real(LN_2) : 2.3190468138462996e-17;
  x = clamp(x, broadcast((1 - EXPONENT_BIAS) * LN_2), broadcast((EXPONENT_BIAS + 1.25) * LN_2));
  Vector rounded = multiply_add(x, broadcast(1 / LN_2), broadcast(ROUNDER));
  Vector whole = rounded - ROUNDER;
  Vector rest = multiply_add(whole, broadcast(-LN_2_REST), multiply_add(whole, broadcast(-LN_2), x));
  return {Vector(VectorBits(rounded) << MANTISSA_BITS), rest * evaluate_polynomial<IS_FLOAT ? 6 : 12>(SERIES, rest)};
}

// Returns e^x. A result near or below the smallest normal number is zero.
INLINE Vector exponential(Vector x) {
  SplitExponential split = split_exponential(x);
  Vector half = multiply_add(split.half_power, split.fraction, split.half_power);
  return half + half;
}

// Returns e^x - 1, with all its digits near zero too.
INLINE Vector exponential_minus_one(Vector x) {
  SplitExponential split = split_exponential(x);
  Vector half = multiply_add(split.half_power, split.fraction, split.half_power - real(0.5));
  return half + half;
}

// Returns log(1 + x), for x from 0 to 1.
INLINE Vector logarithm_of_one_plus(Vector x) {
  // The Taylor series of atanh(s) / s, in s².
  static constexpr real SERIES[] = {1,       1. / 3,  1. / 5,  1. / 7,  1. / 9,  1. / 11, 1. / 13, 1. / 15,
                                    1. / 17, 1. / 19, 1. / 21, 1. / 23, 1. / 25, 1. / 27, 1. / 29, 1. / 31};
  Vector ratio = x / (x + 2);
  return (ratio + ratio) * evaluate_polynomial<IS_FLOAT ? 7 : 16>(SERIES, ratio * ratio);
}

INLINE Vector sigmoid(Vector x) {
  return 1 / (1 + exponential(-x));
}

INLINE Vector hyperbolic_tangent(Vector x) {
  Vector decay = exponential_minus_one(-2 * absolute(x));
  Vector magnitude = absolute(decay / (decay + 2));
  return x < 0 ? -magnitude : magnitude;
}

// The standard normal distribution at a point.
struct NormalDistribution {
  Vector density;
  Vector cumulative;  // (1 + erf(x / √2)) / 2
};

INLINE NormalDistribution evaluate_normal_distribution(Vector x) {
  // The tail beyond |x| is density·t·p(t - 1/2), with t = 4 / (4 + |x|). p is a Chebyshev interpolant.
  static constexpr real FLOAT_TAIL[] = {
      0.473304777, 0.761886126, 0.970405283, 0.935020272, 0.605866747, 0.152468801, -0.146656546, -0.133269102,
      0.0739272289};
  static constexpr real DOUBLE_TAIL[] = {
      0.47330476582712121, 0.7618854554099866, 0.97040955486773137, 0.93508192599859706, 0.60556704922418566,
      0.1512036066823259, -0.13955672256538488, -0.13081137134491782, 0.021391587536155587, 0.074146190730236945,
      -0.0012230138301491173, -0.045100567766924161, 0.0018184929454685624, 0.030355695271078016,
      -0.006275450547702473, -0.020784228903459612, 0.010061160299310227, 0.01221960427333127, -0.010080120176259795,
      -0.0042729254165006747, 0.0049985180621049392};
  constexpr int TERMS = (IS_FLOAT ? sizeof FLOAT_TAIL : sizeof DOUBLE_TAIL) / sizeof(real);
  Vector density = exponential(x * x * real(-0.5)) * real(0.398942280401432677940);
  Vector t = 4 / (4 + absolute(x));
  Vector tail = density * t * evaluate_polynomial<TERMS>(IS_FLOAT ? FLOAT_TAIL : DOUBLE_TAIL, t - real(0.5));
  return {density, x < 0 ? tail : 1 - tail};
}
