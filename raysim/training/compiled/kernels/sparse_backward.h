// The backward pass of a convolution whose output is only max-pooled.
//
// Only the maximum of each window has a gradient, and after ReLU and dropout most of those are zero. So this goes
// through the others one by one, with vectors along the input's channels.
//
// A column is one block of input channels under one tap, as in an im2col matrix. They are ordered [block][tap].
#pragma once
#include "convolution.h"

// Here `output_gradient` is the gradient of the pooled map.
struct SparseBackwardArguments : BackwardArguments {
  const real* argmax;  // as `max_pool` wrote it
  // These number the pixels of the input with its padding around it.
  Index padded_pixels;
  const int* places;   // by input pixel
  const int* origins;  // by pixel before the pooling: the first one in its window
  const int* steps;    // by tap: how far that lies from the first
  Index taps;
  // Scratch for a copy of the input with its padding, and for its gradient. Both are null if there is no padding.
  real* padded_input;
  real* padded_gradient;
  // Scratch for the weights and for their gradient, each as [output][column][input].
  real* transposed;
  real* transposed_gradient;

  Index count_columns() const { return taps * input.blocks; }

  // Returns the map with the padding, if `padded` is not null, and otherwise `values` as a map like the input.
  Map choose_map(real* values, real* padded) const {
    if (!padded) return {values, input.blocks, input.pixels, input.examples, input.block_stride};
    return {padded, input.blocks, padded_pixels, input.examples, padded_pixels * input.examples * BLOCK};
  }

  // Returns the offset in such a map from the first column of a window to another.
  Index locate_column(const Map& map, Index column) const {
    return map.pixel(column / taps, steps[column % taps]) - map.values;
  }
};

// Copies the real pixels of a padded map from a map like the input or, unless `pads`, to it.
static void copy_real_pixels(const SparseBackwardArguments& args, const Map& map, const Map& padded, bool pads) {
  for (Index block = 0; block < map.blocks; block++) {
    for (Index pixel = 0; pixel < map.pixels; pixel++) {
      real* inner = map.pixel(block, pixel);
      real* outer = padded.pixel(block, args.places[pixel]);
      __builtin_memcpy(pads ? outer : inner, pads ? inner : outer, map.examples * BLOCK * sizeof(real));
    }
  }
}

// A set of a patch's rows, or of its channels.
using BitSet = __UINT64_TYPE__;
constexpr int PATCH_SIDE = 64;
// The columns that go through a patch together. They decide the order of the sums, so every processor has as many.
constexpr int MAX_COLUMNS = 9;

using PatchMatrix = real[PATCH_SIDE][PATCH_SIDE];

// A copy of at most PATCH_SIDE rows and PATCH_SIDE channels of the pooled gradient, padded with zeros.
struct GradientPatch {
  alignas(64) PatchMatrix gradients;  // [row][channel]
  alignas(64) PatchMatrix argmax;     // [row][channel]
  Index example_offsets[PATCH_SIDE];  // by row, the offset of its example in a pixel
  Index block;
  Index rows;
  Index channels;

  void fill(const SparseBackwardArguments& args, Index first_row, Index first_block) {
    const Map& pooled = args.output_gradient;
    block = first_block;
    rows = min(PATCH_SIDE, pooled.rows() - first_row);
    channels = min(PATCH_SIDE, args.output_channels - block * BLOCK);
    if (rows < PATCH_SIDE || channels < PATCH_SIDE) {
      fill_zeros(*gradients, PATCH_SIDE * PATCH_SIDE);
      fill_zeros(*argmax, PATCH_SIDE * PATCH_SIDE);
    }
    for (Index row = 0; row < rows; row++) {
      example_offsets[row] = (first_row + row) % pooled.examples * BLOCK;
      for (Index channel = 0; channel < channels; channel += BLOCK) {
        Index offset = pooled.row(block + channel / BLOCK, first_row + row) - pooled.values;
        copy_block(gradients[row] + channel, pooled.values + offset);
        copy_block(argmax[row] + channel, args.argmax + offset);
      }
    }
  }
};

// Returns the set of those among PATCH_SIDE values that equal `value`.
INLINE BitSet find_equal(const real* values, real value) {
  BitSet matches = 0;
  UNROLLED for (int first = 0; first < PATCH_SIDE; first += LANES) {
    matches |= BitSet(find_equal_lanes(load(values + first), broadcast(value))) << first;
  }
  return matches;
}

// The channels of one row of a patch that have a gradient, and whose maximum came from the same pixel.
struct ArgmaxGroup {
  BitSet channels;
  int row;
  int origin;
};

