// Gaussian noise, which is the very noise that NumPy's `Generator.standard_normal` gives on the other execution paths.
#pragma once
#include "kernel.h"

using Word = __UINT64_TYPE__;
using DoubleWord = unsigned __int128;

// The state of NumPy's `PCG64DXSM` (O'Neill 2014). A step multiplies the number by MULTIPLIER, and adds the increment.
struct PcgState {
  Word low;
  Word high;
  Word increment_low;
  Word increment_high;
};

// That generator's words, a buffer at a time. Each lane makes every STREAMS-th of them.
class Pcg {
  typedef Word Words __attribute__((vector_size(VECTOR_BYTES)));
  static constexpr int WORDS = VECTOR_BYTES / sizeof(Word);
  static constexpr int STREAMS = 2 * WORDS;
  static constexpr Word MULTIPLIER = 0xda942042e4dd58b5;
  static constexpr Word HALF = 0xffffffff;

  Words lows[STREAMS / WORDS];
  Words highs[STREAMS / WORDS];
  DoubleWord increment;
  DoubleWord buffer_start;  // the number that gave the buffer's first word
  // These two take STREAMS steps at once.
  DoubleWord jump_multiplier = 1;
  DoubleWord jump_increment = 0;

 public:
  static constexpr int SIZE = 256;
  Word buffer[SIZE];

  explicit Pcg(const PcgState& state) : increment(DoubleWord(state.increment_high) << 64 | state.increment_low) {
    DoubleWord number = DoubleWord(state.high) << 64 | state.low;
    for (int stream = 0; stream < STREAMS; stream++) {
      lows[stream / WORDS][stream % WORDS] = number;
      highs[stream / WORDS][stream % WORDS] = number >> 64;
      number = number * MULTIPLIER + increment;
      jump_multiplier *= MULTIPLIER;
      jump_increment = jump_increment * MULTIPLIER + increment;
    }
    refill();
  }

  NOT_INLINED void refill() {
    buffer_start = DoubleWord(highs[0][0]) << 64 | lows[0][0];
    const Word factor_low = jump_multiplier;
    const Word factor_high = jump_multiplier >> 64;
    const Word addend_low = jump_increment;
    const Word addend_high = jump_increment >> 64;
    Words low[] = {lows[0], lows[1]};
    Words high[] = {highs[0], highs[1]};
    for (int start = 0; start < SIZE; start += STREAMS) {
      UNROLLED for (int i = 0; i < STREAMS / WORDS; i++) {
        Words words = (high[i] ^ high[i] >> 32) * MULTIPLIER;
        words = (words ^ words >> 48) * (low[i] | 1);
        __builtin_memcpy(buffer + start + i * WORDS, &words, sizeof words);
        // Vectors have no product of 128 bits, so that of the low words is put together from their halves.
        const Words first = (low[i] & HALF) * (factor_low & HALF) + (addend_low & HALF);
        const Words second = (low[i] & HALF) * (factor_low >> 32) + (addend_low >> 32) + (first >> 32);
        const Words third = (low[i] >> 32) * (factor_low & HALF) + (second & HALF);
        const Words carried = (low[i] >> 32) * (factor_low >> 32) + (second >> 32) + (third >> 32);
        high[i] = high[i] * factor_low + low[i] * factor_high + addend_high + carried;
        low[i] = third << 32 | (first & HALF);
      }
    }
    __builtin_memcpy(lows, low, sizeof lows);
    __builtin_memcpy(highs, high, sizeof highs);
  }

  // Writes the state from which the buffer's word at `position` comes next.
  void save(Index position, PcgState& state) const {
    DoubleWord number = buffer_start;
    for (Index i = 0; i < position; i++) {
      number = number * MULTIPLIER + increment;
    }
    state.low = number;
    state.high = number >> 64;
  }
};

// The strips of equal area that cover the density (Marsaglia and Tsang 2000). noise.py works them out.
//
// From its lowest bit up, a word has 8 bits for the strip, 1 for the sign, and 52 for the position along the strip.
struct Ziggurat {
  static constexpr int STRIPS = 256;
  const double* units;      // [sign][strip]: the value of position 1
  const Index* inner_ends;  // [strip]: the positions before it lie under the density in all of the strip's height
  const double* densities;  // [strip]: at its outer end
  double tail_start;
};

struct DrawNoiseArguments {
  real* values;
  Index size;
  const double* deviation;
  PcgState* state;
  Ziggurat ziggurat;
};

// Returns whether the density at `value` is above `height`. Its bounds decide most cases, for less than `exp` costs.
INLINE bool is_under_density(double height, double value, double outer_value, double outer_density) {
  const double excess = (outer_value * outer_value - value * value) / 2;  // between 0 and 1
  const double lower_bound = 1 + excess + excess * excess / 2;
  const bool is_under = height < outer_density * lower_bound;
  const bool is_over = height > outer_density * (lower_bound + excess * excess * excess / 2);
  return __builtin_expect(is_under != is_over, true) ? is_under : height < __builtin_exp(-0.5 * value * value);
}

// Fills `values` with normal numbers, which are drawn in float64, and advances the state.
KERNEL(draw_noise, DrawNoiseArguments) {
  const Ziggurat ziggurat = args.ziggurat;
  const double deviation = *args.deviation;
  Pcg generator(*args.state);
  Index next = 0;  // in the generator's buffer
  auto refill_if_used_up = [&]() INLINE_LAMBDA {
    if (next == Pcg::SIZE) {
      generator.refill();
      next = 0;
    }
  };
  auto draw_uniform = [&]() INLINE_LAMBDA {
    refill_if_used_up();
    return Index(generator.buffer[next++] >> 11) * 0x1p-53;
  };
  auto get_position = [](Word word) INLINE_LAMBDA { return Index(word << 3 >> 12); };
  auto get_unit = [&](Word word) INLINE_LAMBDA { return ziggurat.units[word % (2 * Ziggurat::STRIPS)]; };

  real* const end = args.values + args.size;
  for (real* target = args.values; target < end;) {
    refill_if_used_up();
    // All but one word in 67 are accepted as they are.
    const Word* words = generator.buffer + next;
    const Index count = min(Pcg::SIZE - next, end - target);
    Index accepted = 0;
    _Pragma("GCC unroll 4") for (; accepted < count; accepted++) {
      const Word word = words[accepted];
      if (get_position(word) >= ziggurat.inner_ends[word % Ziggurat::STRIPS]) break;
      target[accepted] = get_position(word) * get_unit(word) * deviation;
    }
    target += accepted;
    next += accepted;
    if (accepted == count) continue;

    const Word word = generator.buffer[next++];
    if (const Index strip = word % Ziggurat::STRIPS) {
      const double value = get_position(word) * get_unit(word);
      const double bottom = ziggurat.densities[strip];
      const double height = (ziggurat.densities[strip - 1] - bottom) * draw_uniform() + bottom;
      *target = value * deviation;
      target += is_under_density(height, value, get_unit(word) * 0x1p52, bottom);
    } else {
      double excess;
      do {
        excess = -__builtin_log1p(-draw_uniform()) / ziggurat.tail_start;
      } while (-2 * __builtin_log1p(-draw_uniform()) <= excess * excess);
      *target++ = (get_position(word) >> 8 & 1 ? -deviation : deviation) * (ziggurat.tail_start + excess);
    }
  }
  generator.save(next, *args.state);
}
