// The loss of tasks/segmentation.py: each image's mean cross-entropy, plus its soft Dice loss.
//
// Here vectors run along pixels. Each sum keeps one partial sum for each pixel of a block, whatever the vectors' width.
#pragma once
#include "functions.h"
#include "kernel.h"

// One class's sums over an image's pixels that count.
struct ClassSums {
  real predicted[BLOCK];
  real overlap[BLOCK];
  real marked[BLOCK];
  real slope;         // of the Dice loss, by the class's probability at any pixel
  real marked_slope;  // what that gains at a pixel of this class
};

struct SegmentationLossArguments {
  const real* logits;
  real* gradient;
  Index examples;
  Index classes;
  Index pixels;
  double cross_entropy_weight;
  double dice_weight;
  double epsilon;
  ClassSums* sums;  // [class]: scratch, for which Python reserves 4·BLOCK values each
};

// Returns the first `count` values, and zeros. `count` is positive.
INLINE Vector load_pixels(const real* source, Index count) {
  if (count >= LANES) return load(source);
  real values[LANES] = {};
  __builtin_memcpy(values, source, count * sizeof(real));
  return load(values);
}

INLINE void store_pixels(real* target, Vector values, Index count) {
  if (count >= LANES) return store(target, values);
  __builtin_memcpy(target, &values, count * sizeof(real));
}

// Returns the first `count` labels as real numbers. The others are negative, like those that are ignored.
INLINE Vector load_labels(const Index* labels, Index count) {
  real values[LANES];
  if (count >= LANES) {
    for (int i = 0; i < LANES; i++) {
      values[i] = int(labels[i]);
    }
  } else {
    for (int i = 0; i < LANES; i++) {
      values[i] = i < count ? int(labels[i]) : -1;
    }
  }
  return load(values);
}

INLINE void add_to_sums(real* sums, Vector values) {
  store(sums, load(sums) + values);
}

static double add_up(const real* partial_sums) {
  double total = 0;
  for (int i = 0; i < BLOCK; i++) {
    total += partial_sums[i];
  }
  return total;
}

// Writes an image's probabilities and adds them to the classes' sums. Returns the sum of its pixels' cross-entropies.
static double measure_image(const SegmentationLossArguments args, const real* logits, const Index* labels,
                            real* probabilities) {
  // The softmax's denominators are multiplied, so that so many blocks share one logarithm.
  constexpr Index PIXELS_PER_LOGARITHM = 16 * BLOCK;
  real shortfalls[BLOCK] = {};
  double total = 0;
  for (Index first = 0; first < args.pixels; first += PIXELS_PER_LOGARITHM) {
    double products[BLOCK];
    for (double& product : products) {
      product = 1;
    }
    for (Index pixel = first; pixel < min(first + PIXELS_PER_LOGARITHM, args.pixels); pixel += LANES) {
      const Index count = args.pixels - pixel;
      const Index lane = pixel % BLOCK;
      const Vector label = load_labels(labels + pixel, count);
      Vector largest = load_pixels(logits + pixel, count);
      for (Index c = 1; c < args.classes; c++) {
        Vector logit = load_pixels(logits + c * args.pixels + pixel, count);
        largest = logit > largest ? logit : largest;
      }
      Vector denominator = {};
      for (Index c = 0; c < args.classes; c++) {
        Vector shifted = load_pixels(logits + c * args.pixels + pixel, count) - largest;
        Vector power = exponential(shifted);
        store_pixels(probabilities + c * args.pixels + pixel, power, count);
        denominator += power;
        add_to_sums(shortfalls + lane, label == real(c) ? -shifted : Vector{});
      }
      const Vector scale = (label < 0 ? Vector{} : broadcast(1)) / denominator;
      for (Index c = 0; c < args.classes; c++) {
        Vector probability = load_pixels(probabilities + c * args.pixels + pixel, count) * scale;
        store_pixels(probabilities + c * args.pixels + pixel, probability, count);
        add_to_sums(args.sums[c].predicted + lane, probability);
        add_to_sums(args.sums[c].overlap + lane, label == real(c) ? probability : Vector{});
        add_to_sums(args.sums[c].marked + lane, label == real(c) ? broadcast(1) : Vector{});
      }
      real factors[LANES];
      store(factors, label < 0 ? broadcast(1) : denominator);
      for (int i = 0; i < LANES; i++) {
        products[lane + i] *= factors[i];
      }
    }
    for (double product : products) {
      total += __builtin_log(product);
    }
  }
  return total + add_up(shortfalls);
}

// Turns an image's probabilities, which are zero where it is ignored, into the gradient of its logits.
static void differentiate_image(const SegmentationLossArguments args, const Index* labels, real pixel_weight,
                                real* values) {
  for (Index pixel = 0; pixel < args.pixels; pixel += LANES) {
    const Index count = args.pixels - pixel;
    const Vector label = load_labels(labels + pixel, count);
    auto find_slope = [&](Index c) INLINE_LAMBDA {
      return args.sums[c].slope + (label == real(c) ? broadcast(args.sums[c].marked_slope) : Vector{});
    };
    Vector mean_slope = {};
    for (Index c = 1; c < args.classes; c++) {
      mean_slope = multiply_add(load_pixels(values + c * args.pixels + pixel, count), find_slope(c), mean_slope);
    }
    for (Index c = 0; c < args.classes; c++) {
      Vector probability = load_pixels(values + c * args.pixels + pixel, count);
      Vector from_label = label == real(c) ? broadcast(-pixel_weight) : Vector{};
      Vector gradient = multiply_add(probability, find_slope(c) - mean_slope + pixel_weight, from_label);
      store_pixels(values + c * args.pixels + pixel, gradient, count);
    }
  }
}

// Sets the step's loss to the batch's mean, and writes its gradient. Both arrays are [example][class][pixel], and the
// step's labels are [example][pixel]. There are two classes or more, and a pixel with a negative label is ignored.
KERNEL(segmentation_loss, SegmentationLossArguments) {
  const double cross_entropy_weight = args.cross_entropy_weight / args.examples;
  const double class_weight = args.dice_weight / args.examples / (args.classes - 1);
  step.loss = 0;
  for (Index example = 0; example < args.examples; example++) {
    const Index* labels = step.labels + example * args.pixels;
    const Index offset = example * args.classes * args.pixels;
    __builtin_memset(args.sums, 0, args.classes * sizeof(ClassSums));
    const double cross_entropy = measure_image(args, args.logits + offset, labels, args.gradient + offset);
    double counted = add_up(args.sums[0].marked);
    for (ClassSums* sums = args.sums + 1; sums < args.sums + args.classes; sums++) {
      const double marked = add_up(sums->marked);
      const double denominator = add_up(sums->predicted) + marked + args.epsilon;
      const double dice = (2 * add_up(sums->overlap) + args.epsilon) / denominator;
      sums->slope = class_weight * dice / denominator;
      sums->marked_slope = -2 * class_weight / denominator;
      step.loss += class_weight * (1 - dice);
      counted += marked;
    }
    const double pixel_weight = cross_entropy_weight / (counted > 0 ? counted : 1);
    step.loss += pixel_weight * cross_entropy;
    differentiate_image(args, labels, pixel_weight, args.gradient + offset);
  }
}
