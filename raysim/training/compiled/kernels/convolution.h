// Direct convolutions and linear layers, as implicit GEMMs: no im2col matrix is ever built.
//
// A tap is one position of the convolution's window. The partner of an output pixel under a tap is the input pixel
// that it reads there, and the other way round. Taps that meet padding are skipped.
// Weights are [block of outputs][tap][block of inputs][input][output].
#pragma once
#include "gemm.h"
#include "kernel.h"

// A run is consecutive pixels whose partners under each tap are consecutive too, so that one product covers them all.
// Each row of the table has a run's first pixel, its number of pixels, and for each tap its first partner, or -1.
struct RunTable {
  enum Column { FIRST_PIXEL, PIXELS, PARTNERS };

  const int* table;
  Index count;
  Index taps;
};

// The rows that stay in the L2 cache while all the weights pass over them. convolution_algorithms.py mirrors it.
constexpr Index CHUNK_ROWS = 192;

// At most CHUNK_ROWS rows of a map, as slices of runs.
struct Chunk {
  struct Slice {
    Index first_row;
    Index rows;
    Index rows_into_run;  // the rows of its run that come before it
    const int* partners;  // those of its run, by tap
  };

  Slice slices[CHUNK_ROWS];
  int count = 0;
  Index rows = 0;

  const Slice* begin() const { return slices; }
  const Slice* end() const { return slices + count; }
};

// Cuts the runs into chunks, and calls `body(chunk)` for each.
template <class Body>
INLINE void for_each_chunk(const RunTable& runs, Index examples, Body body) {
  Chunk chunk;
  for (const int* run = runs.table; run < runs.table + runs.count * (runs.taps + RunTable::PARTNERS);
       run += runs.taps + RunTable::PARTNERS) {
    Index run_rows = run[RunTable::PIXELS] * examples;
    Index slices = ceil_div(run_rows, CHUNK_ROWS);
    for (Index slice = 0; slice < slices; slice++) {
      Index start = run_rows * slice / slices;
      Index rows = run_rows * (slice + 1) / slices - start;
      if (chunk.rows + rows > CHUNK_ROWS) {
        body(chunk);
        chunk.rows = 0;
        chunk.count = 0;
      }
      chunk.slices[chunk.count++] = {run[RunTable::FIRST_PIXEL] * examples + start, rows, start,
                                     run + RunTable::PARTNERS};
      chunk.rows += rows;
    }
  }
  body(chunk);
}

// Computes the panel of `target` that begins at `block`, in the chunk's rows, from all the channels of `source`.
// The caller sets in `gemm` how the sums begin and end.
static void convolve_panel(const Chunk& chunk, Index taps, const Map& source, Index channels, const real* weights,
                           const Map& target, Index block, Gemm gemm) {
  gemm.left = source.values;
  gemm.left_stride = source.block_stride;
  gemm.right = weights;
  gemm.right_stride = taps * source.blocks * SQUARE;
  gemm.blocks = min(PANEL_BLOCKS, target.blocks - block);
  gemm.result_stride = target.block_stride;
  for (const auto& slice : chunk) {
    gemm.result = target.row(block, slice.first_row);
    gemm.rows = slice.rows;
    BlockedGemm product(gemm);
    for (Index tap = 0; tap < taps; tap++) {
      Index partner = slice.partners[tap];
      if (partner >= 0) {
        Index source_row = partner * source.examples + slice.rows_into_run;
        product.add({source_row * BLOCK, tap * source.blocks * SQUARE, channels});
      }
    }
    product.finish();
  }
}

// The arguments that the forward kernels of all convolution algorithms begin with.
struct ForwardArguments {
  Map input;
  Map output;
  Index input_channels;
  const real* weights;
  const real* bias;  // may be null
  Index has_relu;
};

struct ConvolveArguments : ForwardArguments {
  RunTable runs;  // of the output's pixels
};

// Writes the convolution of the map `input` to the map `output`, with its bias and ReLU.
KERNEL(convolve, ConvolveArguments) {
  for_each_chunk(args.runs, args.input.examples, [&](const Chunk& chunk) {
    for (Index block = 0; block < args.output.blocks; block += PANEL_BLOCKS) {
      Gemm gemm{};
      gemm.bias = args.bias ? args.bias + block * BLOCK : nullptr;
      gemm.has_relu = args.has_relu;
      const real* weights = args.weights + block * args.runs.taps * args.input.blocks * SQUARE;
      convolve_panel(chunk, args.runs.taps, args.input, args.input_channels, weights, args.output, block, gemm);
    }
  });
}

