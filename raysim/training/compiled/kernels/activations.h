// Activations and other functions of one value, with their derivatives. Most kernels can apply a ReLU without these.
#pragma once
#include "functions.h"
#include "kernel.h"

// A function with its settings. `Activation` in layers/activations.py mirrors it.
struct Activation {
  enum Kind : Index {
    HARDTANH,
    LEAKY_RELU,
    HARDSIGMOID,
    HARDSWISH,
    SIGMOID,
    SILU,
    TANH,
    GELU,
    GELU_TANH,
    ELU,
    SOFTPLUS,
    MISH,
    ABS,
    EXP,
    ERF,
    POWER,
  };

  Kind kind;
  double first;
  double second;
};

struct ValueAndSlope {
  Vector value;
  Vector slope;
};

// Returns x·gate(x) and its derivative.
INLINE ValueAndSlope apply_gate(Vector x, ValueAndSlope gate) {
  return {x * gate.value, multiply_add(x, gate.slope, gate.value)};
}

INLINE ValueAndSlope evaluate_sigmoid(Vector x) {
  Vector value = sigmoid(x);
  return {value, value * (1 - value)};
}

INLINE ValueAndSlope evaluate_hardsigmoid(Vector x, real slope = 1. / 6) {
  return {clamp(x + 3, Vector{}, broadcast(6)) * real(1. / 6), absolute(x) >= 3 ? Vector{} : broadcast(slope)};
}

// Calls `body(function)`, where `function(x)` returns the activation's `ValueAndSlope`. The compiler leaves out
// whichever of the two the body does not use. At a kink, the slope is the one that PyTorch takes.
template <class Body>
INLINE void dispatch_activation(const Activation& activation, Body body) {
  const Vector first = broadcast(activation.first);
  const Vector second = broadcast(activation.second);
  const Vector zero = {};
  const Vector one = broadcast(1);
  switch (activation.kind) {
    case Activation::HARDTANH:  // with its lower and upper bound
      return body([=](Vector x) INLINE_LAMBDA {
        return ValueAndSlope{clamp(x, first, second), x <= first ? zero : x >= second ? zero : one};
      });
    case Activation::LEAKY_RELU:  // with its slopes below and above zero
      return body([=](Vector x) INLINE_LAMBDA {
        Vector slope = x > 0 ? second : first;
        return ValueAndSlope{x * slope, slope};
      });
    case Activation::HARDSIGMOID:  // PyTorch rounds its slope to float32 in float64 too
      return body([](Vector x) INLINE_LAMBDA { return evaluate_hardsigmoid(x, 1.f / 6); });
    case Activation::HARDSWISH:
      return body([](Vector x) INLINE_LAMBDA { return apply_gate(x, evaluate_hardsigmoid(x)); });
    case Activation::SIGMOID:
      return body([](Vector x) INLINE_LAMBDA { return evaluate_sigmoid(x); });
    case Activation::SILU:
      return body([](Vector x) INLINE_LAMBDA { return apply_gate(x, evaluate_sigmoid(x)); });
    case Activation::TANH:
      return body([](Vector x) INLINE_LAMBDA {
        Vector value = hyperbolic_tangent(x);
        return ValueAndSlope{value, 1 - value * value};
      });
    case Activation::GELU:
      return body([](Vector x) INLINE_LAMBDA {
        NormalDistribution normal = evaluate_normal_distribution(x);
        return apply_gate(x, {normal.cumulative, normal.density});
      });
    case Activation::GELU_TANH:
      return body([](Vector x) INLINE_LAMBDA {
        // (1 + tanh(y)) / 2 is sigmoid(2y).
        constexpr double LINEAR = 1.59576912160573071176;  // 2·√(2/π)
        constexpr double CUBIC = 0.044715 * LINEAR;
        ValueAndSlope gate = evaluate_sigmoid(x * multiply_add(x * x, broadcast(CUBIC), broadcast(LINEAR)));
        return apply_gate(x, {gate.value, gate.slope * multiply_add(x * x, broadcast(3 * CUBIC), broadcast(LINEAR))});
      });
    case Activation::ELU:  // with its factors below and above zero
      return body([=](Vector x) INLINE_LAMBDA {
        Vector value = x > 0 ? second * x : first * exponential_minus_one(x);
        return ValueAndSlope{value, x > 0 ? second : first * exponential(x)};
      });
    case Activation::SOFTPLUS:  // with its beta and its threshold
      return body([=](Vector x) INLINE_LAMBDA {
        Vector scaled = x * first;
        Vector value = (relu(scaled) + logarithm_of_one_plus(exponential(-absolute(scaled)))) / first;
        return ValueAndSlope{scaled > second ? x : value, scaled > second ? one : sigmoid(scaled)};
      });
    case Activation::MISH:
      return body([](Vector x) INLINE_LAMBDA {
        // tanh(softplus(x)) is n / (n + 2), with n = e^x·(e^x + 2). Beyond 40 it is 1, and n would overflow.
        Vector power = exponential(x > 40 ? broadcast(40) : x);
        Vector numerator = power * (power + 2);
        Vector reciprocal = 1 / (numerator + 2);
        return apply_gate(x, {numerator * reciprocal, 4 * power * reciprocal * (power + 1) * reciprocal});
      });
    case Activation::ABS:
      return body([=](Vector x) INLINE_LAMBDA {
        return ValueAndSlope{absolute(x), x > 0 ? one : x < 0 ? -one : zero};
      });
    case Activation::EXP:
      return body([](Vector x) INLINE_LAMBDA { return ValueAndSlope{exponential(x), exponential(x)}; });
    case Activation::ERF:
      return body([](Vector x) INLINE_LAMBDA {
        constexpr real ROOT_OF_TWO = 1.41421356237309504880;
        NormalDistribution normal = evaluate_normal_distribution(x * ROOT_OF_TWO);
        return ValueAndSlope{2 * normal.cumulative - 1, 2 * ROOT_OF_TWO * normal.density};
      });
    case Activation::POWER:  // with its exponent, a multiple of one half
      return body([=, halves = Index(2 * activation.first)](Vector x) INLINE_LAMBDA {
        return ValueAndSlope{raise_to_halves(x, halves), first * raise_to_halves(x, halves - 2)};
      });
  }
}

