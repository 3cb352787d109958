// One client's whole local SGD on a dense classifier, without ever making its weights.
//
// Let A be a layer's inputs and S the steps at its outputs, −learning rate · gradient, with a row for each example seen
// so far. The client's weights are then W + SᵀA. So a product with them is one with the server's W, which all clients
// share, plus a correction from the inner products with those earlier rows. trainers/low_rank_kernels.py calls these.
#pragma once
#include "cross_entropy.h"
#include "gemm.h"
#include "kernel.h"
#include "reading.h"

// One linear layer, and where its values lie. `_LayerEntry` in low_rank_kernels.py mirrors it.
struct DenseLayer {
  Index inputs;
  Index outputs;
  Index has_bias;
  Index has_relu;
  Index flat_offset;  // of its weights as [output][input], which the bias follows
  // In the packed vector, which begins as zeros:
  Index forward_offset;   // [block of outputs][input][output]
  Index backward_offset;  // [block of inputs][output][input], which the first layer lacks
  Index bias_offset;

  Index input_blocks() const { return ceil_div(inputs, BLOCK); }
  Index output_blocks() const { return ceil_div(outputs, BLOCK); }
};

struct DenseNetwork {
  const DenseLayer* layers;
  Index count;
};

// A or S of one layer, as [block][row][channel]. Its rows cover whole blocks too, and are zero until they are written.
struct History {
  real* values;
  Index channels;
  Index rows;

  Index blocks() const { return ceil_div(channels, BLOCK); }
  Index stride() const { return rows * BLOCK; }
  real* row(Index block, Index number) const { return values + block * stride() + number * BLOCK; }
  real* end() const { return row(blocks(), 0); }
};

// Returns the inputs' history of a layer, among all the histories. That of its steps follows it.
static History find_inputs(const DenseNetwork& network, Index layer, real* histories, Index rows) {
  for (Index earlier = 0; earlier < layer; earlier++) {
    histories += (network.layers[earlier].input_blocks() + network.layers[earlier].output_blocks()) * rows * BLOCK;
  }
  return {histories, network.layers[layer].inputs, rows};
}

static History find_steps(const DenseNetwork& network, Index layer, real* histories, Index rows) {
  return {find_inputs(network, layer, histories, rows).end(), network.layers[layer].outputs, rows};
}

// Copies `count` values, or one block of them if there are more.
INLINE void copy_up_to_block(real* target, const real* source, Index count) {
  if (count >= BLOCK) return copy_block(target, source);
  NOT_UNROLLED for (Index channel = 0; channel < count; channel++) {
    target[channel] = source[channel];
  }
}

struct PackDenseArguments {
  DenseNetwork network;
  const real* flat;
  real* packed;
};

// Copies the server's parameters into the layouts of `DenseLayer`.
KERNEL(pack_dense, PackDenseArguments) {
  for (Index number = 0; number < args.network.count; number++) {
    const DenseLayer layer = args.network.layers[number];
    const real* weights = args.flat + layer.flat_offset;
    for (Index out = 0; out < layer.outputs; out += BLOCK) {
      for (Index in = 0; in < layer.inputs; in += BLOCK) {
        const real* source = weights + out * layer.inputs + in;
        real* forward = args.packed + layer.forward_offset + out * layer.input_blocks() * BLOCK + in * BLOCK;
        real square[SQUARE];
        if (out + BLOCK > layer.outputs || in + BLOCK > layer.inputs) {
          fill_zeros(square, SQUARE);
        }
        for (Index row = 0; row < min(BLOCK, layer.outputs - out); row++) {
          copy_up_to_block(square + row * BLOCK, source + row * layer.inputs, layer.inputs - in);
        }
        transpose_square(square, BLOCK, forward, BLOCK);
        if (number) {
          real* backward = args.packed + layer.backward_offset + in * layer.output_blocks() * BLOCK + out * BLOCK;
          __builtin_memcpy(backward, square, sizeof square);
        }
      }
    }
    if (layer.has_bias) {
      __builtin_memcpy(args.packed + layer.bias_offset, weights + layer.outputs * layer.inputs,
                       layer.outputs * sizeof(real));
    }
  }
}

// The rows from `first` up to `last`.
struct RowRange {
  Index first;
  Index last;
};

