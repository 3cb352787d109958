// Depthwise convolutions, and the weights of other grouped ones. convolution.h explains taps and partners.
//
// A grouped weight is [block of outputs][tap][input of the group][output]. A depthwise one has a single input.
#pragma once
#include "functions.h"
#include "kernel.h"

// The taps under which pixel p has a partner: `pairs[starts[p]]` up to `pairs[starts[p + 1]]`.
struct PartnerTable {
  struct Pair {
    int tap;
    int partner;
  };

  const int* starts;
  const Pair* pairs;
};

// The examples that are in registers at once. It sets the order of sums, and so is the same on every processor.
constexpr int DEPTHWISE_EXAMPLES = 8;

// Calls `body(Constant<examples>, offset in a pixel)` for the vectors of a few examples at a time.
template <class Body>
INLINE void for_each_example_tile(Index examples, Body body) {
  Index start = 0;
  auto take_tiles = [&](auto count) INLINE_LAMBDA {
    for (; start + count.VALUE * BLOCK <= examples * BLOCK; start += count.VALUE * BLOCK) {
      NOT_UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
        body(count, start + lane, lane);
      }
    }
  };
  take_tiles(Constant<DEPTHWISE_EXAMPLES>{});
  take_tiles(Constant<DEPTHWISE_EXAMPLES / 2>{});
  take_tiles(Constant<1>{});
}

// Returns how far ahead in a map to prefetch: by one block if those are small.
INLINE Index choose_lookahead(const Map& map) {
  return min(map.block_stride, 128 * BLOCK);
}

struct DepthwiseArguments {
  Map input;
  Map output;  // backwards, its gradient
  const real* weights;
  Index taps;
  PartnerTable partners;  // forwards of the output's pixels, and backwards of the input's
};

struct ConvolveDepthwiseArguments : DepthwiseArguments {
  const real* bias;  // may be null
  Index has_relu;
};

// Writes the convolution of each channel of the map `input` to the map `output`, with its bias and ReLU.
KERNEL(convolve_depthwise, ConvolveDepthwiseArguments) {
  const ConvolveDepthwiseArguments local = args;  // a copy, which the compiler knows that no store changes
  const Index pixel_size = local.input.examples * BLOCK;
  const Index lookahead = choose_lookahead(local.output);
  const Vector floor = broadcast(local.has_relu ? 0 : -__builtin_inf());
  for (Index block = 0; block < local.input.blocks; block++) {
    const real* input = local.input.row(block, 0);
    const real* weights = local.weights + block * local.taps * BLOCK;
    for (Index pixel = 0; pixel < local.output.pixels; pixel++) {
      const auto* first = local.partners.pairs + local.partners.starts[pixel];
      const auto* last = local.partners.pairs + local.partners.starts[pixel + 1];
      real* output = local.output.pixel(block, pixel);
      for_each_example_tile(local.input.examples, [&](auto count, Index offset, int lane) INLINE_LAMBDA {
        Vector sums[count.VALUE];
        const Vector bias = local.bias ? load(local.bias + block * BLOCK + lane) : Vector{};
        UNROLLED for (Vector& sum : sums) {
          sum = bias;
        }
        for (const auto* pair = first; pair < last; pair++) {
          const Vector weight = load(weights + pair->tap * BLOCK + lane);
          const real* values = input + pair->partner * pixel_size + offset;
          UNROLLED for (int i = 0; i < count.VALUE; i++) {
            sums[i] = multiply_add(weight, load(values + i * BLOCK), sums[i]);
          }
        }
        UNROLLED for (int i = 0; i < count.VALUE; i++) {
          __builtin_prefetch(output + offset + i * BLOCK + lookahead, 0, 2);
          store(output + offset + i * BLOCK, floor > sums[i] ? floor : sums[i]);
        }
      });
    }
  }
}

struct ConvolveDepthwiseBackwardArguments : DepthwiseArguments {
  real* input_gradient;   // laid out like `input`, which it may be; null where nothing before this layer trains
  Index accumulates;      // whether `input_gradient` holds another layer's share already
  real* weight_gradient;  // null where the weights do not train
  real* tap_sums;         // scratch for one block of the weights' gradient
};

