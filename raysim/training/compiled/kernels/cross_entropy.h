// The loss of classification. PyTorch computes every other loss.
#pragma once
#include "functions.h"
#include "kernel.h"

struct CrossEntropyArguments {
  const real* logits;
  real* gradient;
  Index examples;
  Index classes;
};

// One example's logits in blocks of classes. The last block is a copy, which is filled up with -∞.
struct ClassBlocks {
  const real* logits;
  Index last_start;
  real last[BLOCK];

  INLINE ClassBlocks(const real* logits, Index classes) : logits(logits), last_start((classes - 1) / BLOCK * BLOCK) {
    for (int lane = 0; lane < BLOCK; lane++) {
      last[lane] = last_start + lane < classes ? logits[last_start + lane] : real(-__builtin_inf());
    }
  }

  INLINE real find_largest() const {
    Vector largest = load(last);
    for (Index c = LANES; c < last_start + BLOCK; c += LANES) {
      const Vector values = load(c < BLOCK ? last + c : logits + (c - BLOCK));
      largest = values > largest ? values : largest;
    }
    real result = largest[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) {
      result = largest[lane] > result ? largest[lane] : result;
    }
    return result;
  }

  // Returns the sum of e^(logit - shift). The last block's terms replace its logits, and the others go to `powers`.
  INLINE double exponentiate(real shift, real* powers) {
    real sums[BLOCK];
    for (int lane = 0; lane < BLOCK; lane += LANES) {
      Vector sum = exponential(load(last + lane) - shift);
      store(last + lane, sum);
      for (Index c = lane; c < last_start; c += BLOCK) {
        const Vector power = exponential(load(logits + c) - shift);
        store(powers + c, power);
        sum += power;
      }
      store(sums + lane, sum);
    }
    double total = 0;
    UNROLLED for (int lane = 0; lane < BLOCK; lane++) {
      total += sums[lane];
    }
    return total;
  }
};

// Sets the step's loss to the batch's mean cross-entropy, and writes its gradient. Both arrays are [example][class].
KERNEL(cross_entropy, CrossEntropyArguments) {
  const Index classes = args.classes;
  step.loss = 0;
  for (Index example = 0; example < args.examples; example++) {
    const real* logits = args.logits + example * classes;
    real* gradient = args.gradient + example * classes;
    const Index label = step.labels[example];
    ClassBlocks blocks(logits, classes);
    const Index last_start = blocks.last_start;
    const real largest = blocks.find_largest();
    const double total = blocks.exponentiate(largest, gradient);
    const double label_power = label < last_start ? gradient[label] : blocks.last[label - last_start];

    const real share = 1 / (total * args.examples);
    for (Index c = 0; c < last_start; c += LANES) {
      store(gradient + c, load(gradient + c) * share);
    }
    for (Index c = last_start; c < classes; c++) {
      gradient[c] = blocks.last[c - last_start] * share;
    }
    gradient[label] = (label_power / total - 1) / args.examples;
    step.loss += (__builtin_log(total) + largest - logits[label]) / args.examples;
  }
}
