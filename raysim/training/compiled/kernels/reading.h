// Reading a batch from a client's stored examples.
#pragma once
#include "kernel.h"

struct ReadExamplesArguments {
  const void* stored;  // [example][size], of bytes or of `real`
  Index is_bytes;
  Index size;
  const Index* rows;
  Index count;
  const real* mean;  // this and `deviation` have a value for each of an example's
  const real* deviation;
  real* batch;
};

typedef int Integers __attribute__((vector_size(LANES * sizeof(int))));

INLINE Vector load(const unsigned char* source) {
  Integers integers;
  UNROLLED for (int lane = 0; lane < LANES; lane++) {
    integers[lane] = source[lane];
  }
  return __builtin_convertvector(integers, Vector);
}

template <class Stored>
INLINE void standardise_rows(const ReadExamplesArguments args, const Stored* stored) {
  for (Index row = 0; row < args.count; row++) {
    const Stored* source = stored + args.rows[row] * args.size;
    real* target = args.batch + row * args.size;
    Index i = 0;
    for (; i + LANES <= args.size; i += LANES) {
      store(target + i, (load(source + i) - load(args.mean + i)) / load(args.deviation + i));
    }
    for (; i < args.size; i++) {
      target[i] = (source[i] - args.mean[i]) / args.deviation[i];
    }
  }
}

// Writes some rows of `stored` to `batch`, standardised exactly as `Preprocessor.normalize` does it.
KERNEL(read_examples, ReadExamplesArguments) {
  if (args.is_bytes) {
    standardise_rows(args, static_cast<const unsigned char*>(args.stored));
  } else {
    standardise_rows(args, static_cast<const real*>(args.stored));
  }
}
