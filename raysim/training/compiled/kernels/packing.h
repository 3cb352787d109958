// Packing the parameters from PyTorch's flat vector into the kernels' layout, unpacking them, and summing deltas.
#pragma once
#include "kernel.h"

// Where some taps of one parameter lie in both vectors. `Packing` in packing.py makes a table of these.
//
// The flat vector holds a weight as [output][input][tap], and the packed one as squares of [input][output].
// An entry with no taps is a plain vector, such as a bias, which is the same in both.
struct PackingEntry {
  Index flat_offset;
  Index packed_offset;
  Index outputs;
  Index inputs;
  Index all_taps;
  Index tap_count;
  const Index* taps;  // in rising order
  // In the packed vector, these lead to the square of the next tap, block of inputs, and block of outputs.
  Index tap_stride;
  Index input_stride;
  Index output_stride;
};

enum class Transfer : Index { pack, unpack, unpack_adding };

struct RepackArguments {
  const PackingEntry* entries;
  Index count;
  real* flat;
  real* packed;
  Transfer transfer;
};

INLINE void transfer_value(Transfer transfer, real& flat, real& packed) {
  if (transfer == Transfer::pack) {
    packed = flat;
  } else {
    flat = transfer == Transfer::unpack ? packed : flat + packed;
  }
}

// Transfers the entry's taps for at most one block of outputs and one block of inputs.
static void transfer_block(Transfer transfer, const PackingEntry& entry, real* flat, real* packed, Index outputs,
                           Index inputs) {
  const Index flat_stride = entry.inputs * entry.all_taps;
  if (outputs < BLOCK / 4 || inputs < BLOCK || entry.tap_count < entry.all_taps / 4) {
    for (Index tap = 0; tap < entry.tap_count; tap++) {
      for (Index out = 0; out < outputs; out++) {
        for (Index in = 0; in < inputs; in++) {
          transfer_value(transfer, flat[out * flat_stride + in * entry.all_taps + entry.taps[tap]],
                         packed[tap * entry.tap_stride + in * BLOCK + out]);
        }
      }
    }
    return;
  }
  // Whole blocks of inputs are transposed BLOCK columns of PyTorch's rows at a time, whichever inputs and taps those
  // are.
  Index column = 0;
  Index input = 0;
  Index tap = 0;
  Index packed_tap = 0;  // the number of the entry's taps before `tap`
  // Unpacking must keep the values of the taps that the entry leaves out.
  const bool reads_flat =
      transfer == Transfer::pack || (transfer == Transfer::unpack && entry.tap_count < entry.all_taps);
  real padded[SQUARE];  // PyTorch's rows, and zeros for those that the block lacks
  if (outputs < BLOCK) {
    fill_zeros(padded, SQUARE);
  }
  for (; column < BLOCK * entry.all_taps; column += BLOCK) {
    real square[SQUARE];
    real addend[SQUARE];
    // The hardware foresees neither so many rows at once, nor the jumps between the next block's squares.
    const real* next_square = packed + entry.input_stride + column / BLOCK * entry.tap_stride;
    UNROLLED for (int row = 0; row < BLOCK; row++) {
      __builtin_prefetch(flat + row * flat_stride + column + 8 * BLOCK, 0, 2);
      __builtin_prefetch(next_square + row * BLOCK, 0, 2);
    }
    if (reads_flat && outputs == BLOCK) {
      transpose_square(flat + column, flat_stride, square, BLOCK);
    } else if (reads_flat) {
      for (Index out = 0; out < outputs; out++) {
        copy_block(padded + out * BLOCK, flat + out * flat_stride + column);
      }
      transpose_square(padded, BLOCK, square, BLOCK);
    }
    for (real* square_row = square; square_row < square + SQUARE; square_row += BLOCK) {
      if (packed_tap < entry.tap_count && entry.taps[packed_tap] == tap) {
        real* packed_row = packed + packed_tap++ * entry.tap_stride + input * BLOCK;
        if (transfer == Transfer::pack) {
          copy_block(packed_row, square_row);
        } else {
          copy_block(square_row, packed_row);
        }
      } else if (!reads_flat) {
        fill_zeros(square_row, BLOCK);
      }
      tap++;
      if (tap == entry.all_taps) {
        tap = 0;
        packed_tap = 0;
        input++;
      }
    }
    if (transfer == Transfer::unpack) {
      transpose_rows([&](int row) INLINE_LAMBDA { return square + row * BLOCK; }, flat + column, flat_stride, outputs);
    }
    if (transfer != Transfer::unpack_adding) continue;
    transpose_square(square, BLOCK, addend, BLOCK);
    for (int offset = 0; offset < outputs * BLOCK; offset += LANES) {
      real* target = flat + offset / BLOCK * flat_stride + column + offset % BLOCK;
      store(target, load(target) + load(addend + offset));
    }
  }
}

// Transfers each entry of a table between the vectors `flat` and `packed`, whose layouts `PackingEntry` gives.
KERNEL(repack, RepackArguments) {
  for (const PackingEntry* entry = args.entries; entry < args.entries + args.count; entry++) {
    real* flat = args.flat + entry->flat_offset;
    real* packed = args.packed + entry->packed_offset;
    if (!entry->tap_count) {
      for (Index out = 0; out < entry->outputs; out++) {
        transfer_value(args.transfer, flat[out], packed[out]);
      }
    } else {
      for (Index out = 0; out < entry->outputs; out += BLOCK) {
        for (Index in = 0; in < entry->inputs; in += BLOCK) {
          transfer_block(args.transfer, *entry, flat + (out * entry->inputs + in) * entry->all_taps,
                         packed + out / BLOCK * entry->output_stride + in / BLOCK * entry->input_stride,
                         min(BLOCK, entry->outputs - out), min(BLOCK, entry->inputs - in));
        }
      }
    }
  }
}

struct AddDifferenceArguments {
  real* total;
  const real* base;
  const real* trained;
  Index size;
};

// Adds a client's weighted delta, gradient_weight·(base - trained), to `total`. All three are packed vectors.
KERNEL(add_difference, AddDifferenceArguments) {
  const AddDifferenceArguments local = args;  // a copy, which the compiler knows that no store changes
  const Vector weight = broadcast(step.gradient_weight);
  for (Index offset = 0; offset < local.size; offset += LANES) {
    store(local.total + offset,
          multiply_add(weight, load(local.base + offset) - load(local.trained + offset), load(local.total + offset)));
  }
}
