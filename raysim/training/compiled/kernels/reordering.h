// Copies that change the layout: from PyTorch's to that of maps and back.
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
