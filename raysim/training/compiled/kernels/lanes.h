// Operations across the lanes of a block. A sum takes them in one fixed order, whatever the vectors' width.
#pragma once
#include "vectors.h"

constexpr real INFINITE = __builtin_inf();

template <int... LANE>
INLINE Vector number_lanes(LaneSequence<LANE...>) {
  return Vector{LANE...};
}

// Returns a vector that counts up from `first`.
INLINE Vector count_from(Index first) {
  return number_lanes(MakeLaneSequence<LANES>{}) + real(first);
}

// Returns the first `count` lanes of a vector, and zeros in the others. `count` may be any number.
INLINE Vector keep_first(Vector values, Index count) {
  if (__builtin_expect(count >= LANES, true)) return values;
  return count_from(0) < real(count) ? values : Vector{};
}

// Adds the two halves of a vector, then the halves of the result, and so on, down to one value.
template <int DISTANCE, int... LANE>
INLINE real sum_lanes(Vector values, LaneSequence<LANE...> lanes) {
  values += shuffle<(LANE ^ DISTANCE)...>(values, values);
  if constexpr (DISTANCE > 1) {
    return sum_lanes<DISTANCE / 2>(values, lanes);
  }
  return values[0];
}

// Returns the sum of `term(block, lane)` over the vectors of so many channels. Lanes past the last are left out.
template <class Term>
INLINE real sum_channels(Index channels, Term term) {
  Vector sums[VECTORS_PER_BLOCK] = {};
  for (Index block = 0; block * BLOCK < channels; block++) {
    UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
      sums[lane / LANES] += keep_first(term(block, lane), channels - block * BLOCK - lane);
    }
  }
  UNROLLED for (int half = VECTORS_PER_BLOCK / 2; half > 0; half /= 2) {
    UNROLLED for (int i = 0; i < half; i++) {
      sums[i] += sums[i + half];
    }
  }
  return sum_lanes<LANES / 2>(sums[0], MakeLaneSequence<LANES>{});
}
