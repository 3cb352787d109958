// Max pooling, and weighted sums of pixels, which make averages and interpolations. Windows may have any shape.
#pragma once
#include "kernel.h"

// The pixels that each pixel p of the written map reads: `members[starts[p]]` up to `members[starts[p + 1]]`.
struct WindowTable {
  const int* starts;
  const int* members;
};

// Forwards, `source` is the input and `target` the output. Backwards, they are the gradients of the output and input,
// and a pixel's window lists the pixels that have read it. So each value of the target is written once.
struct WindowArguments {
  Map source;
  Map target;
  WindowTable windows;

  // Calls `body(pixel, first member, end of the members, offset in the source's first pixel, offset in the target,
  // Constant<vectors>)` for each stretch of consecutive vectors in the target. A long one shares the table's cost.
  template <class Body>
  INLINE void for_each_stretch(Body body) const {
    constexpr int LONG = 4;
    const Index pixel_size = target.examples * BLOCK;
    for (Index block = 0; block < target.blocks; block++) {
      for (Index pixel = 0; pixel < target.pixels; pixel++) {
        const Index first = windows.starts[pixel];
        const Index last = windows.starts[pixel + 1];
        const Index from = block * source.block_stride;
        const Index to = block * target.block_stride + pixel * pixel_size;
        Index offset = 0;
        for (; offset + LONG * LANES <= pixel_size; offset += LONG * LANES) {
          body(pixel, first, last, from + offset, to + offset, Constant<LONG>{});
        }
        for (; offset < pixel_size; offset += LANES) {
          body(pixel, first, last, from + offset, to + offset, Constant<1>{});
        }
      }
    }
  }

  // Returns the offset of a window's member from the source's first pixel.
  INLINE Index locate(Index member) const { return windows.members[member] * source.examples * BLOCK; }
};

struct MaxPoolArguments : WindowArguments {
  // The input pixel that each value came from, laid out like the pooled map. It is null where nothing trains.
  real* argmax;
  union {
    Index has_relu;     // forwards
    Index accumulates;  // backwards: whether `target` holds another layer's share already
  };
};

// Writes the maximum of each window of the map `source` to the map `target`. A NaN wins.
KERNEL(max_pool, MaxPoolArguments) {
  const MaxPoolArguments local = args;  // a copy, which the compiler knows that no store changes
  local.for_each_stretch([&](Index, Index first, Index last, Index from, Index to, auto length) INLINE_LAMBDA {
    Vector maxima[length.VALUE];
    Vector argmax[length.VALUE];
    UNROLLED for (int v = 0; v < length.VALUE; v++) {
      maxima[v] = load(local.source.values + from + local.locate(first) + v * LANES);
      argmax[v] = broadcast(local.windows.members[first]);
    }
    for (Index member = first + 1; member < last; member++) {
      const Vector pixel = broadcast(local.windows.members[member]);
      UNROLLED for (int v = 0; v < length.VALUE; v++) {
        Vector value = load(local.source.values + from + local.locate(member) + v * LANES);
        argmax[v] = value <= maxima[v] ? argmax[v] : pixel;
        // Any value beats a NaN in the comparison, so that NaN is put back.
        Vector larger = value <= maxima[v] ? maxima[v] : value;
        maxima[v] = maxima[v] == maxima[v] ? larger : maxima[v];
      }
    }
    UNROLLED for (int v = 0; v < length.VALUE; v++) {
      store(local.target.values + to + v * LANES, local.has_relu ? relu(maxima[v]) : maxima[v]);
      if (local.argmax) {
        store(local.argmax + to + v * LANES, argmax[v]);
      }
    }
  });
}

// Takes the gradient in the map `source` back through a max pooling, to the map `target`.
KERNEL(max_pool_backward, MaxPoolArguments) {
  const MaxPoolArguments local = args;
  local.for_each_stretch([&](Index pixel, Index first, Index last, Index from, Index to, auto length) INLINE_LAMBDA {
    Vector totals[length.VALUE];
    UNROLLED for (int v = 0; v < length.VALUE; v++) {
      totals[v] = local.accumulates ? load(local.target.values + to + v * LANES) : Vector{};
    }
    for (Index member = first; member < last; member++) {
      UNROLLED for (int v = 0; v < length.VALUE; v++) {
        const Index offset = from + local.locate(member) + v * LANES;
        const Vector sum = totals[v] + load(local.source.values + offset);
        totals[v] = load(local.argmax + offset) == broadcast(pixel) ? sum : totals[v];
      }
    }
    UNROLLED for (int v = 0; v < length.VALUE; v++) {
      store(local.target.values + to + v * LANES, totals[v]);
    }
  });
}

struct SumPixelsArguments : WindowArguments {
  const real* weights;  // one for each of the windows' members
  Index accumulates;    // whether the sums are added to what `target` holds
  Index has_relu;
};

// Writes the weighted sum of each window of the map `source` to the map `target`. It is its own backward pass.
KERNEL(sum_pixels, SumPixelsArguments) {
  const SumPixelsArguments local = args;
  local.for_each_stretch([&](Index, Index first, Index last, Index from, Index to, auto length) INLINE_LAMBDA {
    Vector totals[length.VALUE];
    UNROLLED for (int v = 0; v < length.VALUE; v++) {
      totals[v] = local.accumulates ? load(local.target.values + to + v * LANES) : Vector{};
    }
    for (Index member = first; member < last; member++) {
      const Vector weight = broadcast(local.weights[member]);
      UNROLLED for (int v = 0; v < length.VALUE; v++) {
        totals[v] =
            multiply_add(weight, load(local.source.values + from + local.locate(member) + v * LANES), totals[v]);
      }
    }
    UNROLLED for (int v = 0; v < length.VALUE; v++) {
      store(local.target.values + to + v * LANES, local.has_relu ? relu(totals[v]) : totals[v]);
    }
  });
}