// Lists a patch's groups by their size, so that the processor can guess where the loop over each ends. Returns their
// number.
static Index list_groups(const SparseBackwardArguments& args, const GradientPatch& patch, ArgmaxGroup* sorted) {
  ArgmaxGroup groups[PATCH_SIDE * PATCH_SIDE];
  int starts[PATCH_SIDE + 2] = {};
  Index count = 0;
  for (int row = 0; row < patch.rows; row++) {
    for (BitSet ungrouped = ~find_equal(patch.gradients[row], 0); ungrouped; count++) {
      const real pixel = patch.argmax[row][__builtin_ctzll(ungrouped)];
      const BitSet channels = ungrouped & find_equal(patch.argmax[row], pixel);
      groups[count] = {channels, row, args.origins[int(pixel)]};
      starts[__builtin_popcountll(channels) + 1]++;
      ungrouped &= ~channels;
    }
  }
  for (int size = 1; size <= PATCH_SIDE; size++) {
    starts[size] += starts[size - 1];
  }
  for (Index i = 0; i < count; i++) {
    sorted[starts[__builtin_popcountll(groups[i].channels)]++] = groups[i];
  }
  return count;
}

// Adds a patch's share of the input's gradient to `target`, for COLUMNS columns and one vector of each block.
template <int COLUMNS>
static NOT_INLINED void add_sparse_input_gradient(const SparseBackwardArguments& args, const GradientPatch& patch,
                                                  const ArgmaxGroup* groups, Index count, const Map target,
                                                  Index first_column, int lane) {
  const Index channel_stride = args.count_columns() * BLOCK;
  const real* transposed = args.transposed + patch.block * BLOCK * channel_stride + first_column * BLOCK + lane;
  Index offsets[COLUMNS];
  for (int c = 0; c < COLUMNS; c++) {
    offsets[c] = args.locate_column(target, first_column + c) + lane;
  }
  for (const ArgmaxGroup* group = groups; group < groups + count; group++) {
    Vector sums[COLUMNS] = {};
    const real* gradients = patch.gradients[group->row];
    for (BitSet remaining = group->channels; remaining; remaining &= remaining - 1) {
      const Index channel = __builtin_ctzll(remaining);
      const real* weights = transposed + channel * channel_stride;
      const Vector gradient = broadcast(gradients[channel]);
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        sums[c] = multiply_add(gradient, load(weights + c * BLOCK), sums[c]);
      }
    }
    real* window = target.pixel(0, group->origin) + patch.example_offsets[group->row];
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      store(window + offsets[c], load(window + offsets[c]) + sums[c]);
    }
  }
}

// A patch's gradients that are not zero, channel by channel.
struct GradientList {
  real gradients[PATCH_SIDE * PATCH_SIDE];
  Index windows[PATCH_SIDE * PATCH_SIDE];  // the offset in the input of each one's first column
  int starts[PATCH_SIDE + 1];              // by channel

  void fill(const SparseBackwardArguments& args, const GradientPatch& patch) {
    alignas(64) PatchMatrix by_channel;
    for (int row = 0; row < PATCH_SIDE; row += BLOCK) {
      for (int channel = 0; channel < patch.channels; channel += BLOCK) {
        transpose_square(&patch.gradients[row][channel], PATCH_SIDE, &by_channel[channel][row], PATCH_SIDE);
      }
    }
    const Index pixel_stride = args.input.examples * BLOCK;
    const int* origins = args.origins;
    int count = 0;
    for (int channel = 0; channel < patch.channels; channel++) {
      starts[channel] = count;
      for (BitSet remaining = ~find_equal(by_channel[channel], 0); remaining; remaining &= remaining - 1) {
        const Index row = __builtin_ctzll(remaining);
        gradients[count] = by_channel[channel][row];
        windows[count++] = origins[Index(patch.argmax[row][channel])] * pixel_stride + patch.example_offsets[row];
      }
    }
    starts[patch.channels] = count;
  }
};

