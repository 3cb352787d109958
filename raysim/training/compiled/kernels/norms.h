// Batch norm and group norm, with the residual sum and the activation that follow them.
//
// A cell is one channel of one example, and the cells of a group share their statistics. Batch norm is the case of
// one channel in a group, once all the rows of the batch are taken as the pixels of a single example.
// Arrays by cell are [block][example][channel in the block], with the examples padded to a multiple of BLOCK.
#pragma once
#include "activations.h"

// Some pixels of one vector of cells, which are taken while its factors and sums are in registers.
struct PixelRun {
  Index cell;
  Index channel;
  // These three are offsets in the map.
  Index start;
  Index end;
  Index stride;

  // Calls `body(offset in the map)` for each pixel.
  template <class Body>
  INLINE void for_each_pixel(Body body) const {
    NOT_UNROLLED for (Index offset = start; offset < end; offset += stride) {
      body(offset);
    }
  }
};

// Consecutive pixels of one block, for all examples. They stay in the L1 cache between a norm and its activation.
struct NormTile {
  Index block;
  Index start;  // in the map
  Index pixels;
};

// The arguments that all the kernels begin with.
struct NormArguments {
  Map input;
  Index channels;
  Index group_size;
  Index band_blocks;  // the fewest blocks that hold whole groups. They stay in the cache between two passes.
  Index run_pixels;
  Index tile_pixels;  // a multiple of `run_pixels`
  Index measures;     // whether the statistics come from this batch, and are not the running ones
  // It keeps zeros. A ReLU is a hardtanh, and so is no activation at all, which has NaN for its bounds.
  Activation activation;
  const real* weight;  // by channel
  const real* bias;    // by channel
  // The forward pass writes these two by cell, and the backward pass reads them.
  real* means;
  real* inverse_stds;
  real* scratch;         // for a tile, and for two matrices of a band's channels × BLOCK
  const real* residual;  // laid out like `input`; may be null

  Index pixel_size() const { return input.examples * BLOCK; }
  Index cells_per_block() const { return ceil_div(input.examples, BLOCK) * SQUARE; }
  NormTile whole_block(Index block) const { return {block, block * input.block_stride, input.pixels}; }
  bool only_clamps() const { return activation.kind == Activation::HARDTANH; }

  template <class Body>
  INLINE void for_each_tile(Index block, Body body) const {
    for (Index pixel = 0; pixel < input.pixels; pixel += tile_pixels) {
      body(NormTile{block, block * input.block_stride + pixel * pixel_size(), min(tile_pixels, input.pixels - pixel)});
    }
  }

  template <class Body>
  INLINE void for_each_run(const NormTile& tile, Body body) const {
    const Index stride = pixel_size();
    const Index first_cell = tile.block * cells_per_block();
    const Index tile_end = tile.start + tile.pixels * stride;
    for (Index start = tile.start; start < tile_end; start += run_pixels * stride) {
      const Index end = min(start + run_pixels * stride, tile_end);
      for (Index offset = 0; offset < stride; offset += LANES) {
        body(PixelRun{first_cell + offset, tile.block * BLOCK + (offset & (BLOCK - 1)), start + offset, end, stride});
      }
    }
  }

  // Calls `body(cell, channel)` for each vector of cells of the blocks from `first` up to `last`.
  template <class Body>
  INLINE void for_each_cell(Index first, Index last, Body body) const {
    for (Index block = first; block < last; block++) {
      for (Index offset = 0; offset < pixel_size(); offset += LANES) {
        body(block * cells_per_block() + offset, block * BLOCK + (offset & (BLOCK - 1)));
      }
    }
  }

  // Sets a block's part of an array by cell to zero. Only groups of several channels read its padding.
  INLINE void clear_cells(real* cells, Index block) const {
    fill_zeros(cells + block * cells_per_block(), group_size > 1 ? cells_per_block() : pixel_size());
  }

  // Returns the function that gives the activation's input at an offset of the run.
  INLINE auto prepare_affine(const PixelRun& run) const {
    const Vector mean = load(means + run.cell);
    const Vector scale = load(inverse_stds + run.cell) * load(weight + run.channel);
    const Vector shift = load(bias + run.channel);
    return [=, values = input.values, residual = residual](Index offset) INLINE_LAMBDA {
      Vector value = multiply_add(load(values + offset) - mean, scale, shift);
      return residual ? value + load(residual + offset) : value;
    };
  }
};

