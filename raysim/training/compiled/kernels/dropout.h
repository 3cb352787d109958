// Dropout masks, which are the very ones that PyTorch draws on the other execution paths.
//
// A mask has a byte for each value, which is zero if that value is dropped. It is drawn in PyTorch's order, and then
// arranged like its map, as [block][row][channel in the block] without gaps.
#pragma once
#include "kernel.h"

using Flag = signed char;
typedef Flag BlockFlags __attribute__((vector_size(BLOCK)));

// Returns scale·values where the flags are set. A dropped value is multiplied by zero, so that a NaN gets through.
INLINE Vector apply_flags(Vector values, const Flag* mask, real scale) {
  decltype(values < values) wide;
#if VECTOR_BYTES <= NATIVE_BYTES && defined(__FMA__)  // GCC would widen them one by one.
  if constexpr (sizeof(real) == 4) {
    __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const Flag(*)[LANES]>(mask)));
  } else {
    __asm__("vpmovsxbq %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const Flag(*)[LANES]>(mask)));
  }
#else
  for (int i = 0; i < LANES; i++) {
    wide[i] = mask[i];
  }
#endif
  return values * (wide != 0 ? broadcast(scale) : Vector{});
}

// MT19937 (Matsumoto and Nishimura 1998), which is PyTorch's generator on the CPU, a vector of words at a time.
class MersenneTwister {
 public:
  typedef unsigned Words __attribute__((vector_size(VECTOR_BYTES)));
  static constexpr int WORDS = VECTOR_BYTES / sizeof(unsigned);
  static constexpr int SIZE = 624;

  alignas(VECTOR_BYTES) unsigned state[2 * SIZE];  // Each new word is stored twice, so that no read wraps around.

  MersenneTwister() {}

  explicit MersenneTwister(unsigned seed) {
    for (int i = 0; i < SIZE; i++) {
      state[i] = seed;
      seed = SEED_MULTIPLIER * (seed ^ (seed >> 30)) + i + 1;
    }
  }

  // Returns the next outputs.
  INLINE Words draw() {
    const Words next = read(position + 1);
    const Words joined = (read(position) & UPPER_MASK) | (next & ~UPPER_MASK);
    Words words = read(position + LAG) ^ (joined >> 1) ^ (-(next & 1) & TWIST_MATRIX);
    __builtin_memcpy(state + position, &words, sizeof words);
    __builtin_memcpy(state + position + SIZE, &words, sizeof words);
    position = position + WORDS < SIZE ? position + WORDS : 0;
    return temper(words);
  }

  // Returns the outputs for words of the state.
  static INLINE Words temper(Words words) {
    words ^= words >> 11;
    words ^= (words << 7) & TEMPERING_B;
    words ^= (words << 15) & TEMPERING_C;
    return words ^ (words >> 18);
  }

  INLINE Words read(Index first) const {
    Words words;
    __builtin_memcpy(&words, state + first, sizeof words);
    return words;
  }

 private:
  static constexpr int LAG = 397;
  static constexpr unsigned UPPER_MASK = 0x80000000;
  static constexpr unsigned TWIST_MATRIX = 0x9908b0df;
  static constexpr unsigned SEED_MULTIPLIER = 1812433253;
  static constexpr unsigned TEMPERING_B = 0x9d2c5680;
  static constexpr unsigned TEMPERING_C = 0xefc60000;

  Index position = 0;
};

struct DrawMaskArguments {
  Flag* mask;
  Index start;       // of the flags to fill
  Index size;        // a multiple of BLOCK
  Index seed_index;  // among the step's seeds
  double probability;
};

// Fills `mask`, in PyTorch's order, with `torch.rand(size) >= probability`.
KERNEL(draw_mask, DrawMaskArguments) {
  typedef Flag Flags __attribute__((vector_size(MersenneTwister::WORDS)));
  typedef int Integers __attribute__((vector_size(VECTOR_BYTES)));
  constexpr int RANGE = 1 << 24;  // PyTorch divides the low 24 bits of a word by this
  MersenneTwister generator(step.seeds[args.seed_index]);
  const int threshold = __builtin_ceil(double(float(args.probability)) * RANGE);
  for (Flag *mask = args.mask + args.start, *end = mask + args.size; mask < end; mask += sizeof(Flags)) {
    const Flags flags = __builtin_convertvector(Integers(generator.draw() & (RANGE - 1)) >= threshold, Flags);
    __builtin_memcpy(mask, &flags, sizeof flags);
  }
}

// The beginning of what `torch.get_rng_state` returns. bernoulli.py checks that it is so.
struct TorchGenerator {
  Index seed;
  int left;  // one more than the words that are still to be used
  int is_seeded;
  Index next;
  Index words[MersenneTwister::SIZE];
};

