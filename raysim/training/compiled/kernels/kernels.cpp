// The compiled path's one translation unit. It needs no header and no library but C's own.
//
// Start with kernel.h, which says how a kernel is called and how feature maps are laid out.
// A header with new kernels only has to be included here.
#include "low_rank.h"
// The compiled_low_rank path has a build of its own, which takes a small share of the time.
#ifndef ONLY_LOW_RANK
#include "activations.h"
#include "arithmetic.h"
#include "attention.h"
#include "convolution.h"
#include "cross_entropy.h"
#include "dropout.h"
#include "elementwise.h"
#include "embedding.h"
#include "example_gradients.h"
#include "gaussian_noise.h"
#include "grouped.h"
#include "layer_norm.h"
#include "moves.h"
#include "norms.h"
#include "optimizer.h"
#include "packing.h"
#include "pooling.h"
#include "reading.h"
#include "reordering.h"
#include "segmentation_loss.h"
#include "sparse_backward.h"
#include "torch_noise.h"
#include "winograd.h"
#endif

// One call of a program: a kernel, and the struct of its arguments.
struct Instruction {
  void (*kernel)(const void* arguments, StepState& step);
  const void* arguments;
};

// Runs the calls of a program in order.
EXPORTED void run(const Instruction* program, Index count, StepState& step) {
  for (Index i = 0; i < count; i++) {
    program[i].kernel(program[i].arguments, step);
  }
}

// Does nothing but independent multiply-adds, to measure the core's peak. Returns their floating-point operations.
EXPORTED Index keep_busy(Index turns) {
  constexpr int ACCUMULATORS = TILE_ROWS * PANEL_BLOCKS * VECTORS_PER_BLOCK;
  Vector sums[ACCUMULATORS];
  Vector factor = broadcast(turns);
  Vector total = {};
  UNROLLED for (int i = 0; i < ACCUMULATORS; i++) {
    sums[i] = broadcast(i);
  }
  for (Index turn = 0; turn < turns; turn++) {
    UNROLLED for (Vector& sum : sums) {
      sum = multiply_add(factor, factor, sum);
    }
  }
  UNROLLED for (Vector sum : sums) {
    total += sum;
  }
  volatile real keeps_the_loop = total[0];
  return turns * ACCUMULATORS * LANES * 2;
}