// Writes the activation's input for a tile to `target`, or its output if it only clamps.
static NOT_INLINED void normalize_tile(const NormArguments& shared, const NormTile tile, real* target) {
  const NormArguments args = shared;  // a copy, which the compiler knows that no store changes
  const Vector low = broadcast(args.only_clamps() ? args.activation.first : __builtin_nan(""));
  const Vector high = broadcast(args.only_clamps() ? args.activation.second : __builtin_nan(""));
  args.for_each_run(tile, [&](const PixelRun& run) INLINE_LAMBDA {
    auto affine = args.prepare_affine(run);
    run.for_each_pixel([&](Index offset) INLINE_LAMBDA {
      store(target + (offset - tile.start), clamp(affine(offset), low, high));
    });
  });
}

// Replaces each cell of a band, in two arrays, by the average over its group. With `adds_spread`, the second average
// gains the variance of the first array's values, so that cells' means and variances become their group's.
//
// The cells are transposed for this, so that vectors run along examples and a group may have any size.
static void average_groups(const NormArguments& args, Index first, Index last, real* firsts, real* seconds,
                           bool adds_spread) {
  const Index group_values = args.group_size * BLOCK;
  const Index band_values = (min(last * BLOCK, args.channels) - first * BLOCK) * BLOCK;
  const real count = args.group_size;
  real* first_rows = args.scratch;
  real* second_rows = args.scratch + (last - first) * SQUARE;
  for (Index start = 0; start < args.cells_per_block(); start += SQUARE) {
    for (Index block = first; block < last; block++) {
      const Index cell = block * args.cells_per_block() + start;
      transpose_square(firsts + cell, BLOCK, first_rows + (block - first) * SQUARE, BLOCK);
      transpose_square(seconds + cell, BLOCK, second_rows + (block - first) * SQUARE, BLOCK);
    }
    for (Index group = 0; group < band_values; group += group_values) {
      for (Index lane = group; lane < group + BLOCK; lane += LANES) {
        Vector first_sum = {};
        Vector second_sum = {};
        for (Index offset = lane; offset < lane + group_values; offset += BLOCK) {
          first_sum += load(first_rows + offset);
          second_sum += load(second_rows + offset);
        }
        const Vector first_average = first_sum / count;
        for (Index offset = lane; adds_spread && offset < lane + group_values; offset += BLOCK) {
          Vector deviation = load(first_rows + offset) - first_average;
          second_sum = multiply_add(deviation, deviation, second_sum);
        }
        const Vector second_average = second_sum / count;
        for (Index offset = lane; offset < lane + group_values; offset += BLOCK) {
          store(first_rows + offset, first_average);
          store(second_rows + offset, second_average);
        }
      }
    }
    for (Index block = first; block < last; block++) {
      const Index cell = block * args.cells_per_block() + start;
      transpose_square(first_rows + (block - first) * SQUARE, BLOCK, firsts + cell, BLOCK);
      transpose_square(second_rows + (block - first) * SQUARE, BLOCK, seconds + cell, BLOCK);
    }
  }
}

// Leaves the mean of each cell of a block in `means`, and its variance in `inverse_stds`. One pass is enough, since
// the values are summed relative to the mean of the cell's first run.
static NOT_INLINED void measure_cells(const NormArguments& shared, Index block) {
  const NormArguments args = shared;
  const real* values = args.input.values;
  real* sums = args.means;
  real* squares = args.inverse_stds;
  real* shifts = args.scratch;
  const Index first_cell = block * args.cells_per_block();
  args.clear_cells(sums, block);
  args.clear_cells(squares, block);
  const NormTile first_runs{block, block * args.input.block_stride, min(args.run_pixels, args.input.pixels)};
  args.for_each_run(first_runs, [&](const PixelRun& run) INLINE_LAMBDA {
    Vector sum = {};
    run.for_each_pixel([&](Index offset) INLINE_LAMBDA { sum += load(values + offset); });
    store(shifts + (run.cell - first_cell), sum * (1 / real(first_runs.pixels)));
  });
  args.for_each_run(args.whole_block(block), [&](const PixelRun& run) INLINE_LAMBDA {
    const Vector shift = load(shifts + (run.cell - first_cell));
    Vector sum = {};
    Vector square = {};
    run.for_each_pixel([&](Index offset) INLINE_LAMBDA {
      Vector shifted = load(values + offset) - shift;
      sum += shifted;
      square = multiply_add(shifted, shifted, square);
    });
    store(sums + run.cell, load(sums + run.cell) + sum);
    store(squares + run.cell, load(squares + run.cell) + square);
  });
  const real reciprocal = 1 / real(args.input.pixels);
  args.for_each_cell(block, block + 1, [&](Index cell, Index) INLINE_LAMBDA {
    Vector shifted_mean = load(sums + cell) * reciprocal;
    // Rounding may take the variance below zero.
    store(squares + cell, relu(load(squares + cell) * reciprocal - shifted_mean * shifted_mean));
    store(sums + cell, load(shifts + (cell - first_cell)) + shifted_mean);
  });
}

