// Copies that change the layout: from PyTorch's to that of maps and back, and from some channels to others.
#pragma once
#include "kernel.h"

struct GatherArguments {
  Map target;
  Index example_size;
  const int* indices;  // [block][pixel][channel in the block]: the index in an example, or -1 for a zero
  real* transposed;    // scratch for BLOCK examples as [index][example], after a row of zeros
};

// Copies the step's inputs, which are [example][example_size], to the map `target`. The indices may also permute or
// repeat the values, as for the im2col of a first convolution.
KERNEL(gather, GatherArguments) {
  const Map target = args.target;
  const Index size = args.example_size;
  real* transposed = args.transposed + BLOCK;
  fill_zeros(args.transposed, BLOCK);
  for (Index first = 0; first < target.examples; first += BLOCK) {
    const Index examples = min(BLOCK, target.examples - first);
    const real* inputs = step.inputs + first * size;
    // Once the examples lie side by side, an index picks a whole vector.
    Index index = 0;
    for (; index + BLOCK <= size; index += BLOCK) {
      auto locate_example = [&](int example)
                                INLINE_LAMBDA { return inputs + min(example, examples - 1) * size + index; };
      transpose_rows(locate_example, transposed + index * BLOCK, BLOCK, BLOCK);
    }
    for (; index < size; index++) {
      for (int example = 0; example < BLOCK; example++) {
        transposed[index * BLOCK + example] = example < examples ? inputs[example * size + index] : 0;
      }
    }
    const int* indices = args.indices;
    for (Index block = 0; block < target.blocks; block++) {
      for (Index pixel = 0; pixel < target.pixels; pixel++, indices += BLOCK) {
        auto locate_channel = [&](int channel) INLINE_LAMBDA { return transposed + Index(indices[channel]) * BLOCK; };
        transpose_rows(locate_channel, target.pixel(block, pixel) + first * BLOCK, BLOCK, examples);
      }
    }
  }
}

struct ReorderArguments {
  Map map;
  real* tensor;
  Index channels;
  Index writes_map;  // otherwise it writes the tensor
};

// Copies between a map and a tensor in PyTorch's layout, which is [example][channel][pixel].
KERNEL(reorder, ReorderArguments) {
  const Map map = args.map;
  const Index pixel_stride = map.examples * BLOCK;
  for (Index example = 0; example < map.examples; example++) {
    for (Index block = 0; block < map.blocks; block++) {
      real* plain = args.tensor + (example * args.channels + block * BLOCK) * map.pixels;
      real* blocked = map.row(block, example);
      Index channels = min(BLOCK, args.channels - block * BLOCK);
      Index pixel = 0;
      // BLOCK pixels at a time go by vectors, and the rest value by value.
      for (; pixel + BLOCK <= map.pixels; pixel += BLOCK) {
        static constexpr real zeros[BLOCK] = {};
        real* rows = blocked + pixel * pixel_stride;
        if (args.writes_map) {
          auto locate_channel = [&](int c)
                                    INLINE_LAMBDA { return c < channels ? plain + c * map.pixels + pixel : zeros; };
          transpose_rows(locate_channel, rows, pixel_stride, BLOCK);
        } else {
          transpose_rows([&](int i) INLINE_LAMBDA { return rows + i * pixel_stride; }, plain + pixel, map.pixels,
                         channels);
        }
      }
      for (; pixel < map.pixels; pixel++) {
        if (args.writes_map) {
          for (int c = 0; c < BLOCK; c++) {
            blocked[pixel * pixel_stride + c] = c < channels ? plain[c * map.pixels + pixel] : 0;
          }
        } else {
          for (int c = 0; c < channels; c++) {
            plain[c * map.pixels + pixel] = blocked[pixel * pixel_stride + c];
          }
        }
      }
    }
  }
}

struct CopyChannelsArguments {
  Map source;
  Map target;
  Index source_channel;
  Index target_channel;
  Index channels;
  Index clears_last_block;  // of the target, first, for the zeros past its last channel
};

