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
  // [pixel before the pooling][column]: the offset of the first example in the input, or -1 for padding.
  const Index* input_offsets;
  Index taps;
  // Scratch for the weights and for their gradient, each as [block of outputs][column][output][input].
  real* transposed;
  real* transposed_gradient;
};

// A set of a patch's rows, or of its channels.
using BitSet = __UINT64_TYPE__;
constexpr int PATCH_SIDE = 64;
// The columns that the registers hold accumulators for.
constexpr int MAX_COLUMNS = 6;

using PatchMatrix = real[PATCH_SIDE][PATCH_SIDE];

// A copy of at most PATCH_SIDE rows and PATCH_SIDE channels of the pooled gradient, padded with zeros.
struct GradientPatch {
  PatchMatrix gradients;              // [row][channel]
  PatchMatrix argmax;                 // [row][channel]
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

  // Writes both matrices as [channel][row].
  void transpose_into(PatchMatrix& target_gradients, PatchMatrix& target_argmax) const {
    for (int row = 0; row < PATCH_SIDE; row += BLOCK) {
      for (int channel = 0; channel < channels; channel += BLOCK) {
        transpose_square(&gradients[row][channel], PATCH_SIDE, &target_gradients[channel][row], PATCH_SIDE);
        transpose_square(&argmax[row][channel], PATCH_SIDE, &target_argmax[channel][row], PATCH_SIDE);
      }
    }
  }
};

template <int... LANE>
INLINE BitSet find_equal(const real* values, real value, LaneSequence<LANE...>) {
  using Mask = decltype(Vector{} < Vector{});
  constexpr int LANE_BITS = 32;  // all that a lane of a float's mask has
  BitSet matches = 0;
  UNROLLED for (int first = 0; first < PATCH_SIDE; first += LANE_BITS) {
    Mask lane_matches = {};
    UNROLLED for (int offset = 0; offset < LANE_BITS; offset += LANES) {
      lane_matches |= (load(values + first + offset) == value) & (Mask{1 << LANE...} << offset);
    }
    matches |= BitSet(unsigned((lane_matches[LANE] | ...))) << first;
  }
  return matches;
}

// Returns the set of those among PATCH_SIDE values that equal `value`.
INLINE BitSet find_equal(const real* values, real value) {
  return find_equal(values, value, MakeLaneSequence<LANES>{});
}

// The channels of one row of a patch that have a gradient, and whose maximum came from the same pixel.
struct ArgmaxGroup {
  BitSet channels;
  int row;
  int pixel;
};

// Adds a patch's share of the input's gradient, for COLUMNS columns.
template <int COLUMNS>
static void add_sparse_input_gradient(const SparseBackwardArguments& args, const GradientPatch& patch,
                                      const ArgmaxGroup* groups, Index count, Index first_column) {
  const Index columns = args.taps * args.input.blocks;
  const real* transposed = args.transposed + (patch.block * columns + first_column) * SQUARE;
  real* const input_gradient = args.input_gradient;
  for (const ArgmaxGroup* group = groups; group < groups + count; group++) {
    Vector sums[COLUMNS][VECTORS_PER_BLOCK] = {};
    real padding[BLOCK] = {};
    real* targets[COLUMNS];
    const Index* offsets = args.input_offsets + group->pixel * columns + first_column;
    const real* gradients = patch.gradients[group->row];
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      targets[c] = offsets[c] < 0 ? padding : input_gradient + offsets[c] + patch.example_offsets[group->row];
    }
    for (BitSet remaining = group->channels; remaining; remaining &= remaining - 1) {
      const unsigned channel = __builtin_ctzll(remaining);
      const real* weights = transposed + channel / BLOCK * columns * SQUARE + channel % BLOCK * BLOCK;
      const Vector gradient = broadcast(gradients[channel]);
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
          sums[c][lane / LANES] = multiply_add(gradient, load(weights + c * SQUARE + lane), sums[c][lane / LANES]);
        }
      }
    }
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
        store(targets[c] + lane, load(targets[c] + lane) + sums[c][lane / LANES]);
      }
    }
  }
}