struct NormOutputArguments : NormArguments {
  real* output;  // laid out like `input`
};

// Writes the blocks of the output from `first` up to `last`, whose statistics are known.
static void write_output(const NormOutputArguments& args, Index first, Index last) {
  for (Index block = first; block < last; block++) {
    args.for_each_tile(block, [&](const NormTile& tile) INLINE_LAMBDA {
      real* output = args.output + tile.start;
      normalize_tile(args, tile, output);
      if (!args.only_clamps()) {
        activate_values(args.activation, output, output, tile.pixels * args.pixel_size());
      }
    });
  }
}

// Writes what `normalize` has written, from the statistics that it has left.
KERNEL(normalize_again, NormOutputArguments) {
  write_output(args, 0, args.input.blocks);
}

struct NormalizeArguments : NormOutputArguments {
  // Where the running mean and variance begin among the step's statistics, or -1 if there are none.
  Index running_mean;
  Index running_variance;
  double epsilon;
  double momentum;
};

// Moves a batch norm's running statistics towards those of one block, or puts them in the place of those.
static void exchange_running_statistics(const NormalizeArguments& args, real* statistics, Index block) {
  real* __restrict running_means = statistics + args.running_mean + block * BLOCK;
  real* __restrict running_variances = statistics + args.running_variance + block * BLOCK;
  real* __restrict means = args.means + block * args.cells_per_block();
  real* __restrict variances = args.inverse_stds + block * args.cells_per_block();
  const Index channels = min(BLOCK, args.channels - block * BLOCK);
  if (!args.measures) {
    for (Index lane = 0; lane < BLOCK; lane++) {
      means[lane] = lane < channels ? running_means[lane] : 0;
      variances[lane] = lane < channels ? running_variances[lane] : 0;
    }
    return;
  }
  const real momentum = args.momentum;
  const real correction = real(args.input.pixels) / (args.input.pixels - 1);
  for (Index lane = 0; lane < channels; lane++) {
    running_means[lane] += momentum * (means[lane] - running_means[lane]);
    running_variances[lane] += momentum * (variances[lane] * correction - running_variances[lane]);
  }
}

// Writes activation((input - mean) / std · weight + bias + residual) to `output`, for maps of one shape.
KERNEL(normalize, NormalizeArguments) {
  for (Index first = 0; first < args.input.blocks; first += args.band_blocks) {
    const Index last = min(first + args.band_blocks, args.input.blocks);
    for (Index block = first; args.measures && block < last; block++) {
      measure_cells(args, block);
    }
    if (args.group_size > 1) {
      average_groups(args, first, last, args.means, args.inverse_stds, true);
    }
    if (args.running_mean >= 0) {
      exchange_running_statistics(args, step.statistics, first);
    }
    args.for_each_cell(first, last, [&](Index cell, Index channel) INLINE_LAMBDA {
      Vector inverse_std = 1 / square_root(load(args.inverse_stds + cell) + real(args.epsilon));
      store(args.inverse_stds + cell, clear_padding(inverse_std, channel, args.channels));
    });
    write_output(args, first, last);
  }
}

struct NormalizeBackwardArguments : NormArguments {
  real* output_gradient;  // taken back through the activation in place, which makes it the residual's gradient too
  real* input_gradient;   // may be `output_gradient`; null where nothing before this layer trains
  Index accumulates;      // whether `input_gradient` holds another layer's share already
  // These two are by channel, and null where the parameter does not train.
  real* weight_gradient;
  real* bias_gradient;
  // Scratch by cell, for the sums of the gradient and of its products with the standardized input.
  real* sums;
  real* products;
};

