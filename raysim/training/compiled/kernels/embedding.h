// Looking up the rows of an embedding table, which is [id][channel] as in PyTorch.
#pragma once
#include "kernel.h"

// Python has checked that each id is a row of the table.
struct EmbedArguments {
  Map map;
  const real* ids;  // a map of one channel, with the same rows
  real* table;
  Index channels;
};

// Writes each id's row of the table to the map.
KERNEL(embed, EmbedArguments) {
  const EmbedArguments local = args;  // a copy, which the compiler knows that no store changes
  const Index whole_blocks = local.channels / BLOCK;
  for (Index row = 0; row < local.map.rows(); row++) {
    const real* source = local.table + Index(local.ids[row * BLOCK]) * local.channels;
    for (Index block = 0; block < whole_blocks; block++) {
      copy_block(local.map.row(block, row), source + block * BLOCK);
    }
    if (whole_blocks == local.map.blocks) continue;
    for (Index lane = 0, channel = whole_blocks * BLOCK; lane < BLOCK; lane++, channel++) {
      local.map.row(whole_blocks, row)[lane] = channel < local.channels ? source[channel] : 0;
    }
  }
}

struct EmbedBackwardArguments {
  EmbedArguments lookup;  // with the gradients of the map and of the table
  Index padding_id;       // whose row gets no gradient, or -1
  Index takes_step;       // of plain SGD, on the table itself
};

// Adds each row of a map's gradient to its id's row of the table's gradient.
KERNEL(embed_backward, EmbedBackwardArguments) {
  const EmbedArguments local = args.lookup;
  const real scale = args.takes_step ? -step.learning_rate : step.gradient_weight;
  const Index whole_channels = local.channels / BLOCK * BLOCK;
  for (Index row = 0; row < local.map.rows(); row++) {
    const Index id = local.ids[row * BLOCK];
    if (id == args.padding_id) continue;
    real* target = local.table + id * local.channels;
    for (Index channel = 0; channel < whole_channels; channel += LANES) {
      Vector gradient = load(local.map.row(channel / BLOCK, row) + channel % BLOCK);
      store(target + channel, load(target + channel) + gradient * scale);
    }
    for (Index channel = whole_channels; channel < local.channels; channel++) {
      target[channel] += local.map.row(channel / BLOCK, row)[channel % BLOCK] * scale;
    }
  }
}