// Multiplies some rows of `left`, up to `depth`, by `right` as [block][depth][channel], for the first `blocks` blocks
// of `result`. The caller sets in `gemm` how the sums begin and end.
static void multiply_rows(const History& left, RowRange rows, Index depth, const real* right, Index right_stride,
                          const History& result, Index blocks, Gemm gemm) {
  gemm.left = left.row(0, rows.first);
  gemm.left_stride = left.stride();
  gemm.right_stride = right_stride;
  gemm.result_stride = result.stride();
  gemm.rows = rows.last - rows.first;
  for (Index block = 0; block < blocks; block += PANEL_BLOCKS) {
    Gemm panel = gemm;
    panel.right = right + block * right_stride;
    panel.result = result.row(block, rows.first);
    panel.blocks = min(PANEL_BLOCKS, blocks - block);
    panel.bias = gemm.bias ? gemm.bias + block * BLOCK : nullptr;
    BlockedGemm product(panel);
    product.add({0, 0, depth});
    product.finish();
  }
}

// Writes `source` times the server's packed weights, plus any bias, to some rows of `target`.
static void multiply_by_server(const History& source, RowRange rows, const real* weights, const real* bias,
                               const History& target) {
  Gemm gemm{};
  gemm.bias = bias;
  multiply_rows(source, rows, source.channels, weights, source.blocks() * SQUARE, target, target.blocks(), gemm);
}

// Writes some rows of a history, and the others of their blocks, to `transposed` as [block of rows][channel][row].
static void transpose_rows(const History& history, RowRange rows, real* transposed) {
  for (Index row = rows.first / BLOCK * BLOCK; row < rows.last; row += BLOCK) {
    for (Index block = 0; block < history.blocks(); block++) {
      transpose_square(history.row(block, row), BLOCK, transposed + (row * history.blocks() + block * BLOCK) * BLOCK,
                       BLOCK);
    }
  }
}

// Adds what the client's earlier steps change in a product: (source · earlier sourceᵀ + constant) · earlier `partner`.
// Forwards the source is A and the partner S, and backwards it is the other way round.
static void add_correction(const History& source, const real* transposed, RowRange rows, real constant,
                           const History& partner, const History& target, real* scratch) {
  const Index earlier = rows.first;
  const Index earlier_blocks = ceil_div(earlier, BLOCK);
  const History gram{scratch, earlier, source.rows};
  multiply_rows(source, rows, source.channels, transposed, source.blocks() * SQUARE, gram, earlier_blocks, Gemm{});
  for (Index block = 0; block < earlier_blocks; block++) {
    real lanes[BLOCK];
    for (int lane = 0; lane < BLOCK; lane++) {
      lanes[lane] = block * BLOCK + lane - earlier;
    }
    for (real* row = gram.row(block, rows.first); row < gram.row(block, rows.last); row += BLOCK) {
      UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
        store(row + lane, load(lanes + lane) < 0 ? load(row + lane) + constant : Vector{});
      }
    }
  }
  Gemm gemm{};
  gemm.resumes = true;
  multiply_rows(gram, rows, earlier, partner.values, partner.stride(), target, target.blocks(), gemm);
}

// Calls `body(offset)` for each vector of some rows. The offset also holds for every other history of this shape.
template <class Body>
INLINE void for_each_vector_of_rows(const History& history, RowRange rows, Body body) {
  for (Index block = 0; block < history.blocks(); block++) {
    const Index start = block * history.stride();
    for (Index offset = start + rows.first * BLOCK; offset < start + rows.last * BLOCK; offset += LANES) {
      body(offset);
    }
  }
}

// The histories of some clients, one client after another. Each has every layer's A and S.
struct ClientHistories {
  real* values;
  Index rows;  // at least any client's examples seen, rounded up to whole blocks

  real* of(const DenseNetwork& network, Index client) const {
    return values + client * (find_steps(network, network.count - 1, values, rows).end() - values);
  }
};

struct TrainDenseArguments {
  DenseNetwork network;
  const real* packed;
  Index first_client;
  Index last_client;
  Index steps;
  Index batch_size;
  // Its `rows` are [client][step][example], and its `batch` is scratch for one example.
  ReadExamplesArguments reading;
  const Index* labels;     // [client][step][example]
  const Index* lengths;    // [client][step]: the examples in each batch, or 0 once the client has finished
  const double* prox_mus;  // [client]
  double* losses;          // [client]: gets the mean over the examples
  ClientHistories histories;
  // Scratch:
  real* transposed;   // as large as one client's histories
  real* logits;       // a history of the network's outputs
  real* gram;         // rows × rows
  real* loss_values;  // 2 × batch_size × classes
};

