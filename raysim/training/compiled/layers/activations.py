"""Activations other than ReLU, and other functions of one value."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from raysim.training.compiled.graph import Layer, require
from raysim.training.compiled.layers.arithmetic import lower_add, lower_mul
from raysim.training.compiled.layers.elementwise import lower_relu
from raysim.training.compiled.layers.indexing import lower_chunk
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor

_MAX_EXPONENT = 8
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


class Kind(IntEnum):
    """Mirrors `Activation::Kind` in kernels/activations.h."""

    HARDTANH = 0
    LEAKY_RELU = 1
    HARDSIGMOID = 2
    HARDSWISH = 3
    SIGMOID = 4
    SILU = 5
    TANH = 6
    GELU = 7
    GELU_TANH = 8
    ELU = 9
    SOFTPLUS = 10
    MISH = 11
    ABS = 12
    EXP = 13
    ERF = 14
    POWER = 15


class Activation(NamedTuple):
    """A function with its settings, which `dispatch_activation` in kernels/activations.h explains."""

    kind: Kind
    first: float = 0.0
    second: float = 0.0

    @property
    def keeps_zero(self) -> bool:
        """Whether it maps zero to zero, and has a finite slope there, as the lanes past the last channel need."""
        if self.kind == Kind.HARDTANH:
            return self.first <= 0 <= self.second
        return self.kind not in (Kind.HARDSIGMOID, Kind.SIGMOID, Kind.SOFTPLUS, Kind.EXP, Kind.ERF, Kind.POWER)


@dataclass(frozen=True)
class Activate(Layer):
    """An activation that is not fused into the layer before it."""

    activation: Activation


def _add_activation(
    builder: GraphBuilder, input: TracedTensor, activation: Activation, inplace: bool = False
) -> TracedTensor:
    # A whole number would reach the kernel as an integer.
    activation = activation._replace(first=float(activation.first), second=float(activation.second))
    source = builder.read_map(input, allow_reshaped=True)
    return builder.add_elementwise_layer(Activate, [source], input, inplace, activation=activation)


def _lowers_activation(*names: str) -> Callable[[Callable[..., Activation]], Callable[..., Activation]]:
    """Register the lowerings of a function and of its form in place, given what turns its settings into an activation.

    `inplace` must come by keyword, as the functions of `torch.nn.functional` pass it on.
    """

    def register(describe: Callable[..., Activation]) -> Callable[..., Activation]:
        def lower(
            builder: GraphBuilder, input: TracedTensor, *settings: Any, inplace: bool = False, **keywords: Any
        ) -> TracedTensor:
            is_plain = all(isinstance(value, int | float | str | None) for value in (*settings, *keywords.values()))
            require(is_plain, f"gives {names[0]} a tensor where the kernels need a number")
            require(input.dtype == builder.dtype, f"applies {names[0]} to {input.dtype}")
            return _add_activation(builder, input, describe(*settings, **keywords), inplace)

        def lower_in_place(builder: GraphBuilder, input: TracedTensor, *settings: Any, **keywords: Any) -> TracedTensor:
            return lower(builder, input, *settings, inplace=True, **keywords)

        lowers(*names)(lower)
        lowers(*(f"{name}_" for name in names))(lower_in_place)
        return describe

    return register


_lowers_activation("abs")(lambda: Activation(Kind.ABS))
_lowers_activation("erf")(lambda: Activation(Kind.ERF))
_lowers_activation("exp")(lambda: Activation(Kind.EXP))
_lowers_activation("hardsigmoid")(lambda: Activation(Kind.HARDSIGMOID))
_lowers_activation("hardswish")(lambda: Activation(Kind.HARDSWISH))
_lowers_activation("mish")(lambda: Activation(Kind.MISH))
_lowers_activation("relu6")(lambda: Activation(Kind.HARDTANH, 0, 6))
_lowers_activation("rsqrt")(lambda: Activation(Kind.POWER, -0.5))
_lowers_activation("selu")(lambda: Activation(Kind.ELU, _SELU_ALPHA * _SELU_SCALE, _SELU_SCALE))
_lowers_activation("sigmoid")(lambda: Activation(Kind.SIGMOID))
_lowers_activation("silu")(lambda: Activation(Kind.SILU))
_lowers_activation("sqrt")(lambda: Activation(Kind.POWER, 0.5))
_lowers_activation("square")(lambda: Activation(Kind.POWER, 2))
_lowers_activation("tanh")(lambda: Activation(Kind.TANH))


@_lowers_activation("hardtanh")
def _describe_hardtanh(min_val: float = -1, max_val: float = 1) -> Activation:
    return Activation(Kind.HARDTANH, min_val, max_val)


@_lowers_activation("clamp", "clip", "clamp_min")
def _describe_clamp(min: float | None = None, max: float | None = None) -> Activation:
    return Activation(Kind.HARDTANH, -math.inf if min is None else min, math.inf if max is None else max)


@_lowers_activation("clamp_max")
def _describe_clamp_max(max: float) -> Activation:
    return _describe_clamp(max=max)


@_lowers_activation("leaky_relu")
def _describe_leaky_relu(negative_slope: float = 0.01) -> Activation:
    return Activation(Kind.LEAKY_RELU, negative_slope, 1)


@_lowers_activation("gelu")
def _describe_gelu(approximate: str = "none") -> Activation:
    return Activation({"none": Kind.GELU, "tanh": Kind.GELU_TANH}[approximate])


@_lowers_activation("elu")
def _describe_elu(alpha: float = 1) -> Activation:
    return Activation(Kind.ELU, alpha, 1)


@_lowers_activation("softplus")
def _describe_softplus(beta: float = 1, threshold: float = 20) -> Activation:
    return Activation(Kind.SOFTPLUS, beta, threshold)


@_lowers_activation("pow")
def _describe_power(exponent: float) -> Activation:
    require(0 < abs(exponent) <= _MAX_EXPONENT and exponent % 0.5 == 0, f"raises a tensor to the power of {exponent}")
    return Activation(Kind.POWER, exponent)


@lowers("prelu")
def lower_prelu(builder: GraphBuilder, input: TracedTensor, weight: TracedTensor) -> TracedTensor:
    slopes = weight.view(weight.indices.reshape(-1, *[1] * (input.rank - 2)))
    negative_part = _add_activation(builder, input, Activation(Kind.LEAKY_RELU, 1, 0))
    return lower_add(builder, lower_relu(builder, input), lower_mul(builder, negative_part, slopes))


@lowers("glu")
def lower_glu(builder: GraphBuilder, input: TracedTensor, dim: int = -1) -> TracedTensor:
    values, gates = lower_chunk(builder, input, 2, dim)
    return lower_mul(builder, values, _add_activation(builder, gates, Activation(Kind.SIGMOID)))


@emit_layer.register
def emit_activation(layer: Activate, builder: PassBuilder) -> EmitBackward:
    source = builder.get_view(layer.inputs[0])
    builder.call("activate", source, builder.get_view(layer.output).values, layer.output.channels, *layer.activation)

    def emit_backward(gradient: MapView) -> None:
        builder.call("activate_backward", source, gradient.values, layer.output.channels, *layer.activation)
        builder.add_gradient(layer.inputs[0], gradient)

    return emit_backward