// Does what `bernoulli_` does on PyTorch's generator. Each flag takes 53 bits of two outputs.
EXPORTED void draw_bernoulli(TorchGenerator& torch, Flag* __restrict flags, Index count, double rate) {
  constexpr int SIZE = MersenneTwister::SIZE;
  constexpr unsigned HIGH_MASK = (1 << 21) - 1;
  const Index threshold = __builtin_ceil(rate * 0x1p53);
  const unsigned high_threshold = threshold >> 32;
  const unsigned low_threshold = threshold;
  MersenneTwister generator;
  for (int i = 0; i < SIZE; i++) {
    generator.state[i] = torch.words[i];
  }
  // The outputs of the present state, after the last one of the state before, with which a pair may begin.
  unsigned outputs[1 + SIZE];
  auto fill_outputs = [&](auto make) INLINE_LAMBDA {
    for (int i = 0; i < SIZE; i += MersenneTwister::WORDS) {
      const MersenneTwister::Words words = make(i);
      __builtin_memcpy(outputs + 1 + i, &words, sizeof words);
    }
  };
  fill_outputs([&](int i) INLINE_LAMBDA { return generator.temper(generator.read(i)); });
  Index used = SIZE + 1 - torch.left;
  if (used < 0 || used > SIZE) return;
  while (true) {
    const Index pairs = min(count, (SIZE - used) / 2);
    const unsigned* pair = outputs + 1 + used;
    for (Index i = 0; i < pairs; i++) {
      const unsigned high = pair[2 * i] & HIGH_MASK;
      flags[i] = high < high_threshold + (pair[2 * i + 1] < low_threshold);
    }
    used += 2 * pairs;
    flags += pairs;
    count -= pairs;
    if (!count) break;
    outputs[0] = outputs[SIZE];
    fill_outputs([&](int) INLINE_LAMBDA { return generator.draw(); });
    used -= SIZE;
  }
  torch.next = used;
  torch.left = SIZE + 1 - used;
  for (int i = 0; i < SIZE; i++) {
    torch.words[i] = generator.state[i];
  }
}

// Returns the flags of the first or the second halves of `a` and `b`, in turns.
template <int FIRST, int... LANE>
INLINE BlockFlags interleave(BlockFlags a, BlockFlags b, LaneSequence<LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FIRST + LANE / 2 + LANE % 2 * BLOCK)...);
#else
  return __builtin_shuffle(a, b, BlockFlags{(FIRST + LANE / 2 + LANE % 2 * BLOCK)...});
#endif
}

// Transposes a square of flags, by four perfect shuffles of its rows.
INLINE void transpose_flags(BlockFlags (&rows)[BLOCK]) {
  UNROLLED for (int turn = 0; turn < 4; turn++) {
    BlockFlags shuffled[BLOCK];
    UNROLLED for (int i = 0; i < BLOCK / 2; i++) {
      shuffled[2 * i] = interleave<0>(rows[i], rows[i + BLOCK / 2], MakeLaneSequence<BLOCK>{});
      shuffled[2 * i + 1] = interleave<BLOCK / 2>(rows[i], rows[i + BLOCK / 2], MakeLaneSequence<BLOCK>{});
    }
    UNROLLED for (int i = 0; i < BLOCK; i++) {
      rows[i] = shuffled[i];
    }
  }
}

struct ArrangeMaskArguments {
  Flag* mask;
  const Flag* drawn;  // in PyTorch's order, with BLOCK more flags after the last
  Index blocks;
  Index pixels;
  Index examples;
  // A value's place in `drawn` is the sum of three offsets. Values that are dropped together share a place.
  const Index* channel_offsets;  // for whole blocks
  const Index* pixel_offsets;
  Index example_stride;
};

// Copies a mask from PyTorch's order to that of its map.
KERNEL(arrange_mask, ArrangeMaskArguments) {
  const ArrangeMaskArguments local = args;  // a copy, which the compiler knows that no store changes
  const Index pixel_stride = local.examples * BLOCK;
  for (Index block = 0; block < local.blocks; block++) {
    const Index* channels = local.channel_offsets + block * BLOCK;
    bool has_consecutive_channels = true;
    for (int i = 0; i < BLOCK; i++) {
      has_consecutive_channels &= channels[i] == channels[0] + i;
    }
    for (Index pixel = 0, run; pixel < local.pixels; pixel += run) {
      const Index* pixels = local.pixel_offsets + pixel;
      Flag* target = local.mask + (block * local.pixels + pixel) * pixel_stride;
      run = 1;
      if (pixel > 0 && pixels[0] == pixels[-1]) {
        __builtin_memcpy(target, target - pixel_stride, pixel_stride);
        continue;
      }
      while (!has_consecutive_channels && run < min(BLOCK, local.pixels - pixel) && pixels[run] == pixels[0] + run) {
        run++;
      }
      for (Index example = 0; example < local.examples; example++, target += BLOCK) {
        const Flag* source = local.drawn + pixels[0] + example * local.example_stride;
        if (has_consecutive_channels) {
          __builtin_memcpy(target, source + channels[0], BLOCK);
          continue;
        }
        BlockFlags rows[BLOCK];
        UNROLLED for (int i = 0; i < BLOCK; i++) {
          __builtin_memcpy(&rows[i], source + channels[i], BLOCK);
        }
        transpose_flags(rows);
        UNROLLED for (int i = 0; i < BLOCK; i++) {
          if (i < run) __builtin_memcpy(target + i * pixel_stride, &rows[i], BLOCK);
        }
      }
    }
  }
}

struct ApplyMaskArguments {
  Map target;
  const real* source;    // laid out like `target`, which it may be
  const real* residual;  // likewise; may be null
  const Flag* mask;
  double scale;
};

// Writes scale·source, without the values that the mask drops, plus the residual, to the map `target`.
KERNEL(apply_mask, ApplyMaskArguments) {
  const ApplyMaskArguments local = args;
  const Flag* mask = local.mask;
  local.target.for_each_vector([&](Index offset) INLINE_LAMBDA {
    const Vector kept = apply_flags(load(local.source + offset), mask, local.scale);
    store(local.target.values + offset, local.residual ? kept + load(local.residual + offset) : kept);
    mask += LANES;
  });
}
