// Gaussian noise under `privacy.seed: 0`. It is what `torch.randn` gives in float32, up to rounding.
#pragma once
#include "dropout.h"
#include "functions.h"

// PyTorch turns a group of uniform numbers into as many normal ones. Its first half are radii, and its second angles.
constexpr int NORMAL_GROUP = 16;
constexpr int NORMALS_PER_STRIP = 512;

// A generator's words, in stretches of any length.
class WordStream {
  MersenneTwister generator;
  unsigned words[NORMALS_PER_STRIP + 2 * NORMAL_GROUP] = {};
  Index taken = 0;
  Index drawn = 0;

 public:
  explicit WordStream(unsigned seed) : generator(seed) {}

  // Returns the next words, which are at most a strip, and are valid until the next call.
  const unsigned* take(Index count) {
    drawn -= taken;
    __builtin_memmove(words, words + taken, NORMAL_GROUP * sizeof(unsigned));
    Index filled = drawn;
    for (; filled < count; filled += MersenneTwister::WORDS) {
      const MersenneTwister::Words next = generator.draw();
      __builtin_memcpy(words + filled, &next, sizeof next);
    }
    drawn = filled;
    taken = count;
    return words;
  }
};

// Returns the natural logarithm of positive, normal numbers.
INLINE Vector logarithm_of_positive(Vector x) {
  // A mantissa between √½ and √2 keeps all the digits of a result near zero.
  const VectorBits exponent = (VectorBits(x) - VectorBits(broadcast(0.70710678))) >> MANTISSA_BITS;
  const Vector mantissa = Vector(VectorBits(x) - (exponent << MANTISSA_BITS));
  return multiply_add(__builtin_convertvector(exponent, Vector), broadcast(LN_2), logarithm_of_one_plus(mantissa - 1));
}

// Writes whole groups of normal numbers, by the transform of Box and Muller (1958).
static void transform_to_normals(const unsigned* words, Index count, real deviation, real* values) {
  static constexpr real SINE[] = {1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800, 1. / 6227020800};
  static constexpr real COSINE[] = {1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800, 1. / 479001600};
  constexpr int HALF = NORMAL_GROUP / 2;
  real first[NORMALS_PER_STRIP / 2] = {};
  real second[NORMALS_PER_STRIP / 2] = {};
  for (Index pair = 0; pair < count / 2; pair += HALF) {
    NOT_UNROLLED for (int i = 0; i < HALF; i++) {
      first[pair + i] = int(words[2 * pair + i] & 0xffffff) * real(0x1p-24);
      second[pair + i] = int(words[2 * pair + HALF + i] & 0xffffff) * real(0x1p-24);
    }
  }
  for (Index pair = 0; pair < count / 2; pair += LANES) {
    const Vector radius = square_root(-2 * logarithm_of_positive(1 - load(first + pair))) * deviation;
    // This is half of the angle less π/2, which is small enough for the Taylor series.
    const Vector reduced = (load(second + pair) - real(0.5)) * real(3.14159265358979323846);
    const Vector sine = reduced * evaluate_polynomial<7>(SINE, reduced * reduced);
    const Vector cosine = evaluate_polynomial<7>(COSINE, reduced * reduced);
    store(first + pair, radius * ((sine - cosine) * (sine + cosine)));
    store(second + pair, radius * (-2 * sine * cosine));
  }
  for (Index pair = 0; pair < count / 2; pair += HALF) {
    __builtin_memcpy(values + 2 * pair, first + pair, HALF * sizeof(real));
    __builtin_memcpy(values + 2 * pair + HALF, second + pair, HALF * sizeof(real));
  }
}

struct DrawTorchNoiseArguments {
  real* values;
  Index size;  // at least NORMAL_GROUP
  const double* deviation;
  Index* seed;   // of a stream to begin, or -1 to go on
  void* stream;  // 8 KiB, in which a `WordStream` is kept from call to call
};

// Fills `values` with normal numbers.
KERNEL(draw_torch_noise, DrawTorchNoiseArguments) {
  static_assert(sizeof(WordStream) <= 8192);
  WordStream stream(*args.seed);
  if (*args.seed < 0) {
    __builtin_memcpy(&stream, args.stream, sizeof stream);
  }
  const Index rest = args.size % NORMAL_GROUP;
  for (Index start = 0; start < args.size - rest; start += NORMALS_PER_STRIP) {
    const Index count = min(NORMALS_PER_STRIP, args.size - rest - start);
    transform_to_normals(stream.take(count), count, *args.deviation, args.values + start);
  }
  if (rest) {  // PyTorch discards these words, and draws the last group anew.
    stream.take(rest);
    real* last_group = args.values + args.size - NORMAL_GROUP;
    transform_to_normals(stream.take(NORMAL_GROUP), NORMAL_GROUP, *args.deviation, last_group);
  }
  __builtin_memcpy(args.stream, &stream, sizeof stream);
  *args.seed = -1;
}