// Writes S of the last layer for one batch, and returns the batch's mean cross-entropy.
static double take_loss(const TrainDenseArguments& args, StepState step, const Index* labels, const History& logits,
                        RowRange rows, const History& steps) {
  const Index examples = rows.last - rows.first;
  const Index classes = logits.channels;
  real* values = args.loss_values;
  real* gradient = values + examples * classes;
  for (Index example = 0; example < examples; example++) {
    for (Index c = 0; c < classes; c++) {
      values[example * classes + c] = logits.row(c / BLOCK, rows.first + example)[c % BLOCK];
    }
  }
  step.labels = labels;
  cross_entropy({values, gradient, examples, classes}, step);
  for (Index example = 0; example < examples; example++) {
    for (Index c = 0; c < classes; c++) {
      steps.row(c / BLOCK, rows.first + example)[c % BLOCK] = -step.learning_rate * gradient[example * classes + c];
    }
  }
  return step.loss;
}

// Copies a client's batches into the first layer's history, without their padding, and returns the rows that they fill.
static RowRange read_client_examples(const TrainDenseArguments& args, StepState step, Index client,
                                     const History& history) {
  ReadExamplesArguments reading = args.reading;
  const real* features = reading.batch;
  fill_zeros(history.row(history.blocks() - 1, 0), history.stride());
  Index row = 0;
  for (Index batch = client * args.steps; batch < (client + 1) * args.steps; batch++) {
    for (Index example = 0; example < args.lengths[batch]; example++, row++) {
      reading.rows = args.reading.rows + batch * args.batch_size + example;
      read_examples(reading, step);
      for (Index channel = 0; channel < history.channels; channel += BLOCK) {
        copy_up_to_block(history.row(channel / BLOCK, row), features + channel, history.channels - channel);
      }
    }
  }
  for (Index block = 0; block < history.blocks(); block++) {
    fill_zeros(history.row(block, row), (history.rows - row) * BLOCK);
  }
  return {0, row};
}

// Takes all of a client's steps, which fills its histories. The proximal term draws towards the server's weights.
static void train_dense_client(const TrainDenseArguments& args, const StepState& step, Index client) {
  const DenseNetwork& network = args.network;
  real* histories = args.histories.of(network, client);
  const Index last_layer = network.count - 1;
  const History logits{args.logits, network.layers[last_layer].outputs, args.histories.rows};
  auto inputs_of = [&](Index layer) { return find_inputs(network, layer, histories, logits.rows); };
  auto steps_of = [&](Index layer) { return find_steps(network, layer, histories, logits.rows); };
  auto outputs_of = [&](Index layer) { return layer == last_layer ? logits : inputs_of(layer + 1); };
  auto transpose_of = [&](const History& history) { return args.transposed + (history.values - histories); };
  auto apply_server_layer = [&](Index number, RowRange rows) {
    const DenseLayer& layer = network.layers[number];
    const real* bias = layer.has_bias ? args.packed + layer.bias_offset : nullptr;
    multiply_by_server(inputs_of(number), rows, args.packed + layer.forward_offset, bias, outputs_of(number));
  };

  // The first layer's inputs are known in advance, so all steps share its product with the server's weights.
  const History examples = inputs_of(0);
  fill_zeros(examples.end(), steps_of(last_layer).end() - examples.end());
  const RowRange all_rows = read_client_examples(args, step, client, examples);
  apply_server_layer(0, all_rows);
  transpose_rows(examples, all_rows, transpose_of(examples));

  const real decay = __builtin_fma(-step.learning_rate, args.prox_mus[client], 1);
  double loss_sum = 0;
  RowRange rows{0, 0};
  for (Index batch = client * args.steps; rows.last < all_rows.last; batch++) {
    rows = {rows.last, rows.last + args.lengths[batch]};
    for (Index number = 0; number <= last_layer; number++) {
      const DenseLayer& layer = network.layers[number];
      const History inputs = inputs_of(number);
      const History outputs = outputs_of(number);
      if (number) {
        apply_server_layer(number, rows);
        transpose_rows(inputs, rows, transpose_of(inputs));
      }
      if (rows.first) {  // A bias is a weight on an input that is always 1.
        add_correction(inputs, transpose_of(inputs), rows, layer.has_bias, steps_of(number), outputs, args.gram);
      }
      if (layer.has_relu) {
        real* values = outputs.values;
        for_each_vector_of_rows(outputs, rows, [&](Index at) { store(values + at, relu(load(values + at))); });
      }
    }
    const Index* labels = args.labels + batch * args.batch_size;
    loss_sum += take_loss(args, step, labels, logits, rows, steps_of(last_layer)) * args.lengths[batch];
    for (Index number = last_layer; number > 0; number--) {
      const History steps = steps_of(number);
      const History inputs = inputs_of(number);
      const History target = steps_of(number - 1);
      multiply_by_server(steps, rows, args.packed + network.layers[number].backward_offset, nullptr, target);
      if (rows.first) {
        add_correction(steps, transpose_of(steps), rows, 0, inputs, target, args.gram);
      }
      if (network.layers[number - 1].has_relu) {
        for_each_vector_of_rows(target, rows, [&](Index at) {
          store(target.values + at, relu_gradient(load(inputs.values + at), load(target.values + at)));
        });
      }
    }
    for (Index number = 0; number <= last_layer; number++) {
      const History steps = steps_of(number);
      const RowRange changed{decay == 1 ? rows.first : 0, rows.last};
      for_each_vector_of_rows(steps, {changed.first, rows.first},
                              [&](Index at) { store(steps.values + at, load(steps.values + at) * decay); });
      if (number) {
        transpose_rows(steps, changed, transpose_of(steps));
      }
    }
  }
  args.losses[client] = loss_sum / all_rows.last;
}

