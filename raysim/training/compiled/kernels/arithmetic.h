// Arithmetic of a map with a number, with a mask, and with a map that may have one pixel for all of its own.
#pragma once
#include "kernel.h"

// `NumberOperation` in layers/arithmetic.py mirrors this.
enum class NumberOperation : Index { affine, reciprocal, equal, less, greater, at_most, at_least };

struct ApplyNumberArguments {
  Map target;
  const real* source;
  Index channels;
  NumberOperation operation;
  double number;  // the scale, the dividend, or what is compared with
  double shift;
};

INLINE Vector apply_number_operation(NumberOperation operation, Vector values, Vector number, Vector shift) {
  const Vector one = broadcast(1);
  switch (operation) {
    case NumberOperation::affine:
      return multiply_add(values, number, shift);
    case NumberOperation::reciprocal:
      return number / values;
    case NumberOperation::equal:
      return values == number ? one : Vector{};
    case NumberOperation::less:
      return values < number ? one : Vector{};
    case NumberOperation::greater:
      return values > number ? one : Vector{};
    case NumberOperation::at_most:
      return values <= number ? one : Vector{};
    default:
      return values >= number ? one : Vector{};
  }
}

// Applies an operation with a number to each value of `source`, which may be `target` too.
KERNEL(apply_number, ApplyNumberArguments) {
  const ApplyNumberArguments local = args;  // a copy, which the compiler knows that no store changes
  const Vector number = broadcast(local.number);
  const Vector shift = broadcast(local.shift);
  for (Index block = 0; block < local.target.blocks; block++) {
    real is_channel[BLOCK];
    for (int lane = 0; lane < BLOCK; lane++) {
      is_channel[lane] = block * BLOCK + lane < local.channels;
    }
    const Index start = block * local.target.block_stride;
    const Index end = start + local.target.rows() * BLOCK;
    for (Index offset = start; offset < end; offset += LANES) {
      Vector result = apply_number_operation(local.operation, load(local.source + offset), number, shift);
      store(local.target.values + offset, load(is_channel + offset % BLOCK) != 0 ? result : Vector{});
    }
  }
}

struct FillMaskedArguments {
  Map target;
  const real* source;
  const real* mask;
  double value;
};

// Copies `source`, which may be `target` too, with the value wherever the mask is not zero.
KERNEL(fill_masked, FillMaskedArguments) {
  const Vector value = broadcast(args.value);
  args.target.for_each_vector([args, value](Index offset) INLINE_LAMBDA {
    store(args.target.values + offset, load(args.mask + offset) != 0 ? value : load(args.source + offset));
  });
}

// Calls `body(offset, factor_offset, is_first)` for each vector of a map. `factor` has the same pixels, or only one.
// `is_first` says that no earlier call had this vector of the factor.
template <class Body>
INLINE void for_each_factor(const Map map, const Map factor, Body body) {
  const Index pixel_size = map.examples * BLOCK;
  for (Index block = 0; block < map.blocks; block++) {
    for (Index pixel = 0; pixel < map.pixels; pixel++) {
      const Index factor_pixel = factor.pixels == 1 ? 0 : pixel;
      const Index start = block * map.block_stride + pixel * pixel_size;
      const Index factor_start = block * factor.block_stride + factor_pixel * pixel_size;
      for (Index offset = 0; offset < pixel_size; offset += LANES) {
        body(start + offset, factor_start + offset, factor_pixel == pixel);
      }
    }
  }
}

struct GateArguments {
  Map source;
  Map factor;
  real* target;
};

// Writes the product of two maps, of which `factor` may have only one pixel, as in squeeze and excite.
KERNEL(gate, GateArguments) {
  for_each_factor(args.source, args.factor, [args](Index offset, Index factor_offset, bool) INLINE_LAMBDA {
    store(args.target + offset, load(args.source.values + offset) * load(args.factor.values + factor_offset));
  });
}

struct GateBackwardArguments {
  Map source;
  Map factor;
  const real* gradient;
  real* source_gradient;  // may be null
  Index source_accumulates;
  real* factor_gradient;  // may be null, or `source_gradient` again
  Index factor_accumulates;
};

// Takes the gradient of `gate` back to both maps, in one pass.
KERNEL(gate_backward, GateBackwardArguments) {
  for_each_factor(args.source, args.factor, [args](Index offset, Index factor_offset, bool is_first) INLINE_LAMBDA {
    const Vector gradient = load(args.gradient + offset);
    if (args.source_gradient) {
      real* target = args.source_gradient + offset;
      Vector before = args.source_accumulates ? load(target) : Vector{};
      store(target, multiply_add(gradient, load(args.factor.values + factor_offset), before));
    }
    if (args.factor_gradient) {
      real* target = args.factor_gradient + factor_offset;
      Vector before = args.factor_accumulates || !is_first ? load(target) : Vector{};
      store(target, multiply_add(gradient, load(args.source.values + offset), before));
    }
  });
}