// Adds a patch's share of the weights' gradient to `transposed_gradient`, for COLUMNS columns. The two matrices are
// [channel][row], and `nonzero_rows` is by channel.
template <int COLUMNS>
static void add_sparse_weight_gradient(const SparseBackwardArguments& args, const GradientPatch& patch,
                                       const PatchMatrix& gradients, const PatchMatrix& argmax,
                                       const BitSet* nonzero_rows, Index first_column) {
  static constexpr real padding[BLOCK] = {};
  const Index columns = args.taps * args.input.blocks;
  for (Index channel = 0; channel < patch.channels; channel++) {
    Vector sums[COLUMNS][VECTORS_PER_BLOCK] = {};
    for (BitSet remaining = nonzero_rows[channel]; remaining; remaining &= remaining - 1) {
      const int row = __builtin_ctzll(remaining);
      const Index* offsets = args.input_offsets + Index(argmax[channel][row]) * columns + first_column;
      const real* input = args.input.values + patch.example_offsets[row];
      const Vector gradient = broadcast(gradients[channel][row]);
      UNROLLED for (int c = 0; c < COLUMNS; c++) {
        UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
          const real* column = offsets[c] < 0 ? padding : input + offsets[c];
          sums[c][lane / LANES] = multiply_add(gradient, load(column + lane), sums[c][lane / LANES]);
        }
      }
    }
    real* target = args.transposed_gradient + ((patch.block + channel / BLOCK) * columns + first_column) * SQUARE +
                   channel % BLOCK * BLOCK;
    UNROLLED for (int c = 0; c < COLUMNS; c++) {
      UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
        store(target + c * SQUARE + lane, load(target + c * SQUARE + lane) + sums[c][lane / LANES]);
      }
    }
  }
}

// Calls `body(first column, Constant<columns>)` for the columns up to `last`, with as many at a time as it can.
template <int COLUMNS = MAX_COLUMNS, class Body>
INLINE void for_each_column_tile(Index first, Index last, Body body) {
  for (; first + COLUMNS <= last; first += COLUMNS) {
    body(first, Constant<COLUMNS>{});
  }
  if constexpr (COLUMNS > 1) {
    for_each_column_tile<COLUMNS - 1>(first, last, body);
  }
}

// Takes the gradient of a pooled map back through the max pooling and the convolution before it, to the gradients of
// the convolution's input and weights. The maps and the weights are laid out as for `convolve_backward`.
KERNEL(sparse_backward, SparseBackwardArguments) {
  const Map& pooled = args.output_gradient;
  const Index input_blocks = args.input.blocks;
  const Index columns = input_blocks * args.taps;
  // Returns the offset among the weights of a square of the transposed weights.
  auto locate_weights = [&](Index square) {
    return (square / columns * columns + square % args.taps * input_blocks + square % columns / args.taps) * SQUARE;
  };
  for (Index square = 0; args.input_gradient && square < pooled.blocks * columns; square++) {
    transpose_square(args.weights + locate_weights(square), BLOCK, args.transposed + square * SQUARE, BLOCK);
  }
  if (args.input_gradient && !args.accumulates) {
    args.input_gradient_map().clear();
  }
  if (args.weight_gradient) {
    fill_zeros(args.transposed_gradient, pooled.blocks * columns * SQUARE);
  }

  for (Index first_row = 0; first_row < pooled.rows(); first_row += PATCH_SIDE) {
    for (Index block = 0; block < pooled.blocks; block += PATCH_SIDE / BLOCK) {
      GradientPatch patch;
      patch.fill(args, first_row, block);
      if (args.input_gradient) {
        ArgmaxGroup groups[PATCH_SIDE * PATCH_SIDE];
        Index count = 0;
        for (int row = 0; row < patch.rows; row++) {
          BitSet ungrouped = ~find_equal(patch.gradients[row], 0);
          while (ungrouped) {
            const real pixel = patch.argmax[row][__builtin_ctzll(ungrouped)];
            groups[count] = {ungrouped & find_equal(patch.argmax[row], pixel), row, int(pixel)};
            ungrouped &= ~groups[count].channels;
            count++;
          }
        }
        for_each_column_tile(0, columns, [&](Index first, auto width) {
          add_sparse_input_gradient<decltype(width)::VALUE>(args, patch, groups, count, first);
        });
      }
      if (args.weight_gradient) {
        PatchMatrix gradients;
        PatchMatrix argmax;
        BitSet nonzero_rows[PATCH_SIDE];
        patch.transpose_into(gradients, argmax);
        for (int channel = 0; channel < patch.channels; channel++) {
          nonzero_rows[channel] = ~find_equal(gradients[channel], 0);
        }
        for_each_column_tile(0, columns, [&](Index first, auto width) {
          add_sparse_weight_gradient<decltype(width)::VALUE>(args, patch, gradients, argmax, nonzero_rows, first);
        });
      }
    }
  }

  const Vector scale = broadcast(args.gradient_scale(step));
  for (Index square = 0; args.weight_gradient && square < pooled.blocks * columns; square++) {
    real gradient[SQUARE];
    real* target = args.weight_gradient + locate_weights(square);
    transpose_square(args.transposed_gradient + square * SQUARE, BLOCK, gradient, BLOCK);
    for (int offset = 0; offset < SQUARE; offset += LANES) {
      store(target + offset, multiply_add(scale, load(gradient + offset), load(target + offset)));
    }
  }
}