// Trains the clients from `first_client` up to `last_client`, which all start from the packed weights.
KERNEL(train_dense, TrainDenseArguments) {
  for (Index client = args.first_client; client < args.last_client; client++) {
    train_dense_client(args, step, client);
  }
}

struct AddDenseArguments {
  DenseNetwork network;
  ClientHistories histories;
  Index count;
  const Index* clients;   // [term]
  const double* weights;  // [term]
  const Index* examples;  // [client]
  real* total;            // a flat vector
};

// Adds `scale` times some values to a flat vector's.
INLINE void add_scaled_channels(real* target, const real* source, Index count, real scale) {
  real rest[BLOCK] = {};
  real* sums = count >= BLOCK ? target : rest;
  if (count < BLOCK) copy_up_to_block(rest, target, count);
  UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
    store(sums + lane, multiply_add(broadcast(scale), load(source + lane), load(sums + lane)));
  }
  if (count < BLOCK) copy_up_to_block(target, rest, count);
}

// Adds `scale`·SᵀA of one client to `total`.
static void add_client_steps(const AddDenseArguments& args, Index client, real scale) {
  real* histories = args.histories.of(args.network, client);
  const Segment all_examples{0, 0, args.examples[client]};
  for (Index number = 0; number < args.network.count; number++) {
    const DenseLayer layer = args.network.layers[number];
    const History inputs = find_inputs(args.network, number, histories, args.histories.rows);
    const History steps = find_steps(args.network, number, histories, args.histories.rows);
    real* weights = args.total + layer.flat_offset;
    for (Index out = 0; out < layer.outputs; out += BLOCK) {
      const Index outputs = min(BLOCK, layer.outputs - out);
      for (Index in = 0; in < layer.inputs; in += PANEL_BLOCKS * BLOCK) {
        alignas(64) real squares[PANEL_BLOCKS * SQUARE];
        real* target = weights + out * layer.inputs + in;
        Gemm gemm{steps.row(out / BLOCK, 0), inputs.row(in / BLOCK, 0), squares};
        gemm.rows = outputs;
        gemm.blocks = min(PANEL_BLOCKS, inputs.blocks() - in / BLOCK);
        gemm.right_stride = inputs.stride();
        gemm.result_stride = SQUARE;
        for (Index row = 0; row < outputs; row++) {
          UNROLLED for (int block = 1; block <= PANEL_BLOCKS; block++) {
            __builtin_prefetch(target + row * layer.inputs + block * BLOCK);
          }
        }
        run_transposed_gemm(gemm, &all_examples, 1);
        for (Index block = 0; block < gemm.blocks; block++) {
          for (Index row = 0; row < outputs; row++) {
            add_scaled_channels(target + row * layer.inputs + block * BLOCK, squares + block * SQUARE + row * BLOCK,
                                layer.inputs - in - block * BLOCK, scale);
          }
        }
      }
      if (!layer.has_bias) continue;
      real sums[BLOCK] = {};
      for (Index row = 0; row < all_examples.depth; row++) {
        UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
          store(sums + lane, load(sums + lane) + load(steps.row(out / BLOCK, row) + lane));
        }
      }
      add_scaled_channels(weights + layer.outputs * layer.inputs + out, sums, outputs, scale);
    }
  }
}

// Adds a weighted sum of clients' deltas to `total`. A delta is −SᵀA.
KERNEL(add_dense_deltas, AddDenseArguments) {
  for (Index term = 0; term < args.count; term++) {
    add_client_steps(args, args.clients[term], -args.weights[term]);
  }
}
