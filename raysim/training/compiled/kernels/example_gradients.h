// The norm of each example's gradient, and the sum of those gradients once each has been scaled.
//
// Norms are summed in float64, where the square of a float32 can neither overflow nor vanish. An example whose factor
// is 0 is left out of every sum, since its values may not be finite.
#pragma once
#include "cross_entropy.h"
#include "kernel.h"

// The dot product of two rows of blocks. It keeps BLOCK partial sums, whatever the vector's width.
class DotProduct {
  double partial_sums[BLOCK] = {};

 public:
  INLINE void add_block(const real* first, const real* second) {
    NOT_UNROLLED for (int i = 0; i < BLOCK; i++) {
      partial_sums[i] += double(first[i]) * double(second[i]);
    }
  }

  INLINE double finish() {
    UNROLLED for (int half = BLOCK / 2; half; half /= 2) {
      for (int i = 0; i < half; i++) {
        partial_sums[i] += partial_sums[i + half];
      }
    }
    return partial_sums[0];
  }
};

// Does what `cross_entropy` does for each example alone, and sets the step's loss to the sum of theirs.
KERNEL(example_cross_entropy, CrossEntropyArguments) {
  StepState alone = step;
  step.loss = 0;
  for (Index offset = 0; offset < args.examples * args.classes; offset += args.classes) {
    cross_entropy({args.logits + offset, args.gradient + offset, 1, args.classes}, alone);
    step.loss += alone.loss;
    alone.labels++;
  }
}

struct PickExampleArguments {
  Map batch;
  Map single;  // of the same shape, for one example
  const Index* example;
};

// Copies one example of the map `batch` to the map `single`.
KERNEL(pick_example, PickExampleArguments) {
  const Map batch = args.batch;
  for (Index block = 0; block < batch.blocks; block++) {
    const real* source = batch.row(block, *args.example);
    real* target = args.single.row(block, 0);
    for (Index pixel = 0; pixel < batch.pixels; pixel++) {
      copy_block(target + pixel * BLOCK, source + pixel * batch.examples * BLOCK);
    }
  }
}

struct KeepGradientArguments {
  real* gradient;  // of one parameter, for one example
  Index size;
  real* kept;             // [example][size]
  Index accumulates;      // whether `kept` holds the share of another layer with this parameter already
  double* squared_norms;  // by example; null while a further layer's share is to come
  const Index* example;
};

// Moves an example's gradient to its row of `kept`, which leaves zeros behind, and adds to its squared norm.
KERNEL(keep_gradient, KeepGradientArguments) {
  const KeepGradientArguments local = args;  // a copy, which the compiler knows that no store changes
  real* kept = local.kept + *local.example * local.size;
  DotProduct squared_norm;
  for (Index start = 0; start < local.size; start += BLOCK) {
    UNROLLED for (Index offset = start; offset < start + BLOCK; offset += LANES) {
      const Vector share = load(local.gradient + offset);
      store(kept + offset, local.accumulates ? share + load(kept + offset) : share);
      store(local.gradient + offset, Vector{});
    }
    squared_norm.add_block(kept + start, kept + start);
  }
  if (local.squared_norms) {
    local.squared_norms[*local.example] += squared_norm.finish();
  }
}

struct NextExampleArguments {
  Index* example;
  Index examples;
  Index input_size;
};

// Counts on to the next example, or from the last to the first. The step's inputs follow, for a layer that reads them.
KERNEL(next_example, NextExampleArguments) {
  const Index next = (*args.example + 1) % args.examples;
  step.inputs += (next - *args.example) * args.input_size;
  *args.example = next;
}

struct AddKeptArguments {
  const real* kept;  // [example][size]
  Index size;
  Index examples;
  const double* factors;  // by example
  real* total;
};

// Adds gradient_weight · Σ factor·gradient over the examples to `total`.
KERNEL(add_kept_gradients, AddKeptArguments) {
  constexpr Index STRIP = 1024;  // the values whose sums stay in the L1 cache
  const Vector weight = broadcast(step.gradient_weight);
  for (Index start = 0; start < args.size; start += STRIP) {
    const Index count = min(STRIP, args.size - start);
    real sums[STRIP];
    fill_zeros(sums, count);
    for (Index example = 0; example < args.examples; example++) {
      if (!args.factors[example]) continue;
      const Vector factor = broadcast(args.factors[example]);
      const real* kept = args.kept + example * args.size + start;
      for (Index offset = 0; offset < count; offset += LANES) {
        store(sums + offset, multiply_add(factor, load(kept + offset), load(sums + offset)));
      }
    }
    real* total = args.total + start;
    for (Index offset = 0; offset < count; offset += LANES) {
      store(total + offset, multiply_add(weight, load(sums + offset), load(total + offset)));
    }
  }
}

struct GramNormsArguments {
  Map input;
  Map output_gradient;
  const Index* windows;  // [output pixel][tap]: the input pixel, or -1 for padding
  Index taps;
  Index has_bias;         // whether a bias trains with the weight
  double* input_gram;     // scratch, [input pixel][input pixel]
  double* squared_norms;  // by example
};

// Returns the dot product over all channels of two pixels of one example.
static double multiply_pixels(const Map& map, Index example, Index first, Index second) {
  DotProduct product;
  for (Index block = 0; block < map.blocks; block++) {
    product.add_block(map.pixel(block, first) + example * BLOCK, map.pixel(block, second) + example * BLOCK);
  }
  return product.finish();
}

