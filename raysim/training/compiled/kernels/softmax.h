// The softmax along runs of consecutive pixels. Each lane has a softmax of its own, so no sum crosses the lanes.
#pragma once
#include "functions.h"
#include "kernel.h"
#include "lanes.h"

// Vectors at equal distances, with one for each term of a softmax.
struct Column {
  Index length;
  Index stride;

  // Calls `body(offset)` for each vector.
  template <class Body>
  INLINE void for_each(Body body) const {
    for (Index offset = 0, end = length * stride, next = stride; offset < end; offset += next) {
      body(offset);
    }
  }
};

// Writes softmax(scale · input) to `output`, which may be `input`, with zeros in the lanes from `lanes` on. A lane
// with only -∞ gets NaN, or zeros if it `may_be_empty`.
static void take_softmax(Column column, const real* input, real* output, real scale, Index lanes, bool may_be_empty) {
  Vector largest = broadcast(-INFINITE);
  column.for_each([&](Index offset) INLINE_LAMBDA {
    const Vector value = load(input + offset) * scale;
    largest = value > largest ? value : largest;
  });
  if (may_be_empty) {
    largest = largest == -INFINITE ? Vector{} : largest;
  }
  Vector total = {};
  column.for_each([&](Index offset) INLINE_LAMBDA {
    const Vector power = exponential(load(input + offset) * scale - largest);
    store(output + offset, power);
    total += power;
  });
  const Vector share = total == 0 ? Vector{} : 1 / total;
  column.for_each([&](Index offset) INLINE_LAMBDA {
    store(output + offset, keep_first(load(output + offset) * share, lanes));
  });
}

// Takes `gradient` back through softmax(scale · input), in place.
static void differentiate_softmax(Column column, const real* output, real* gradient, real scale) {
  Vector mean = {};
  column.for_each([&](Index offset) INLINE_LAMBDA { mean += load(output + offset) * load(gradient + offset); });
  column.for_each([&](Index offset) INLINE_LAMBDA {
    store(gradient + offset, (load(gradient + offset) - mean) * load(output + offset) * scale);
  });
}

struct SoftmaxArguments {
  Map map;       // the input, or in the backward pass the gradient
  real* output;  // laid out like `map`
  Index channels;
  Index length;  // the pixels of a run

  // Calls `body(column, its offset, its first channel)` for each vector of the first pixel of each run.
  template <class Body>
  INLINE void for_each_column(Body body) const {
    const Index pixel_size = map.examples * BLOCK;
    for (Index block = 0; block < map.blocks; block++) {
      for (Index pixel = 0; pixel < map.pixels; pixel += length) {
        for (Index cell = 0; cell < pixel_size; cell += LANES) {
          body(Column{length, pixel_size}, map.pixel(block, pixel) + cell - map.values, block * BLOCK + cell % BLOCK);
        }
      }
    }
  }
};

// Writes the softmax of `map` to `output`.
KERNEL(softmax, SoftmaxArguments) {
  args.for_each_column([&](Column column, Index offset, Index channel) {
    take_softmax(column, args.map.values + offset, args.output + offset, 1, args.channels - channel, false);
  });
}

// Takes the gradient `map` back through a softmax, in place.
KERNEL(softmax_backward, SoftmaxArguments) {
  args.for_each_column([&](Column column, Index offset, Index) {
    differentiate_softmax(column, args.output + offset, args.map.values + offset, 1);
  });
}
