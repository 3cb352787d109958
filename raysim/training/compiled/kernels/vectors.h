// The SIMD vector type, and the operations on it that all kernels share.
//
// Vectors run along channels and sums never do, and every fused multiply-add is written out. So results are
// bit-identical for every vector width and every compiler.
#pragma once

using real = REAL;  // `float` or `double`, from the compiler's command line
using Index = __INT64_TYPE__;

#if defined(__AVX512F__)
#define NATIVE_BYTES 64
#elif defined(__AVX2__)
#define NATIVE_BYTES 32
#else
#define NATIVE_BYTES 16
#endif
// Tests set another width than the processor's own.
#ifndef VECTOR_BYTES
#define VECTOR_BYTES NATIVE_BYTES
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOT_INLINED __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

// A block is the channels that lie side by side in memory.
constexpr int BLOCK = 16;
// A square is the weights between one block of input channels and one block of output channels.
constexpr int SQUARE = BLOCK * BLOCK;
// The values in one vector.
constexpr int LANES = VECTOR_BYTES / sizeof(real);
constexpr int VECTORS_PER_BLOCK = BLOCK / LANES;

typedef real Vector __attribute__((vector_size(VECTOR_BYTES)));

// Hands a number to a lambda at compile time, as `std::integral_constant` does.
template <int NUMBER>
struct Constant {
  static constexpr int VALUE = NUMBER;
};

INLINE Index min(Index a, Index b) {
  return a < b ? a : b;
}

INLINE Index ceil_div(Index dividend, Index divisor) {
  return (dividend + divisor - 1) / divisor;
}

INLINE Vector load(const real* source) {
  Vector values;
  __builtin_memcpy(&values, source, sizeof values);
  return values;
}

INLINE void store(real* target, Vector values) {
  __builtin_memcpy(target, &values, sizeof values);
}

// Returns a vector with the value in every lane. Subtracting zero, unlike adding it, keeps the sign of -0.
INLINE Vector broadcast(real value) {
  return value - Vector{};
}

INLINE void copy_block(real* target, const real* source) {
  UNROLLED for (int lane = 0; lane < BLOCK; lane += LANES) {
    store(target + lane, load(source + lane));
  }
}

INLINE void fill_zeros(real* values, Index count) {
  __builtin_memset(values, 0, count * sizeof(real));
}

// Returns a·b + c, rounded once: a fused multiply-add.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) {
#if VECTOR_BYTES <= NATIVE_BYTES && defined(__FMA__)
  if constexpr (sizeof(real) == 4) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  } else {
    __asm__("vfmadd231pd %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
  }
#elif VECTOR_BYTES == NATIVE_BYTES && defined(__aarch64__)
  if constexpr (sizeof(real) == 4) {
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  } else {
    __asm__("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
  }
#else
  for (int i = 0; i < LANES; i++) {
    c[i] = sizeof(real) == 4 ? __builtin_fmaf(a[i], b[i], c[i]) : __builtin_fma(a[i], b[i], c[i]);
  }
#endif
  return c;
}

// Returns a bit for each lane, which is set where `a` equals `b`.
INLINE unsigned find_equal_lanes(Vector a, Vector b) {
  unsigned bits = 0;
#if VECTOR_BYTES == NATIVE_BYTES && defined(__AVX2__)
  if constexpr (sizeof(real) == 4) {
#if VECTOR_BYTES == 64
    __asm__("vcmpeqps %2, %1, %%k1; kmovw %%k1, %0" : "=r"(bits) : "v"(a), "v"(b) : "k1");
#else
    __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(a == b));
#endif
    return bits;
  }
#endif
  UNROLLED for (int lane = 0; lane < LANES; lane++) {
    bits |= unsigned(a[lane] == b[lane]) << lane;
  }
  return bits;
}

// ReLU and its gradient both let a NaN through, as PyTorch's do, so that a run which diverges is seen to.
INLINE Vector relu(Vector values) {
  return values < 0 ? Vector{} : values;
}

INLINE Vector relu_gradient(Vector output, Vector gradient) {
  return output <= 0 ? Vector{} : gradient;
}

// `MakeLaneSequence<N>` derives from `LaneSequence<0, ..., N - 1>`, as with `std::make_index_sequence`.
template <int... LANE>
struct LaneSequence {};

template <int COUNT, int... LANE>
struct MakeLaneSequence : MakeLaneSequence<COUNT - 1, COUNT - 1, LANE...> {};

template <int... LANE>
struct MakeLaneSequence<0, LANE...> : LaneSequence<LANE...> {};

// Returns the given lanes of `a` and `b`. Those of `b` are numbered from LANES on.
template <int... LANE>
INLINE Vector shuffle(Vector a, Vector b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANE...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){LANE...});
#endif
}

// Transposes LANES vectors in place, by swapping the off-diagonal submatrices of side SIZE, then of half that side,
// and so on.
template <int SIZE, int... LANE>
INLINE void transpose_vectors(Vector* rows, LaneSequence<LANE...> lanes) {
  UNROLLED for (int i = 0; i < LANES; i++) {
    if (i & SIZE) continue;
    Vector upper = rows[i];
    Vector lower = rows[i + SIZE];
    rows[i] = shuffle<(LANE & SIZE ? LANES + LANE - SIZE : LANE)...>(upper, lower);
    rows[i + SIZE] = shuffle<(LANE & SIZE ? LANES + LANE : LANE + SIZE)...>(upper, lower);
  }
  if constexpr (SIZE > 1) {
    transpose_vectors<SIZE / 2>(rows, lanes);
  }
}

// Writes the first `count` rows of the transpose of a BLOCK × BLOCK matrix, whose row i begins at `locate_row(i)`.
template <class LocateRow>
INLINE void transpose_rows(LocateRow locate_row, real* target, Index target_stride, Index count) {
  for (int i = 0; i < BLOCK; i += LANES) {
    for (int j = 0; j < count; j += LANES) {
      Vector rows[LANES];
      UNROLLED for (int k = 0; k < LANES; k++) {
        rows[k] = load(locate_row(i + k) + j);
      }
      transpose_vectors<LANES / 2>(rows, MakeLaneSequence<LANES>{});
      UNROLLED for (int k = 0; k < LANES; k++) {
        if (j + k < count) {
          store(target + (j + k) * target_stride + i, rows[k]);
        }
      }
    }
  }
}

// Writes the transpose of a BLOCK × BLOCK matrix. Each stride leads from one row to the next.
static void transpose_square(const real* source, Index source_stride, real* target, Index target_stride) {
  transpose_rows([&](int row) INLINE_LAMBDA { return source + row * source_stride; }, target, target_stride, BLOCK);
}