// Takes a block of `output_gradient` back through the activation, whose input it computes again, and sums it by cell.
static NOT_INLINED void sum_gradient(const NormalizeBackwardArguments& shared, Index block) {
  const NormalizeBackwardArguments args = shared;
  const Vector low = broadcast(args.activation.first);
  const Vector high = broadcast(args.activation.second);
  const bool clamps = args.only_clamps() && !__builtin_isnan(args.activation.first);
  args.clear_cells(args.sums, block);
  args.clear_cells(args.products, block);
  args.for_each_tile(block, [&](const NormTile& tile) INLINE_LAMBDA {
    if (!args.only_clamps()) {
      normalize_tile(shared, tile, args.scratch);
      multiply_by_slopes(shared.activation, args.scratch, args.output_gradient + tile.start,
                         tile.pixels * args.pixel_size());
    }
    args.for_each_run(tile, [&](const PixelRun& run) INLINE_LAMBDA {
      auto affine = args.prepare_affine(run);
      const Vector mean = load(args.means + run.cell);
      Vector sum = {};
      Vector product = {};
      run.for_each_pixel([&](Index offset) INLINE_LAMBDA {
        Vector gradient = load(args.output_gradient + offset);
        Vector centred = load(args.input.values + offset) - mean;
        if (clamps) {
          Vector value = affine(offset);
          gradient = value <= low ? Vector{} : gradient;
          gradient = value >= high ? Vector{} : gradient;
          store(args.output_gradient + offset, gradient);
        }
        sum += gradient;
        product = multiply_add(gradient, centred, product);
      });
      store(args.sums + run.cell, load(args.sums + run.cell) + sum);
      store(args.products + run.cell,
            multiply_add(product, load(args.inverse_stds + run.cell), load(args.products + run.cell)));
    });
  });
}

// Adds `scale` times the sum over the examples of a block's cells to an array by channel, unless that is null.
static void add_over_examples(const NormArguments& args, Index block, const real* cells, real scale, real* target) {
  for (int lane = 0; target && lane < BLOCK; lane += LANES) {
    Vector total = {};
    for (Index offset = lane; offset < args.pixel_size(); offset += BLOCK) {
      total += load(cells + block * args.cells_per_block() + offset);
    }
    real* address = target + block * BLOCK + lane;
    store(address, multiply_add(broadcast(scale), total, load(address)));
  }
}

// Writes a block of `input_gradient`. `sums` and `products` hold what reaches each cell through its mean and variance.
static NOT_INLINED void write_input_gradient(const NormalizeBackwardArguments& shared, Index block) {
  const NormalizeBackwardArguments args = shared;
  args.for_each_run(args.whole_block(block), [&](const PixelRun& run) INLINE_LAMBDA {
    const Vector mean = load(args.means + run.cell);
    const Vector inverse_std = load(args.inverse_stds + run.cell);
    const Vector scale = inverse_std * load(args.weight + run.channel);
    const Vector through_mean = inverse_std * load(args.sums + run.cell);
    const Vector through_variance = inverse_std * load(args.products + run.cell) * inverse_std;
    run.for_each_pixel([&](Index offset) INLINE_LAMBDA {
      Vector gradient = multiply_add(load(args.input.values + offset) - mean, through_variance, through_mean);
      gradient = multiply_add(load(args.output_gradient + offset), scale, gradient);
      store(args.input_gradient + offset, args.accumulates ? gradient + load(args.input_gradient + offset) : gradient);
    });
  });
}

// Takes `output_gradient` back through a norm, to the gradients of its input, weight and bias. The gradients of the
// output and the input are laid out like `input`.
KERNEL(normalize_backward, NormalizeBackwardArguments) {
  const real factor = -1 / real(args.input.pixels);
  for (Index first = 0; first < args.input.blocks; first += args.band_blocks) {
    const Index last = min(first + args.band_blocks, args.input.blocks);
    for (Index block = first; block < last; block++) {
      sum_gradient(args, block);
      add_over_examples(args, block, args.sums, step.gradient_weight, args.bias_gradient);
      add_over_examples(args, block, args.products, step.gradient_weight, args.weight_gradient);
    }
    if (!args.input_gradient) continue;
    args.for_each_cell(first, last, [&](Index cell, Index channel) INLINE_LAMBDA {
      const Vector scale = load(args.weight + channel) * factor;
      store(args.sums + cell, args.measures ? load(args.sums + cell) * scale : Vector{});
      store(args.products + cell, args.measures ? load(args.products + cell) * scale : Vector{});
    });
    if (args.group_size > 1) {
      average_groups(args, first, last, args.sums, args.products, false);
    }
    for (Index block = first; block < last; block++) {
      write_input_gradient(args, block);
    }
  }
}
