// Attention: dropout(softmax(scale · queries · keysᵀ + bias)) · values, for each head of each example.
//
// The scores are kept transposed, as [key][query]. So lanes are queries, and the softmax sums over rows. Only one panel
// of queries has scores at a time. For long sequences the backward pass computes them again, so that memory is linear
// in the lengths.
#pragma once
#include "dropout.h"
#include "heads.h"
#include "softmax.h"

constexpr Index PANEL_QUERIES = 2 * BLOCK;  // attention.py mirrors it

// The arguments that both kernels begin with.
struct AttentionArguments {
  // These three are [token][feature].
  Heads queries;
  Heads keys;
  Heads values;
  // These two are [key][query], with heads along the pixels. Each has null values where there is none.
  Heads bias;
  Heads hidden;  // where this is not zero, the score is `hidden_score`
  Index heads;
  double scale;
  double hidden_score;
  Index is_causal;     // whether each query sees only the keys up to its own position
  Index may_be_empty;  // whether a query that sees no key gets weights of zero, and not NaN
  const Flag* mask;    // of the dropout, arranged like `bias`; may be null
  double kept_scale;
  real* saved;  // the weights of all panels, from the forward pass for the backward one; may be null
  real* scratch;
};

// One head of one example, with its inputs in scratch memory.
struct Head {
  const AttentionArguments& args;
  const Index number;
  const Index example;
  real* scratch = args.scratch;
  const Matrix queries = args.queries.read(number, example, scratch);
  const Matrix keys = args.keys.read(number, example, scratch);
  const Matrix values = args.values.read(number, example, scratch);

  // The softmax applies the scale, unless something comes between the two.
  bool scales_early() const { return args.bias.map.values || args.hidden.map.values || args.is_causal; }
};

// Some queries of one head. Its matrices are [key][query].
struct Panel {
  const Head& head;
  const Index first_query;
  const AttentionArguments& args = head.args;
  const Index queries = min(PANEL_QUERIES, head.queries.rows - first_query);
  const Index keys = args.is_causal ? min(head.keys.rows, first_query + queries) : head.keys.rows;
  const Column column{keys, BLOCK};
  real* scratch = head.scratch;

  Matrix select(const Matrix& by_query) const { return by_query.slice_rows(first_query, queries); }

  Matrix take_room() { return take_matrix(scratch, keys, queries); }

  // Returns the place of the weights.
  Matrix find_weights() {
    if (!args.saved) return take_room();
    const Index heads_before = head.number * args.queries.map.examples + head.example;
    const Index blocks_before = heads_before * ceil_div(head.queries.rows, BLOCK) + first_query / BLOCK;
    const Index block_size = head.keys.rows * BLOCK;
    return {args.saved + blocks_before * block_size, keys, queries, block_size};
  }

  // Writes the product of each row of `by_key` with each of the panel's rows of `by_query`.
  void multiply_pairs(const Matrix& by_key, const Matrix& by_query, const Matrix& products) const {
    real* room = scratch;
    multiply_matrices(by_key.slice_rows(0, keys), make_transpose(select(by_query), room), products, false);
  }

  // Calls `body(query)` with the first query of each vector of a row.
  template <class Body>
  INLINE void for_each_column(Body body) const {
    for (Index query = first_query; query < first_query + ceil_div(queries, BLOCK) * BLOCK; query += LANES) {
      body(query);
    }
  }

  INLINE real* find_column(const Matrix& matrix, Index query) const {
    return matrix.row((query - first_query) / BLOCK, 0) + query % BLOCK;
  }

  // Replaces each vector of a column by `change(it, the address of its counterpart in `others`)`, if there are any.
  template <class Change>
  INLINE void combine(real* vectors, const Heads& others, Index query, Change change) const {
    if (!others.map.values) return;
    const Rows rows = others.find_rows(head.number, head.example, query / BLOCK);
    for (Index key = 0; key < keys; key++) {
      real* address = vectors + key * BLOCK;
      store(address, change(load(address), rows.values + key * rows.stride + query % BLOCK));
    }
  }

  INLINE void apply_scale(real* vectors) const {
    const real scale = args.scale;
    column.for_each([&](Index offset) INLINE_LAMBDA { store(vectors + offset, load(vectors + offset) * scale); });
  }

  // Writes the weights, before any dropout.
  NOT_INLINED void compute_weights(Matrix weights) const {
    multiply_pairs(head.keys, head.queries, weights);
    const Vector hidden_score = broadcast(args.hidden_score);
    for_each_column([&](Index query) INLINE_LAMBDA {
      real* scores = find_column(weights, query);
      if (head.scales_early()) {
        apply_scale(scores);
      }
      combine(scores, args.bias, query, [](Vector score, real* bias) { return score + load(bias); });
      combine(scores, args.hidden, query,
              [&](Vector score, real* is_hidden) { return load(is_hidden) != 0 ? hidden_score : score; });
      for (Index key = query + 1; args.is_causal && key < keys; key++) {
        real* score = scores + key * BLOCK;
        store(score, count_from(query) < real(key) ? broadcast(-INFINITE) : load(score));
      }
      const real scale = head.scales_early() ? 1 : args.scale;
      take_softmax(column, scores, scores, scale, head.queries.rows - query, args.may_be_empty);
    });
  }