// Returns what a squared norm from Gram matrices must gain, so that it bounds the gradient that the backward kernel
// adds later. Large terms may cancel in the norm and yet leave their rounding errors there, and Winograd's transforms
// multiply even pixels that never meet. The arguments bound the squared norms of all patches and of all gradients.
INLINE double bound_rounding(double patches, double gradients, bool has_several_pixels) {
  constexpr double ROUNDING = sizeof(real) == 4 ? 0x1p-20 : 0x1p-49;  // 16 roundings
  // Beyond this, a transform could overflow, or a scaled gradient could lose its digits.
  constexpr double LARGEST = sizeof(real) == 4 ? 1e60 : 1e300;
  if (patches > LARGEST || gradients > LARGEST) return __builtin_inf();
  return has_several_pixels ? ROUNDING * patches * gradients : 0;
}

// Adds to each example's squared norm that of its gradient of a convolution's weight and bias, without making those
// (Goodfellow 2015). For the patches x and the output's gradients g, it is Σᵢ Σⱼ (xᵢ·xⱼ + 1)(gᵢ·gⱼ).
KERNEL(add_gram_norms, GramNormsArguments) {
  const Index inputs = args.input.pixels;
  const Index outputs = args.output_gradient.pixels;
  for (Index example = 0; example < args.input.examples; example++) {
    double patches = args.has_bias * outputs;
    for (Index i = 0; i < inputs; i++) {
      for (Index j = 0; j <= i; j++) {
        args.input_gram[i * inputs + j] = multiply_pixels(args.input, example, i, j);
        args.input_gram[j * inputs + i] = args.input_gram[i * inputs + j];
      }
      patches += args.taps * args.input_gram[i * inputs + i];
    }
    double gradients = 0;
    double squared_norm = 0;
    for (Index i = 0; i < outputs; i++) {
      for (Index j = 0; j <= i; j++) {
        double patch_product = args.has_bias;
        for (Index tap = 0; tap < args.taps; tap++) {
          const Index first = args.windows[i * args.taps + tap];
          const Index second = args.windows[j * args.taps + tap];
          if (first >= 0 && second >= 0) {
            patch_product += args.input_gram[first * inputs + second];
          }
        }
        const double gradient_product = multiply_pixels(args.output_gradient, example, i, j);
        squared_norm += (i == j ? 1 : 2) * patch_product * gradient_product;
        gradients += i == j ? gradient_product : 0;
      }
    }
    args.squared_norms[example] += squared_norm + bound_rounding(patches, gradients, inputs * outputs > 1);
  }
}

struct EmbeddingNormsArguments {
  Map ids;  // of one channel
  Map output_gradient;
  Index padding_id;
  Index* matches;         // scratch, for one value a pixel
  double* squared_norms;  // by example
};

// Adds to each example's squared norm that of its gradient of an embedding table. Pixels of one id share a row there.
KERNEL(add_embedding_norms, EmbeddingNormsArguments) {
  const Map gradient = args.output_gradient;
  for (Index example = 0; example < gradient.examples; example++) {
    auto get_id = [&](Index pixel) INLINE_LAMBDA { return args.ids.pixel(0, pixel)[example * BLOCK]; };
    for (Index pixel = 0; pixel < gradient.pixels; pixel++) {
      const real id = get_id(pixel);
      Index count = 0;
      for (Index other = 0; other < gradient.pixels && (!count || args.matches[0] == pixel); other++) {
        if (get_id(other) == id) args.matches[count++] = other;
      }
      if (id == args.padding_id || args.matches[0] != pixel) continue;  // The id's first pixel counts for all.
      double squared_norm = 0;
      double gradients = 0;
      for (Index channel = 0; channel < gradient.blocks * BLOCK; channel++) {
        double sum = 0;
        for (const Index* match = args.matches; match < args.matches + count; match++) {
          const double value = gradient.pixel(channel / BLOCK, *match)[example * BLOCK + channel % BLOCK];
          sum += value;
          gradients += value * value;
        }
        squared_norm += sum * sum;
      }
      args.squared_norms[example] += squared_norm + bound_rounding(count, gradients, count > 1);
    }
  }
}

struct ScaleExamplesArguments {
  Map input;
  Map output_gradient;
  const double* factors;  // by example
};

// Multiplies each example's gradient by its factor. An example that is left out gets zeros, in the input too.
KERNEL(scale_examples, ScaleExamplesArguments) {
  for (Index example = 0; example < args.input.examples; example++) {
    auto for_each_row = [example](const Map map, auto body) INLINE_LAMBDA {
      for (Index block = 0; block < map.blocks; block++) {
        for (Index pixel = 0; pixel < map.pixels; pixel++) {
          body(map.pixel(block, pixel) + example * BLOCK);
        }
      }
    };
    if (args.factors[example]) {
      const Vector factor = broadcast(args.factors[example]);
      for_each_row(args.output_gradient, [factor](real* row) INLINE_LAMBDA {
        UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
          store(row + lane, factor * load(row + lane));
        }
      });
    } else {
      for_each_row(args.input, [](real* row) INLINE_LAMBDA { fill_zeros(row, BLOCK); });
      for_each_row(args.output_gradient, [](real* row) INLINE_LAMBDA { fill_zeros(row, BLOCK); });
    }
  }
}
