// Layer norm and RMS norm over the channels of each row, which is one token or one pixel.
#pragma once
#include "kernel.h"
#include "lanes.h"

// The arguments that both kernels begin with.
struct LayerNormArguments {
  Map input;
  Index channels;
  Index centres;       // whether the mean is subtracted, which RMS norm does not do
  const real* weight;  // by channel; may be null
  // The forward pass writes these two by row, and the backward pass reads them.
  real* means;
  real* inverse_stds;

  // So many rows stay in the L1 cache between the passes over them, and hide the latency of each other's sums.
  static constexpr Index ROWS_AT_ONCE = 16;

  INLINE Index locate(Index block, Index row, int lane) const {
    return block * input.block_stride + row * BLOCK + lane;
  }

  // Fetches the value that lies ROWS_AT_ONCE rows on. There are too many streams for the processor to follow.
  static INLINE void prefetch_later(const real* address) { __builtin_prefetch(address + ROWS_AT_ONCE * BLOCK); }

  INLINE Vector load_weight(Index channel) const { return weight ? load(weight + channel) : broadcast(1); }

  // Returns (input - mean) / std for one vector.
  INLINE Vector standardize(Index offset, Index row) const {
    return (load(input.values + offset) - means[row]) * inverse_stds[row];
  }
};

struct NormalizeRowsArguments : LayerNormArguments {
  real* output;      // laid out like `input`
  const real* bias;  // by channel; may be null
  double epsilon;
};

// Writes (input - mean) / std · weight + bias to `output`, with the mean and the variance of each row.
KERNEL(normalize_rows, NormalizeRowsArguments) {
  const NormalizeRowsArguments norm = args;  // a copy, which the compiler knows that no store changes
  const real share = real(1) / norm.channels;
  for (Index first = 0; first < norm.input.rows(); first += norm.ROWS_AT_ONCE) {
    const Index last = min(first + norm.ROWS_AT_ONCE, norm.input.rows());
    for (Index row = first; row < last; row++) {
      auto value = [&](Index block, int lane) INLINE_LAMBDA { return load(norm.input.row(block, row) + lane); };
      norm.means[row] = norm.centres ? sum_channels(norm.channels, value) * share : 0;
    }
    for (Index row = first; row < last; row++) {
      const real squares = sum_channels(norm.channels, [&](Index block, int lane) INLINE_LAMBDA {
        Vector deviation = load(norm.input.row(block, row) + lane) - norm.means[row];
        return deviation * deviation;
      });
      norm.inverse_stds[row] = 1 / __builtin_sqrt(squares * share + norm.epsilon);
    }
    for (Index channel = 0; channel < norm.input.blocks * BLOCK; channel += LANES) {
      const Vector weight = norm.load_weight(channel);
      const Vector bias = norm.bias ? load(norm.bias + channel) : Vector{};
      for (Index row = first; row < last; row++) {
        const Index offset = norm.locate(channel / BLOCK, row, channel % BLOCK);
        Vector value = multiply_add(norm.standardize(offset, row), weight, bias);
        store(norm.output + offset, keep_first(value, norm.channels - channel));
      }
    }
  }
}

struct NormalizeRowsBackwardArguments : LayerNormArguments {
  const real* output_gradient;
  real* input_gradient;  // null where nothing before this layer trains
  Index accumulates;     // whether `input_gradient` holds another layer's share already
  // These two are by channel, and null where the parameter does not train.
  real* weight_gradient;
  real* bias_gradient;
};

// Takes `output_gradient` back through a layer norm, to the gradients of its input, weight and bias. The gradients of
// the output and the input are laid out like `input`.
KERNEL(normalize_rows_backward, NormalizeRowsBackwardArguments) {
  const NormalizeRowsBackwardArguments norm = args;
  const real share = real(-1) / norm.channels;
  auto add_gradient = [factor = broadcast(step.gradient_weight)](real* target, Vector sum) INLINE_LAMBDA {
    store(target, multiply_add(factor, sum, load(target)));
  };
  for (Index first = 0; first < norm.input.rows(); first += norm.ROWS_AT_ONCE) {
    const Index last = min(first + norm.ROWS_AT_ONCE, norm.input.rows());
    // The two terms that reach a row's inputs through its mean and its variance.
    real mean_terms[norm.ROWS_AT_ONCE];
    real variance_terms[norm.ROWS_AT_ONCE];
    for (Index row = first; norm.input_gradient && row < last; row++) {
      auto weighted = [&](Index block, int lane) INLINE_LAMBDA {
        return load(norm.output_gradient + norm.locate(block, row, lane)) * norm.load_weight(block * BLOCK + lane);
      };
      auto product = [&](Index block, int lane) INLINE_LAMBDA {
        return weighted(block, lane) * norm.standardize(norm.locate(block, row, lane), row);
      };
      mean_terms[row - first] = norm.centres ? sum_channels(norm.channels, weighted) * share : 0;
      variance_terms[row - first] = sum_channels(norm.channels, product) * share;
    }
    for (Index channel = 0; channel < norm.input.blocks * BLOCK; channel += LANES) {
      const Vector weight = norm.load_weight(channel);
      Vector sum = {};
      Vector product = {};
      for (Index row = first; row < last; row++) {
        const Index offset = norm.locate(channel / BLOCK, row, channel % BLOCK);
        norm.prefetch_later(norm.input.values + offset);
        norm.prefetch_later(norm.output_gradient + offset);
        const Vector gradient = load(norm.output_gradient + offset);
        const Vector standardized = norm.standardize(offset, row);
        sum += gradient;
        product = multiply_add(gradient, standardized, product);
        if (!norm.input_gradient) continue;
        norm.prefetch_later(norm.input_gradient + offset);
        Vector result = multiply_add(gradient, weight, broadcast(mean_terms[row - first]));
        result = multiply_add(standardized, broadcast(variance_terms[row - first]), result) * norm.inverse_stds[row];
        result = keep_first(result, norm.channels - channel);
        store(norm.input_gradient + offset, norm.accumulates ? result + load(norm.input_gradient + offset) : result);
      }
      if (norm.weight_gradient) {
        add_gradient(norm.weight_gradient + channel, keep_first(product, norm.channels - channel));
      }
      if (norm.bias_gradient) {
        add_gradient(norm.bias_gradient + channel, sum);
      }
    }
  }
}