  // Turns the gradient of the weights into that of the products of queries and keys, and adds to that of the bias.
  NOT_INLINED void differentiate_weights(Matrix weights, Matrix gradient, const Heads& bias_gradient) const {
    for_each_column([&](Index query) INLINE_LAMBDA {
      real* vectors = find_column(gradient, query);
      differentiate_softmax(column, find_column(weights, query), vectors, head.scales_early() ? 1 : args.scale);
      combine(vectors, args.hidden, query,
              [](Vector value, real* is_hidden) { return load(is_hidden) != 0 ? Vector{} : value; });
      combine(vectors, bias_gradient, query, [lanes = head.queries.rows - query](Vector value, real* target) {
        store(target, load(target) + keep_first(value, lanes));
        return value;
      });
      if (head.scales_early()) {
        apply_scale(vectors);
      }
    });
  }

  // Returns `source` after the dropout. If there is one, the result is written to `target`.
  NOT_INLINED Matrix drop(Matrix source, Matrix target) const {
    if (!args.mask) return source;
    const Index key_stride = args.queries.map.examples * BLOCK;
    const real scale = args.kept_scale;
    for_each_column([&](Index query) INLINE_LAMBDA {
      const Index first_pixel = (query / BLOCK * args.heads + head.number) * head.keys.rows;
      const Flag* mask = args.mask + first_pixel * key_stride + head.example * BLOCK + query % BLOCK;
      const real* values = find_column(source, query);
      real* kept = find_column(target, query);
      column.for_each([&](Index offset) INLINE_LAMBDA {
        store(kept + offset, apply_flags(load(values + offset), mask, scale));
        mask += key_stride;
      });
    });
    return target;
  }
};

struct AttendArguments : AttentionArguments {
  Heads output;
};

// Writes the attention of all heads to `output`.
KERNEL(attend, AttendArguments) {
  for (Index number = 0; number < args.heads; number++) {
    for (Index example = 0; example < args.queries.map.examples; example++) {
      Head head{args, number, example};
      const Matrix output = args.output.take_room(head.scratch);
      for (Index first = 0; first < head.queries.rows; first += PANEL_QUERIES) {
        Panel panel{head, first};
        const Matrix weights = panel.find_weights();
        panel.compute_weights(weights);
        multiply_transposed(panel.drop(weights, panel.take_room()), head.values, panel.select(output));
      }
      args.output.write(number, example, output);
    }
  }
}

struct AttendBackwardArguments : AttentionArguments {
  Heads output_gradient;
  // Each of these has null values where nothing before it trains. The bias's gradient is always added to.
  Heads query_gradient;
  Heads key_gradient;
  Heads value_gradient;
  Heads bias_gradient;
};

// Takes `output_gradient` back through attention, to the gradients of its queries, keys, values and bias.
KERNEL(attend_backward, AttendBackwardArguments) {
  for (Index number = 0; number < args.heads; number++) {
    for (Index example = 0; example < args.queries.map.examples; example++) {
      Head head{args, number, example};
      const Matrix output_gradient = args.output_gradient.read(number, example, head.scratch);
      const Matrix query_gradient = args.queries.take_room(head.scratch);
      const Matrix key_gradient = args.keys.take_room(head.scratch);
      const Matrix value_gradient = args.values.take_room(head.scratch);
      if (args.is_causal) {  // The first panel then does not reach all the keys.
        key_gradient.clear();
        value_gradient.clear();
      }
      for (Index first = 0; first < head.queries.rows; first += PANEL_QUERIES) {
        Panel panel{head, first};
        const Matrix weights = panel.find_weights();
        const Matrix gradient = panel.take_room();
        if (!args.saved) {
          panel.compute_weights(weights);
        }
        multiply_matrices(panel.drop(weights, gradient), panel.select(output_gradient), value_gradient, first > 0);
        panel.multiply_pairs(head.values, output_gradient, gradient);
        panel.differentiate_weights(weights, panel.drop(gradient, gradient), args.bias_gradient);
        multiply_matrices(gradient, panel.select(head.queries), key_gradient, first > 0);
        multiply_transposed(gradient, head.keys, panel.select(query_gradient));
      }
      auto write = [&](const Heads& target, const Matrix& gradient) {
        if (target.map.values) target.write(number, example, gradient);
      };
      write(args.query_gradient, query_gradient);
      write(args.key_gradient, key_gradient);
      write(args.value_gradient, value_gradient);
    }
  }
}
