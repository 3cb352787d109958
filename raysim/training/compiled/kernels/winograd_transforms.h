// The transforms of Winograd's convolution (Lavin and Gray 2016), whose matrices the compiler works out.
//
// A tile of outputs is Aᵀ·[(G·taps) ⊙ (B·pixels)], with the input transform B, the filter transform G and the
// output transform Aᵀ. A and G evaluate a polynomial at some points and at infinity, and B interpolates.
#pragma once
#include "vectors.h"

// A matrix with a row for each point, and a column for each term of a polynomial.
//
// Points 1 and 2 are opposite, as are 3 and 4. So their rows hold an even and an odd part instead, which a butterfly
// turns into their sum and their difference.
template <int ROWS, int COLUMNS>
struct TransformMatrix {
  static constexpr int POINTS = ROWS;
  static constexpr int TERMS = COLUMNS;
  static constexpr int PAIRS = (ROWS - 2) / 2;
  double entries[ROWS][COLUMNS] = {};

  // Returns a finite point. These are among the choices that float32 loses the fewest digits with.
  static constexpr double point(int number) {
    constexpr double of_six[] = {0, 0.625, -0.625, 1.5, -1.5};
    constexpr double of_five[] = {0, 1, -1, 2};
    return POINTS == 6 ? of_six[number] : of_five[number];
  }

  // Returns the Vandermonde matrix. With `is_scaled`, each row is divided by its Lagrange denominator.
  static constexpr TransformMatrix make_vandermonde(bool is_scaled) {
    TransformMatrix matrix;
    for (int p = 0; p < POINTS - 1; p++) {
      double value = 1;
      for (int other = 0; other < POINTS - 1; other++) {
        if (is_scaled && other != p) {
          value /= point(p) - point(other);
        }
      }
      for (int k = 0; k < TERMS; k++) {
        matrix.entries[p][k] = value;
        value *= point(p);
      }
    }
    matrix.entries[POINTS - 1][TERMS - 1] = 1;  // at infinity, a polynomial is its leading coefficient
    return matrix.split_pairs();
  }

  // Returns the matrix in which each row is the polynomial whose roots are the other points.
  static constexpr TransformMatrix make_interpolation() {
    TransformMatrix matrix;
    for (int p = 0; p < POINTS; p++) {
      double* row = matrix.entries[p];
      row[0] = 1;
      for (int other = 0; other < POINTS - 1; other++) {
        if (other == p) continue;
        for (int k = TERMS - 1; k >= 0; k--) {
          row[k] = (k ? row[k - 1] : 0) - point(other) * row[k];
        }
      }
    }
    return matrix.split_pairs();
  }

  // Returns this matrix with the rows of each pair of opposite points replaced by their even and odd parts.
  constexpr TransformMatrix split_pairs() const {
    TransformMatrix matrix = *this;
    for (int p = 1; p < 2 * PAIRS; p += 2) {
      for (int k = 0; k < TERMS; k++) {
        matrix.entries[p][k] = (entries[p][k] + entries[p + 1][k]) / 2;
        matrix.entries[p + 1][k] = (entries[p][k] - entries[p + 1][k]) / 2;
      }
    }
    return matrix;
  }
};

// The algorithm F(m × m, r × r), for tiles of m × m outputs under a filter of r × r taps.
template <int M, int R>
struct Winograd {
  static constexpr int OUTPUT_SIDE = M;
  static constexpr int FILTER_SIDE = R;
  static constexpr int INPUT_SIDE = M + R - 1;
  static constexpr auto INPUT_MATRIX = TransformMatrix<INPUT_SIDE, INPUT_SIDE>::make_interpolation();
  static constexpr auto FILTER_MATRIX = TransformMatrix<INPUT_SIDE, FILTER_SIDE>::make_vandermonde(true);
  static constexpr auto OUTPUT_MATRIX = TransformMatrix<INPUT_SIDE, OUTPUT_SIDE>::make_vandermonde(false);
};

// Replaces the values at each pair of opposite points with their sum and their difference.
template <int PAIRS>
INLINE void apply_butterflies(Vector* values) {
  UNROLLED for (int p = 1; p < 2 * PAIRS; p += 2) {
    Vector sum = values[p] + values[p + 1];
    values[p + 1] = values[p] - values[p + 1];
    values[p] = sum;
  }
}

// Multiplies the values `read(k)` by the matrix, or by its transpose, and calls `write(i, result)` for each result.
// Once this is unrolled, the matrix's zeros and ones cost nothing.
template <const auto& MATRIX, bool TRANSPOSED, class Read, class Write>
INLINE void transform_1d(Read read, Write write) {
  constexpr int READS = TRANSPOSED ? MATRIX.POINTS : MATRIX.TERMS;
  constexpr int WRITES = TRANSPOSED ? MATRIX.TERMS : MATRIX.POINTS;
  Vector values[READS];
  Vector results[WRITES];
  UNROLLED for (int k = 0; k < READS; k++) {
    values[k] = read(k);
  }
  if (TRANSPOSED) {
    apply_butterflies<MATRIX.PAIRS>(values);
  }
  UNROLLED for (int i = 0; i < WRITES; i++) {
    bool has_begun = false;
    results[i] = Vector{};
    // Pass 0 takes the factors of 1, since a sum that begins with one saves a multiplication. Pass 1 takes the others.
    UNROLLED for (int pass = 0; pass < 2; pass++) {
      UNROLLED for (int k = 0; k < READS; k++) {
        real factor = TRANSPOSED ? MATRIX.entries[k][i] : MATRIX.entries[i][k];
        if (factor == 0 || (factor == 1) == pass) continue;
        if (factor == 1) {
          results[i] = has_begun ? results[i] + values[k] : values[k];
        } else {
          results[i] = has_begun ? multiply_add(broadcast(factor), values[k], results[i]) : factor * values[k];
        }
        has_begun = true;
      }
    }
  }
  if (!TRANSPOSED) {
    apply_butterflies<MATRIX.PAIRS>(results);
  }
  UNROLLED for (int i = 0; i < WRITES; i++) {
    write(i, results[i]);
  }
}

// Transforms a tile down its columns and then along its rows. `read` and `write` take an index in row-major order.
template <const auto& MATRIX, bool TRANSPOSED, class Read, class Write>
INLINE void transform_2d(Read read, Write write) {
  constexpr int READS = TRANSPOSED ? MATRIX.POINTS : MATRIX.TERMS;
  constexpr int WRITES = TRANSPOSED ? MATRIX.TERMS : MATRIX.POINTS;
  Vector halfway[WRITES][READS];
  UNROLLED for (int j = 0; j < READS; j++) {
    transform_1d<MATRIX, TRANSPOSED>([&](int i) INLINE_LAMBDA { return read(i * READS + j); },
                                     [&](int i, Vector value) INLINE_LAMBDA { halfway[i][j] = value; });
  }
  UNROLLED for (int i = 0; i < WRITES; i++) {
    transform_1d<MATRIX, TRANSPOSED>([&](int j) INLINE_LAMBDA { return halfway[i][j]; },
                                     [&](int j, Vector value) INLINE_LAMBDA { write(i * WRITES + j, value); });
  }
}
