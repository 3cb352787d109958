"""Sums, differences, products and quotients with PyTorch's broadcasting, and the masks that comparisons make.

Truth values and whole numbers lie in feature maps as floating-point numbers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from raysim.training.compiled.graph import FeatureMap, Layer, require
from raysim.training.compiled.layers.elementwise import Add
from raysim.training.compiled.lowering import GraphBuilder, Lowering, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor, align_batches

Operand = TracedTensor | float


class NumberOperation(IntEnum):
    """Mirrors `NumberOperation` in kernels/arithmetic.h."""

    AFFINE = 0
    RECIPROCAL = 1
    EQUAL = 2
    LESS = 3
    GREATER = 4
    AT_MOST = 5
    AT_LEAST = 6


@dataclass(frozen=True)
class Affine(Layer):
    """Multiplies its input by a number, and adds another."""

    scale: float
    shift: float


@dataclass(frozen=True)
class Reciprocal(Layer):
    """Divides 1 by its input."""


@dataclass(frozen=True)
class Product(Layer):
    """Multiplies two feature maps. The second may have a single pixel, which then serves for all."""


@dataclass(frozen=True)
class Comparison(Layer):
    """Compares its input, which depends on no parameter, with a number. That gives 1 or 0."""

    operation: NumberOperation
    number: float


@dataclass(frozen=True)
class MaskedFill(Layer):
    """Replaces its first input by a number wherever the second, a mask, is not zero."""

    value: float


@lowers("add")
def lower_add(builder: GraphBuilder, input: Any, other: Any, alpha: float = 1) -> TracedTensor:
    dtype = _find_result_type(builder, input, other)
    require(dtype != torch.bool, "adds masks")
    first, second = _put_tensor_first(_scale(builder, input, 1), _scale(builder, other, alpha))
    if not isinstance(second, TracedTensor):
        return replace(_add_affine(builder, first, 1, second), dtype=dtype)
    return replace(_add_combination(builder, Add, *_put_larger_first(builder, first, second)), dtype=dtype)


@lowers("sub", "subtract")
def lower_sub(builder: GraphBuilder, input: Any, other: Any, alpha: float = 1) -> TracedTensor:
    if not isinstance(input, TracedTensor):
        return replace(_add_affine(builder, other, -alpha, input), dtype=_find_result_type(builder, input, other))
    return lower_add(builder, input, other, -alpha)


@lowers("neg")
def lower_neg(builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
    return lower_mul(builder, input, -1)


@lowers("mul", "multiply")
def lower_mul(builder: GraphBuilder, input: Any, other: Any) -> TracedTensor:
    dtype = _find_result_type(builder, input, other)
    first, second = _put_tensor_first(input, other)
    if not isinstance(second, TracedTensor):
        return replace(_add_affine(builder, first, second, 0), dtype=dtype)
    return replace(_add_combination(builder, Product, *_put_larger_first(builder, first, second)), dtype=dtype)


@lowers("addcmul")
def lower_addcmul(builder: GraphBuilder, input: Any, tensor1: Any, tensor2: Any, value: float = 1) -> TracedTensor:
    return lower_add(builder, input, lower_mul(builder, tensor1, tensor2), alpha=value)


@lowers("truediv", "div", "divide", "true_divide")
def lower_div(builder: GraphBuilder, input: Any, other: Any, rounding_mode: str | None = None) -> TracedTensor:
    require(rounding_mode is None, "rounds a quotient")
    if not _find_result_type(builder, input, other).is_floating_point:
        require(builder.dtype == torch.get_default_dtype(), f"computes in {torch.get_default_dtype()}")
    divisor = _unwrap_number(other)
    if isinstance(divisor, TracedTensor):
        return lower_mul(builder, input, lower_reciprocal(builder, divisor))
    require(divisor != 0, "divides by zero")
    return lower_mul(builder, input, 1 / divisor)


@lowers("reciprocal")
def lower_reciprocal(builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
    return _add_unary(builder, Reciprocal, input)


@lowers("masked_fill")
def lower_masked_fill(builder: GraphBuilder, input: TracedTensor, mask: TracedTensor, value: Any) -> TracedTensor:
    value = _unwrap_number(value)
    require(not isinstance(value, TracedTensor), "fills a mask with a tensor")
    input, mask = align_batches([input, mask], builder.batch_size)
    number = float(torch.tensor(value, dtype=torch.float64).to(input.dtype))
    return replace(_add_combination(builder, MaskedFill, input, mask, value=number), dtype=input.dtype)


@lowers("where")
def lower_where(builder: GraphBuilder, condition: TracedTensor, input: Any, other: Any) -> TracedTensor:
    require(isinstance(input, TracedTensor) or isinstance(other, TracedTensor), "calls where with two numbers")
    dtype = _find_result_type(builder, input, other)
    if not isinstance(input, TracedTensor):
        return lower_masked_fill(builder, replace(other.clone(), dtype=dtype), condition, input)
    chosen = replace(input.clone(), dtype=dtype)
    if not isinstance(other, TracedTensor):
        return lower_masked_fill(builder, chosen, lower_not(builder, condition), other)
    chosen = lower_masked_fill(builder, chosen, lower_not(builder, condition), 0)
    return lower_add(builder, chosen, lower_masked_fill(builder, other, condition, 0))


def _compare(operation: NumberOperation, builder: GraphBuilder, input: TracedTensor, other: Any) -> TracedTensor:
    number = _unwrap_number(other)
    if isinstance(number, TracedTensor):
        require(not (input.dtype.is_floating_point or number.dtype.is_floating_point), "compares two tensors")
        input = lower_sub(builder, replace(input.clone(), dtype=torch.int64), number)
        number = 0
    require(not builder.depends_on_parameters(input), "compares a layer's output")
    return replace(_add_unary(builder, Comparison, input, operation=operation, number=float(number)), dtype=torch.bool)


lowers("eq")(functools.partial(_compare, NumberOperation.EQUAL))
lowers("lt")(functools.partial(_compare, NumberOperation.LESS))
lowers("gt")(functools.partial(_compare, NumberOperation.GREATER))
lowers("le")(functools.partial(_compare, NumberOperation.AT_MOST))
lowers("ge")(functools.partial(_compare, NumberOperation.AT_LEAST))


@lowers("ne", "bool")
def lower_ne(builder: GraphBuilder, input: TracedTensor, other: Any = 0) -> TracedTensor:
    if input.dtype == torch.bool and other == 0:
        return input.view(input.indices)
    return lower_not(builder, _compare(NumberOperation.EQUAL, builder, input, other))


@lowers("invert", "logical_not")
def lower_not(builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
    require(input.dtype == torch.bool, "inverts something that is no mask")
    return replace(_add_affine(builder, input, -1, 1), dtype=torch.bool)


@lowers("and_", "__and__", "logical_and")
def lower_and(builder: GraphBuilder, input: TracedTensor, other: TracedTensor) -> TracedTensor:
    require(input.dtype == other.dtype == torch.bool, "combines the bits of numbers")
    return lower_mul(builder, input, other)


@lowers("or_", "__or__", "logical_or")
def lower_or(builder: GraphBuilder, input: TracedTensor, other: TracedTensor) -> TracedTensor:
    return lower_not(builder, lower_and(builder, lower_not(builder, input), lower_not(builder, other)))


def _make_in_place(lowering: Lowering) -> Callable[..., TracedTensor]:
    def lower_in_place(builder: GraphBuilder, input: TracedTensor, *arguments: Any, **options: Any) -> TracedTensor:
        return builder.overwrite(input, lowering(builder, input, *arguments, **options))

    return lower_in_place


lowers("add_")(_make_in_place(lower_add))
lowers("sub_")(_make_in_place(lower_sub))
lowers("mul_")(_make_in_place(lower_mul))
lowers("div_")(_make_in_place(lower_div))
lowers("logical_and_")(_make_in_place(lower_and))
lowers("logical_or_")(_make_in_place(lower_or))
lowers("masked_fill_")(_make_in_place(lower_masked_fill))


def _find_result_type(builder: GraphBuilder, *operands: Any) -> torch.dtype:
    """Return the type of an operation's result. The kernels compute only in the model's floating-point type."""
    samples: list[Any] = [
        torch.empty((1,) * operand.rank, dtype=operand.dtype) if isinstance(operand, TracedTensor) else operand
        for operand in operands
    ]
    dtype = torch.result_type(*samples)
    require(dtype in (builder.dtype, torch.int64, torch.int32, torch.bool), f"computes in {dtype}")
    return dtype


def _unwrap_number(operand: Operand) -> Any:
    """Return a constant tensor of no dimensions as a number, and any other operand as it is."""
    constant = operand.constant if isinstance(operand, TracedTensor) and operand.rank == 0 else None
    return operand if constant is None else float(constant)


def _put_tensor_first(first: Operand, second: Operand) -> tuple[TracedTensor, Operand]:
    if not isinstance(_unwrap_number(first), TracedTensor) and isinstance(second, TracedTensor):
        return second, _unwrap_number(first)
    assert isinstance(first, TracedTensor)
    return first, _unwrap_number(second)


def _put_larger_first(builder: GraphBuilder, *operands: TracedTensor) -> list[TracedTensor]:
    """Align two operands, and put first the one whose layout the result is to have."""
    aligned = align_batches(operands, builder.batch_size)
    return sorted(aligned, key=lambda tensor: (-tensor.indices.size, not isinstance(tensor.content, FeatureMap)))


def _scale(builder: GraphBuilder, operand: Operand, scale: float) -> Operand:
    operand = _unwrap_number(operand)
    return _add_affine(builder, operand, scale, 0) if isinstance(operand, TracedTensor) else operand * scale


def _add_affine(builder: GraphBuilder, input: TracedTensor, scale: float, shift: float) -> TracedTensor:
    if scale == 1 and shift == 0:
        return input.clone()
    return _add_unary(builder, Affine, input, scale=float(scale), shift=float(shift))


def _add_unary(builder: GraphBuilder, layer_class: type[Layer], input: TracedTensor, **settings: Any) -> TracedTensor:
    source = builder.read_map(input, allow_reshaped=True)
    return builder.add_elementwise_layer(layer_class, [source], input, inplace=False, **settings)


def _add_combination(
    builder: GraphBuilder, layer_class: type[Layer], first: TracedTensor, second: TracedTensor, **settings: Any
) -> TracedTensor:
    """Add a layer on two aligned tensors. The second is brought into the layout of the first."""
    sizes = np.broadcast_shapes(first.sizes, second.sizes)
    arranged = builder.arrange(first.view(np.broadcast_to(first.indices, sizes)))
    source = arranged.content
    assert isinstance(source, FeatureMap)
    table = np.empty(source.size, np.int32)
    table[arranged.indices] = second.indices
    by_pixel = table.reshape(source.shape)
    if layer_class is Product and (by_pixel == by_pixel[:, :1]).all():
        by_pixel = by_pixel[:, :1]
    inputs = [source, builder.gather(second.content, by_pixel)]
    return builder.add_elementwise_layer(layer_class, inputs, arranged, inplace=False, **settings)


def _emit_with_number(
    builder: PassBuilder, layer: Layer, operation: NumberOperation, number: float, shift: float = 0.0
) -> None:
    source = builder.get_view(layer.inputs[0]).values
    builder.call(
        "apply_number", builder.get_view(layer.output), source, layer.output.channels, operation, number, shift
    )


def _emit_scaled_gradient(builder: PassBuilder, layer: Layer, gradient: MapView, scale: float) -> None:
    if scale != 1:
        builder.call(
            "apply_number", gradient, gradient.values, layer.output.channels, NumberOperation.AFFINE, scale, 0.0
        )
    builder.add_gradient(layer.inputs[0], gradient)


@emit_layer.register
def emit_affine(layer: Affine, builder: PassBuilder) -> EmitBackward:
    _emit_with_number(builder, layer, NumberOperation.AFFINE, layer.scale, layer.shift)
    return lambda gradient: _emit_scaled_gradient(builder, layer, gradient, layer.scale)


@emit_layer.register
def emit_reciprocal(layer: Reciprocal, builder: PassBuilder) -> EmitBackward:
    _emit_with_number(builder, layer, NumberOperation.RECIPROCAL, 1.0)
    output = builder.get_view(layer.output).values

    def emit_backward(gradient: MapView) -> None:
        # The derivative is minus the square of the output.
        builder.call("multiply", gradient, gradient.values, output)
        builder.call("multiply", gradient, gradient.values, output)
        _emit_scaled_gradient(builder, layer, gradient, -1.0)

    return emit_backward


@emit_layer.register
def emit_comparison(layer: Comparison, builder: PassBuilder) -> None:
    _emit_with_number(builder, layer, layer.operation, layer.number)


@emit_layer.register
def emit_product(layer: Product, builder: PassBuilder) -> EmitBackward:
    source, factor = layer.inputs
    operands = (builder.get_view(source), builder.get_view(factor))
    builder.call("gate", *operands, builder.get_view(layer.output).values)

    def emit_backward(gradient: MapView) -> None:
        gradients = (*builder.claim_optional_gradient(source), *builder.claim_optional_gradient(factor))
        builder.call("gate_backward", *operands, gradient.values, *gradients)

    return emit_backward


@emit_layer.register
def emit_masked_fill(layer: MaskedFill, builder: PassBuilder) -> EmitBackward:
    source, mask = layer.inputs
    mask_values = builder.get_view(mask).values
    builder.call(
        "fill_masked", builder.get_view(layer.output), builder.get_view(source).values, mask_values, layer.value
    )

    def emit_backward(gradient: MapView) -> None:
        builder.call("fill_masked", gradient, gradient.values, mask_values, 0.0)
        builder.add_gradient(source, gradient)

    return emit_backward