// Copies consecutive channels from one map to another with the same rows. A concatenation needs this for the parts
// that do not fill whole blocks.
KERNEL(copy_channels, CopyChannelsArguments) {
  const Index block_size = args.target.rows() * BLOCK;
  if (args.clears_last_block) {
    fill_zeros(args.target.row(args.target.blocks - 1, 0), block_size);
  }
  for (Index c = 0; c < args.channels; c++) {
    const real* source = args.source.row((args.source_channel + c) / BLOCK, 0) + (args.source_channel + c) % BLOCK;
    real* target = args.target.row((args.target_channel + c) / BLOCK, 0) + (args.target_channel + c) % BLOCK;
    for (Index offset = 0; offset < block_size; offset += BLOCK) {
      target[offset] = source[offset];
    }
  }
}

// A feature map, or a flat vector that is the same for all examples, whose strides are then zero.
struct Strided {
  real* values;
  Index block_stride;
  Index pixel_stride;
  Index example_stride;
};

// Where a value lies for the first example. In a flat vector, `lane` is its offset.
struct Position {
  int block;
  int pixel;
  int lane;

  real* locate(const Strided& array) const {
    return array.values + block * array.block_stride + pixel * array.pixel_stride + lane;
  }
};

// Consecutive lanes of a map, and the values that they are paired with. `tabulate_moves` in moves.py makes these.
struct Move {
  Position near;
  Position far;
  int lanes;
  int far_step;  // 1, or 0 if all the lanes are paired with one value
};

struct MoveArguments {
  Strided near;
  Strided far;
  Index statistic_offset;  // where `far` begins among the step's statistics, if its `values` are null
  const Move* moves;
  Index count;
  Index examples;
  Index writes_far;  // otherwise it writes `near`
  Index accumulates;
  double scale;
  Index is_parameter_gradient;  // the step's `gradient_weight` is then the scale
};

template <bool ACCUMULATES>
static void run_moves(const MoveArguments args, real scale) {
  const Index examples = args.examples;
  const Index source_stride = args.writes_far ? args.near.example_stride : args.far.example_stride;
  const Index target_stride = args.writes_far ? args.far.example_stride : args.near.example_stride;
  for (const Move* move = args.moves; move < args.moves + args.count; move++) {
    real* near = move->near.locate(args.near);
    real* far = move->far.locate(args.far);
    const real* source = args.writes_far ? near : far;
    real* target = args.writes_far ? far : near;
    const int source_step = args.writes_far ? 1 : move->far_step;
    const int target_step = args.writes_far ? move->far_step : 1;
    if (move->lanes == BLOCK && target_step) {
      for (Index example = 0; example < examples; example++, source += source_stride, target += target_stride) {
        UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
          Vector values = (source_step ? load(source + lane) : broadcast(*source)) * scale;
          store(target + lane, ACCUMULATES ? load(target + lane) + values : values);
        }
      }
      continue;
    }
    for (int lane = move->lanes; lane > 0; lane--, source += source_step, target += target_step) {
      _Pragma("GCC unroll 4") for (Index example = 0; example < examples; example++) {
        real value = source[example * source_stride] * scale;
        target[example * target_stride] = ACCUMULATES ? target[example * target_stride] + value : value;
      }
    }
  }
}

// Copies or adds values between the pairs of positions in a table, for each example. One direction rearranges or
// broadcasts, and the other takes its gradient, or sums.
KERNEL(move_values, MoveArguments) {
  MoveArguments local = args;
  if (!local.far.values) {
    local.far.values = step.statistics + args.statistic_offset;
  }
  const real scale = args.is_parameter_gradient ? step.gradient_weight : args.scale;
  (args.accumulates ? run_moves<true> : run_moves<false>)(local, scale);
}

struct ClearArguments {
  Map target;
};

// Fills a map with zeros.
KERNEL(clear_map, ClearArguments) {
  for (Index block = 0; block < args.target.blocks; block++) {
    fill_zeros(args.target.row(block, 0), args.target.rows() * BLOCK);
  }
}