// Adds a patch's share of the weights' gradient to `transposed_gradient`, for COLUMNS columns and one vector of each
// block.
template <int COLUMNS>
static NOT_INLINED void add_sparse_weight_gradient(const SparseBackwardArguments& args, const GradientPatch& patch,
                                                   const GradientList& list, const Map input, Index first_column,
                                                   int lane) {
  const Index channel_stride = args.count_columns() * BLOCK;
  real* target = args.transposed_gradient + patch.block * BLOCK * channel_stride + first_column * BLOCK + lane;
  const real* columns[COLUMNS];
  for (int c = 0; c < COLUMNS; c++) {
    columns[c] = input.values + args.locate_column(input, first_column + c) + lane;
  }
  for (Index channel = 0; channel < patch.channels; channel++, target += channel_stride) {
    Vector sums[COLUMNS] = {};
    for (Index i = list.starts[channel]; i < list.starts[channel + 1]; i++) {
      const Vector gradient = broadcast(list.gradients[i]);
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        sums[c] = multiply_add(gradient, load(columns[c] + list.windows[i]), sums[c]);
      }
    }
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      store(target + c * BLOCK, load(target + c * BLOCK) + sums[c]);
    }
  }
}

// Calls `body(first column, lane, Constant<columns>)` for the columns up to `last`, with as many at a time as it can.
template <int COLUMNS = MAX_COLUMNS, class Body>
INLINE void for_each_column_tile(Index first, Index last, Body body) {
  for (; first + COLUMNS <= last; first += COLUMNS) {
    for (int lane = 0; lane < BLOCK; lane += LANES) {
      body(first, lane, Constant<COLUMNS>{});
    }
  }
  if constexpr (COLUMNS > 1) {
    for_each_column_tile<COLUMNS / 2>(first, last, body);
  }
}

// Calls `body(offset among the weights, offset among the transposed weights)` for each square.
template <class Body>
INLINE void for_each_square(const SparseBackwardArguments& args, Body body) {
  const Index columns = args.count_columns();
  for (Index out = 0; out < args.output_gradient.blocks; out++) {
    for (Index in = 0; in < args.input.blocks; in++) {
      for (Index tap = 0; tap < args.taps; tap++) {
        body((out * columns + tap * args.input.blocks + in) * SQUARE,
             out * columns * SQUARE + (in * args.taps + tap) * BLOCK);
      }
    }
  }
}

// Takes the gradient of a pooled map back through the max pooling and the convolution before it, to the gradients of
// the convolution's input and weights. The maps and the weights are laid out as for `convolve_backward`.
KERNEL(sparse_backward, SparseBackwardArguments) {
  const Map& pooled = args.output_gradient;
  const Index columns = args.count_columns();
  const Map input = args.choose_map(args.input.values, args.padded_input);
  const Map input_gradient = args.choose_map(args.input_gradient, args.padded_gradient);
  if (args.input_gradient) {
    for_each_square(args, [&](Index packed, Index transposed) {
      transpose_square(args.weights + packed, BLOCK, args.transposed + transposed, columns * BLOCK);
    });
    if (args.padded_gradient || !args.accumulates) {
      input_gradient.clear();
    }
    if (args.padded_gradient && args.accumulates) {
      copy_real_pixels(args, args.input_gradient_map(), input_gradient, true);
    }
  }
  if (args.weight_gradient) {
    fill_zeros(args.transposed_gradient, pooled.blocks * columns * SQUARE);
    if (args.padded_input) {
      input.clear();
      copy_real_pixels(args, args.input, input, true);
    }
  }

  for (Index first_row = 0; first_row < pooled.rows(); first_row += PATCH_SIDE) {
    for (Index block = 0; block < pooled.blocks; block += PATCH_SIDE / BLOCK) {
      GradientPatch patch;
      patch.fill(args, first_row, block);
      if (args.input_gradient) {
        ArgmaxGroup groups[PATCH_SIDE * PATCH_SIDE];
        const Index count = list_groups(args, patch, groups);
        for_each_column_tile(0, columns, [&](Index first, int lane, auto width) {
          add_sparse_input_gradient<width.VALUE>(args, patch, groups, count, input_gradient, first, lane);
        });
      }
      if (args.weight_gradient) {
        GradientList list;
        list.fill(args, patch);
        for_each_column_tile(0, columns, [&](Index first, int lane, auto width) {
          add_sparse_weight_gradient<width.VALUE>(args, patch, list, input, first, lane);
        });
      }
    }
  }

  if (args.input_gradient && args.padded_gradient) {
    copy_real_pixels(args, args.input_gradient_map(), input_gradient, false);
  }
  if (!args.weight_gradient) return;
  const Vector scale = broadcast(args.gradient_scale(step));
  for_each_square(args, [&](Index packed, Index transposed) {
    real gradient[SQUARE];
    real* target = args.weight_gradient + packed;
    transpose_square(args.transposed_gradient + transposed, columns * BLOCK, gradient, BLOCK);
    for (int offset = 0; offset < SQUARE; offset += LANES) {
      store(target + offset, multiply_add(scale, load(gradient + offset), load(target + offset)));
    }
  });
}