// Writes the activation of `count` values to `output`, which may be `input`.
static NOT_INLINED void activate_values(const Activation& activation, const real* input, real* output, Index count) {
  dispatch_activation(activation, [=](auto function) INLINE_LAMBDA {
    for (Index offset = 0; offset < count; offset += LANES) {
      store(output + offset, function(load(input + offset)).value);
    }
  });
}

// Multiplies `count` values of a gradient by the activation's slope at `input`.
static NOT_INLINED void multiply_by_slopes(const Activation& activation, const real* input, real* gradient,
                                           Index count) {
  dispatch_activation(activation, [=](auto function) INLINE_LAMBDA {
    for (Index offset = 0; offset < count; offset += LANES) {
      store(gradient + offset, load(gradient + offset) * function(load(input + offset)).slope);
    }
  });
}

struct ActivateArguments {
  Map input;
  real* target;  // laid out like `input`: forwards the output, and backwards its gradient
  Index channels;
  Activation activation;
};

// Sets the lanes past the last channel of `target` to zero. A function or its slope may be anything at zero.
static void clear_target_padding(const ActivateArguments args) {
  const Index last_channels = args.channels % BLOCK;
  real* last_block = args.target + (args.input.blocks - 1) * args.input.block_stride;
  for (int lane = 0; last_channels && lane < BLOCK; lane += LANES) {
    for (real* values = last_block + lane; values < last_block + args.input.rows() * BLOCK; values += BLOCK) {
      store(values, clear_padding(load(values), lane, last_channels));
    }
  }
}

// Writes the activation of the map `input` to the map `target`.
KERNEL(activate, ActivateArguments) {
  for (Index block = 0; block < args.input.blocks; block++) {
    real* output = args.target + block * args.input.block_stride;
    activate_values(args.activation, args.input.row(block, 0), output, args.input.rows() * BLOCK);
  }
  clear_target_padding(args);
}

// Takes the gradient in the map `target` back through an activation, in place.
KERNEL(activate_backward, ActivateArguments) {
  for (Index block = 0; block < args.input.blocks; block++) {
    real* gradient = args.target + block * args.input.block_stride;
    multiply_by_slopes(args.activation, args.input.row(block, 0), gradient, args.input.rows() * BLOCK);
  }
  clear_target_padding(args);
}
