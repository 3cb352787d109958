// Small matrices inside maps, such as the heads of attention: their copies to scratch memory, and their products.
#pragma once
#include "gemm.h"
#include "kernel.h"
#include "lanes.h"

// A matrix in scratch memory, as [block of columns][row][BLOCK]. It has room for whole squares.
struct Matrix {
  real* values;
  Index rows;
  Index columns;
  Index block_stride;

  Index blocks() const { return ceil_div(columns, BLOCK); }
  real* row(Index block, Index number) const { return values + block * block_stride + number * BLOCK; }
  Matrix slice_rows(Index first, Index count) const { return {row(0, first), count, columns, block_stride}; }
  void clear() const { fill_zeros(values, blocks() * block_stride); }
};

// Returns a matrix at the start of `scratch`, and moves that past it. `count_matrix_values` in heads.py mirrors it.
INLINE Matrix take_matrix(real*& scratch, Index rows, Index columns) {
  const Matrix matrix{scratch, rows, columns, ceil_div(rows, BLOCK) * SQUARE};
  scratch += matrix.blocks() * matrix.block_stride;
  return matrix;
}

// Rows of BLOCK values, at equal distances.
struct Rows {
  real* values;
  Index stride;
};

// Takes BLOCK values from each row of `low` followed by that of `high`, from `shift` on. Those from `first` up to
// `last` go to the same lanes of `target`, or are added to them, and zeros go to the others.
static void move_rows(Rows low, Rows high, Index shift, Index first, Index last, Rows target, Index count, bool adds) {
  if (!shift && first <= 0 && last >= BLOCK && !adds) {
    for (Index row = 0; row < count; row++) {
      copy_block(target.values + row * target.stride, low.values + row * low.stride);
    }
    return;
  }
  // A load across two recent stores would stall, so many rows are stored before the first is loaded.
  constexpr Index ROWS_AT_ONCE = 32;
  alignas(VECTOR_BYTES) real pairs[ROWS_AT_ONCE][2 * BLOCK];
  for (Index start = 0; start < count; start += ROWS_AT_ONCE) {
    const Index rows = min(ROWS_AT_ONCE, count - start);
    for (Index i = 0; i < rows; i++) {
      copy_block(pairs[i], low.values + (start + i) * low.stride);
      copy_block(pairs[i] + BLOCK, high.values + (start + i) * high.stride);
    }
    for (int lane = 0; lane < BLOCK; lane += LANES) {
      const auto is_moved = (count_from(lane) >= real(first)) & (count_from(lane) < real(last));
      for (Index i = 0; i < rows; i++) {
        real* address = target.values + (start + i) * target.stride + lane;
        const Vector values = is_moved ? load(pairs[i] + shift + lane) : Vector{};
        store(address, adds ? values + load(address) : values);
      }
    }
  }
}

// A matrix for each head of each example. Its rows are consecutive pixels of a map, and its columns are channels.
struct Heads {
  Map map;
  Index rows;
  Index columns;
  // These two lead from one head to the next.
  Index channel_stride;
  Index pixel_stride;
  Index adds;  // whether `write` adds to the map; otherwise each head must begin a block

  Matrix take_room(real*& scratch) const { return take_matrix(scratch, rows, columns); }

  // Copies one head of one example to a new matrix, with zeros up to the end of its last square.
  Matrix read(Index head, Index example, real*& scratch) const {
    const Matrix matrix = take_room(scratch);
    const Index shift = head * channel_stride % BLOCK;
    for (Index block = 0; block < matrix.blocks(); block++) {
      const Index lanes = min(BLOCK, columns - block * BLOCK);
      const Rows low = find_rows(head, example, block);
      const Rows high = shift + lanes > BLOCK ? find_rows(head, example, block + 1) : low;
      move_rows(low, high, shift, 0, lanes, {matrix.row(block, 0), BLOCK}, matrix.rows, false);
      fill_zeros(matrix.row(block, matrix.rows), matrix.block_stride - matrix.rows * BLOCK);
    }
    return matrix;
  }