// Takes the gradient in the map `output` back through a depthwise convolution, to the gradients of its input and of
// its weights. Each value that is loaded serves both.
KERNEL(convolve_depthwise_backward, ConvolveDepthwiseBackwardArguments) {
  const ConvolveDepthwiseBackwardArguments local = args;
  const Index pixel_size = local.input.examples * BLOCK;
  const Index lookahead = choose_lookahead(local.input);
  const Index block_weights = local.taps * BLOCK;
  for (Index block = 0; block < local.input.blocks; block++) {
    const real* gradient = local.output.row(block, 0);
    const real* weights = local.weights + block * block_weights;
    fill_zeros(local.tap_sums, block_weights);
    for (Index pixel = 0; pixel < local.input.pixels; pixel++) {
      const auto* first = local.partners.pairs + local.partners.starts[pixel];
      const auto* last = local.partners.pairs + local.partners.starts[pixel + 1];
      const Index pixel_start = block * local.input.block_stride + pixel * pixel_size;
      for_each_example_tile(local.input.examples, [&](auto count, Index offset, int lane) INLINE_LAMBDA {
        const Index start = pixel_start + offset;
        Vector inputs[count.VALUE];
        Vector sums[count.VALUE];
        UNROLLED for (int i = 0; i < count.VALUE; i++) {
          __builtin_prefetch(local.input.values + start + i * BLOCK + lookahead, 0, 2);
          inputs[i] = load(local.input.values + start + i * BLOCK);
          sums[i] = local.accumulates ? load(local.input_gradient + start + i * BLOCK) : Vector{};
        }
        for (const auto* pair = first; pair < last; pair++) {
          const Index tap_offset = pair->tap * BLOCK + lane;
          const Vector weight = load(weights + tap_offset);
          const real* values = gradient + pair->partner * pixel_size + offset;
          Vector tap_sum = {};
          UNROLLED for (int i = 0; i < count.VALUE; i++) {
            const Vector value = load(values + i * BLOCK);
            sums[i] = multiply_add(weight, value, sums[i]);
            tap_sum = multiply_add(inputs[i], value, tap_sum);
          }
          store(local.tap_sums + tap_offset, load(local.tap_sums + tap_offset) + tap_sum);
        }
        if (!local.input_gradient) return;
        UNROLLED for (int i = 0; i < count.VALUE; i++) {
          __builtin_prefetch(local.input_gradient + start + i * BLOCK + lookahead, 0, 2);
          store(local.input_gradient + start + i * BLOCK, sums[i]);
        }
      });
    }
    for (Index offset = 0; local.weight_gradient && offset < block_weights; offset += LANES) {
      real* target = local.weight_gradient + block * block_weights + offset;
      store(target, multiply_add(broadcast(step.gradient_weight), load(local.tap_sums + offset), load(target)));
    }
  }
}

// The weights of some groups, both as they are packed and as the block-diagonal weights of one dense convolution.
struct GroupWeightsArguments {
  real* grouped;
  real* dense;
  Index groups;
  Index group_inputs;
  Index group_outputs;
  Index taps;

  Index input_blocks() const { return ceil_div(groups * group_inputs, BLOCK); }
  Index output_blocks() const { return ceil_div(groups * group_outputs, BLOCK); }
  Index dense_size() const { return output_blocks() * taps * input_blocks() * SQUARE; }

  // Calls `body(grouped address, dense address, lanes)` for each vector and group, with the lanes of that group.
  template <class Body>
  INLINE void for_each_vector(Body body) const {
    const Index dense_inputs = input_blocks() * BLOCK;
    for (Index output = 0; output < groups * group_outputs; output += LANES) {
      const Vector outputs = number_lanes(output);
      const Index last_group = min(ceil_div(output + LANES, group_outputs), groups);
      for (Index group = output / group_outputs; group < last_group; group++) {
        const auto lanes = (outputs >= real(group * group_outputs)) & (outputs < real((group + 1) * group_outputs));
        for (Index tap = output / BLOCK * taps; tap < (output / BLOCK + 1) * taps; tap++) {
          real* grouped_row = grouped + tap * group_inputs * BLOCK + output % BLOCK;
          real* dense_row = dense + (tap * dense_inputs + group * group_inputs) * BLOCK + output % BLOCK;
          for (Index offset = 0; offset < group_inputs * BLOCK; offset += BLOCK) {
            body(grouped_row + offset, dense_row + offset, lanes);
          }
        }
      }
    }
  }
};

// Writes the dense weights, with zeros between the groups. With no grouped weights, it writes only zeros.
KERNEL(spread_groups, GroupWeightsArguments) {
  const GroupWeightsArguments local = args;
  fill_zeros(local.dense, local.dense_size());
  if (!local.grouped) return;
  local.for_each_vector([](real* grouped, real* dense, VectorBits lanes) INLINE_LAMBDA {
    store(dense, lanes ? load(grouped) : Vector{});
  });
}

// Adds what lies within the groups of a dense gradient to the grouped one.
KERNEL(collect_groups, GroupWeightsArguments) {
  const GroupWeightsArguments local = args;
  local.for_each_vector([](real* grouped, real* dense, VectorBits lanes) INLINE_LAMBDA {
    store(grouped, load(grouped) + (lanes ? load(dense) : Vector{}));
  });
}