// The arguments that the backward kernels of all convolution algorithms begin with.
struct BackwardArguments {
  Map input;
  Map output_gradient;
  Index input_channels;
  Index output_channels;
  real* input_gradient;  // laid out like `input`; null where nothing before this layer trains
  Index accumulates;     // whether `input_gradient` holds another layer's share already
  real* weights;
  // This is laid out like the weights, and is null where they do not train. If there is only one chunk, it may be the
  // weights themselves, which then take a step of plain SGD.
  real* weight_gradient;

  Map input_gradient_map() const {
    return {input_gradient, input.blocks, input.pixels, input.examples, input.block_stride};
  }

  // Returns the factor with which the gradient is added to `weight_gradient`.
  real gradient_scale(const StepState& step) const {
    return weight_gradient == weights ? -step.learning_rate : step.gradient_weight;
  }
};

struct ConvolveBackwardArguments : BackwardArguments {
  RunTable runs;  // of the input's pixels
  // Scratch for the weights as [block of inputs][tap][block of outputs][output][input]. With only one chunk, it needs
  // room for just one panel of inputs.
  real* transposed;
};

// Adds `scale` times the chunk's share of the weights' gradient, for one block of input channels.
static void add_weight_gradient(const ConvolveBackwardArguments& args, const Chunk& chunk, Index block, real scale) {
  const Map& input = args.input;
  const Map& gradient = args.output_gradient;
  Gemm gemm{input.row(block, 0), gradient.values};
  gemm.blocks = gradient.blocks;
  gemm.rows = min(BLOCK, args.input_channels - block * BLOCK);
  gemm.adds_scaled = true;
  gemm.scale = scale;
  gemm.right_stride = gradient.block_stride;
  gemm.result_stride = args.runs.taps * input.blocks * SQUARE;
  for (Index tap = 0; tap < args.runs.taps; tap++) {
    Segment segments[CHUNK_ROWS];
    int count = 0;
    for (const auto& slice : chunk) {
      Index partner = slice.partners[tap];
      if (partner >= 0) {
        segments[count++] = {slice.first_row * BLOCK, (partner * input.examples + slice.rows_into_run) * BLOCK,
                             slice.rows};
      }
    }
    const Index offset = (tap * input.blocks + block) * SQUARE;
    gemm.result = args.weight_gradient + offset;
    // The next panel's weights lie far apart, where the processor would not guess.
    gemm.prefetch = chunk.rows == input.rows() ? args.weights + offset + PANEL_BLOCKS * SQUARE : nullptr;
    if (count) {
      run_transposed_gemm(gemm, segments, count);
    }
  }
}

// Takes the map `output_gradient` back through a convolution, to the gradients of its input and of its weights.
// Both gradients of a panel of input channels follow each other, so that its weights are fetched once.
KERNEL(convolve_backward, ConvolveBackwardArguments) {
  const Index taps = args.runs.taps;
  const Index input_blocks = args.input.blocks;
  const Index output_blocks = args.output_gradient.blocks;
  // The first chunk transposes the weights, and keeps all the panels only if other chunks follow.
  const Index transposed_stride = args.input.rows() > CHUNK_ROWS ? taps * output_blocks * SQUARE : 0;
  bool is_first_chunk = true;
  for_each_chunk(args.runs, args.input.examples, [&](const Chunk& chunk) {
    for (Index block = 0; block < input_blocks; block += PANEL_BLOCKS) {
      Index blocks = min(PANEL_BLOCKS, input_blocks - block);
      if (args.input_gradient) {
        real* transposed = args.transposed + block * transposed_stride;
        for (Index in = 0; is_first_chunk && in < blocks; in++) {
          for (Index tap = 0; tap < taps; tap++) {
            for (Index out = 0; out < output_blocks; out++) {
              transpose_square(args.weights + ((out * taps + tap) * input_blocks + block + in) * SQUARE, BLOCK,
                               transposed + ((in * taps + tap) * output_blocks + out) * SQUARE, BLOCK);
            }
          }
        }
        Gemm gemm{};
        gemm.resumes = args.accumulates;
        convolve_panel(chunk, taps, args.output_gradient, args.output_channels, transposed, args.input_gradient_map(),
                       block, gemm);
      }
      for (Index in = 0; args.weight_gradient && in < blocks; in++) {
        add_weight_gradient(args, chunk, block + in, args.gradient_scale(step));
      }
    }
    is_first_chunk = false;
  });
}

struct FillRowsArguments {
  Map target;
  const real* bias;  // by channel
};

// Writes a bias to every row of the map `target`, for a kernel that can only add to it.
KERNEL(fill_rows, FillRowsArguments) {
  for (Index block = 0; block < args.target.blocks; block++) {
    for (Index row = 0; row < args.target.rows(); row++) {
      copy_block(args.target.row(block, row), args.bias + block * BLOCK);
    }
  }
}