  // Copies a matrix to one head of one example.
  void write(Index head, Index example, const Matrix& matrix) const {
    const Index shift = head * channel_stride % BLOCK;
    for (Index block = 0; block * BLOCK < shift + matrix.columns; block++) {
      const Rows high{matrix.row(min(block, matrix.blocks() - 1), 0), BLOCK};
      const Rows low = shift && block ? Rows{matrix.row(block - 1, 0), BLOCK} : high;
      const Index first = shift - block * BLOCK;
      move_rows(low, high, (BLOCK - shift) % BLOCK, first, first + matrix.columns, find_rows(head, example, block),
                matrix.rows, adds);
    }
  }

  // Returns a head's rows in the block that lies `block` after its first.
  Rows find_rows(Index head, Index example, Index block) const {
    real* first_pixel = map.pixel(head * channel_stride / BLOCK + block, head * pixel_stride);
    return {first_pixel + example * BLOCK, map.examples * BLOCK};
  }
};

// Writes the transpose of `source`, with the zeros that fill its squares, to `target`.
static void transpose_matrix(const Matrix& source, const Matrix& target) {
  for (Index row = 0; row < source.rows; row += BLOCK) {
    for (Index block = 0; block < source.blocks(); block++) {
      transpose_square(source.row(block, row), BLOCK, target.row(row / BLOCK, block * BLOCK), BLOCK);
    }
  }
}

// Writes or adds left · right to `result`. `right` must have zeros after its last row, up to the end of the square.
static void multiply_matrices(const Matrix& left, const Matrix& right, const Matrix& result, bool adds) {
  const Segment whole{0, 0, left.columns};
  for (Index block = 0; block < right.blocks(); block += PANEL_BLOCKS) {
    Gemm gemm{left.values, right.row(block, 0), result.row(block, 0)};
    gemm.rows = left.rows;
    gemm.blocks = min(PANEL_BLOCKS, right.blocks() - block);
    gemm.left_stride = left.block_stride;
    gemm.right_stride = right.block_stride;
    gemm.result_stride = result.block_stride;
    gemm.resumes = adds;
    run_gemm(gemm, &whole, 1);
  }
}

// Writes leftᵀ · right to `result`.
static void multiply_transposed(const Matrix& left, const Matrix& right, const Matrix& result) {
  const Segment whole{0, 0, left.rows};
  for (Index block = 0; block < left.blocks(); block++) {
    Gemm gemm{left.row(block, 0), right.values, result.row(0, block * BLOCK)};
    gemm.rows = min(BLOCK, left.columns - block * BLOCK);
    gemm.blocks = right.blocks();
    gemm.right_stride = right.block_stride;
    gemm.result_stride = result.block_stride;
    run_transposed_gemm(gemm, &whole, 1);
  }
}

// Returns the transpose of a matrix, in `scratch`.
INLINE Matrix make_transpose(const Matrix& source, real*& scratch) {
  const Matrix target = take_matrix(scratch, source.columns, source.rows);
  transpose_matrix(source, target);
  return target;
}

struct MultiplyHeadsArguments {
  Heads left;
  Heads right;
  Heads result;
  Index transposes_left;
  Index transposes_right;
  Index heads;
  real* scratch;  // with room for the result, for `left`, and twice for `right`
};

// Writes left · right to `result`, for each head of each example. Either factor may be transposed first.
KERNEL(multiply_heads, MultiplyHeadsArguments) {
  for (Index head = 0; head < args.heads; head++) {
    for (Index example = 0; example < args.left.map.examples; example++) {
      real* scratch = args.scratch;
      const Matrix left = args.left.read(head, example, scratch);
      const Matrix stored_right = args.right.read(head, example, scratch);
      const Matrix right = args.transposes_right ? make_transpose(stored_right, scratch) : stored_right;
      const Matrix result = args.result.take_room(scratch);
      if (args.transposes_left) {
        multiply_transposed(left, right, result);
      } else {
        multiply_matrices(left, right, result, false);
      }
      args.result.write(head, example, result);
    }
  }
}
