"""Matrix products of two tensors, neither of which is a layer's weight: `@`, `matmul`, `bmm` and `einsum`.

All dimensions before a matrix's two count as heads. `attention_fusing.py` joins the two products of attention.
"""

import math
import string
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from raysim.training.compiled.graph import FeatureMap, Layer, require
from raysim.training.compiled.heads import Heads
from raysim.training.compiled.layers.arithmetic import lower_add, lower_mul
from raysim.training.compiled.layers.dropout import Dropout
from raysim.training.compiled.layers.linear import lower_linear
from raysim.training.compiled.layers.reshaping import lower_permute, lower_transpose, lower_unsqueeze
from raysim.training.compiled.layers.softmax import Softmax
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.memory import MapView, allocate_scratch
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import (
    MIXES_EXAMPLES,
    Stored,
    TracedParameter,
    TracedTensor,
    align_batches,
    find_channel_dims,
)

# A factor without a batch is copied for each example. That pays if it is small, or meets enough rows.
_MOST_COPIED_VALUES = 1 << 12
_FEWEST_ROWS_PER_COPY = 16


@dataclass(frozen=True)
class Scores(Layer):
    """The product of each query with each key. Both inputs are [token, head and feature].

    The output's channels are the queries, and its pixels are the keys of one head after another.
    """

    heads: int

    @property
    def multiplications(self) -> int:
        return self.output.size * self.inputs[0].channels // self.heads


@dataclass(frozen=True)
class Mixture(Layer):
    """For each query, a weighted sum of values. The weights lie as `Scores` do, and the values as the output does."""

    heads: int

    @property
    def multiplications(self) -> int:
        return self.output.size * self.inputs[1].pixels


@lowers("matmul", "bmm", "mm")
def lower_matmul(builder: GraphBuilder, input: TracedTensor, other: TracedTensor) -> TracedTensor:
    require(input.dtype == other.dtype == builder.dtype, f"multiplies matrices of {input.dtype} and {other.dtype}")
    if other.rank == 1:
        return _drop_dim(lower_matmul(builder, input, lower_unsqueeze(builder, other, 1)), -1)
    if input.rank == 1:
        return _drop_dim(lower_matmul(builder, lower_unsqueeze(builder, input, 0), other), -2)
    input.resolve_dim(-1)
    other.resolve_dim(-2)
    require(input.sizes[-1] == other.sizes[-2], "multiplies matrices whose shapes do not fit")
    weight = _find_transposed_parameter(other)
    if weight is not None:
        return lower_linear(builder, input, weight)
    if _holds_weights(builder, other) and not _holds_weights(builder, input):
        product = lower_matmul(builder, *(lower_transpose(builder, factor, -2, -1) for factor in (other, input)))
        return lower_transpose(builder, product, -2, -1)
    return _add_product(builder, input, other)


@lowers("baddbmm")
def lower_baddbmm(
    builder: GraphBuilder,
    input: TracedTensor,
    batch1: TracedTensor,
    batch2: TracedTensor,
    beta: float = 1,
    alpha: float = 1,
) -> TracedTensor:
    product = lower_mul(builder, lower_matmul(builder, batch1, batch2), alpha)
    return lower_add(builder, product, input, alpha=beta) if beta else product


@lowers("einsum")
def lower_einsum(builder: GraphBuilder, equation: str, *operands: Any) -> TracedTensor:
    factors = operands[0] if isinstance(operands[0], list | tuple) else operands
    terms, result = _parse_equation(equation, [factor.rank for factor in factors])
    if len(factors) == 1 and sorted(terms[0]) == sorted(result):
        return lower_permute(builder, factors[0], [terms[0].index(letter) for letter in result])
    require(len(factors) == 2, f"calls einsum with {equation}")
    left, right = terms
    summed = [letter for letter in left if letter not in result]
    require(
        len(summed) == 1 and [letter for letter in right if letter not in result] == summed,
        f"calls einsum with {equation}",
    )
    # Where a factor has several dimensions of its own, the others are heads, along which the other is broadcast.
    row = next((letter for letter in reversed(left) if letter not in right), "<")
    column = next((letter for letter in reversed(right) if letter not in left), ">")
    heads = [letter for letter in result if letter not in (row, column)]
    right_heads = heads if set(heads) & set(right) else []
    left_matrix = _spell_dims(builder, factors[0], left, [*heads, row, *summed])
    right_matrix = _spell_dims(builder, factors[1], right, [*right_heads, *summed, column])
    product = lower_matmul(builder, left_matrix, right_matrix)
    letters = [*heads, row, column]
    for placeholder in set(letters) - set(result):
        product = _drop_dim(product, letters.index(placeholder))
        letters.remove(placeholder)
    return lower_permute(builder, product, [letters.index(letter) for letter in result])


def _parse_equation(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Return a letter for each dimension of each factor, and of the result. Digits stand in for an ellipsis."""
    inputs, arrow, result = equation.replace(" ", "").partition("->")
    require(arrow, "calls einsum without naming the result's dimensions")
    terms = []
    for term, rank in zip(inputs.split(","), ranks, strict=True):
        count = rank - len(term.replace("...", ""))
        terms.append(term.replace("...", string.digits[:count][::-1]))
    require(all(len(set(term)) == len(term) for term in terms), "takes a diagonal with einsum")
    digits = sorted(set("".join(terms)) & set(string.digits), reverse=True)
    return terms, result.replace("...", "".join(digits))


def _spell_dims(builder: GraphBuilder, tensor: TracedTensor, letters: str, wanted: list[str]) -> TracedTensor:
    """Return a view with the wanted dimensions. Those that the tensor lacks have size 1."""
    tensor = lower_permute(builder, tensor, [letters.index(letter) for letter in wanted if letter in letters])
    for dim, letter in enumerate(wanted):
        if letter not in letters:
            tensor = lower_unsqueeze(builder, tensor, dim)
    return tensor


def _drop_dim(tensor: TracedTensor, dim: int) -> TracedTensor:
    dim = tensor.resolve_dim(dim)
    return tensor.splice(dim, -1, tensor.indices.squeeze(dim))


def _find_transposed_parameter(tensor: TracedTensor) -> TracedParameter | None:
    """Return the parameter whose transpose the tensor is, if there is one."""
    content = tensor.content
    if not (isinstance(content, Stored) and content.is_parameter and tensor.rank == 2 and tensor.batch_dim is None):
        return None
    indices = tensor.indices.T
    if not np.array_equal(indices.ravel(), np.arange(content.size)):
        return None
    return TracedParameter(content, indices, tensor.dtype, batch_dim=None)


def _holds_weights(builder: GraphBuilder, tensor: TracedTensor) -> bool:
    """Return whether a tensor comes from a softmax, perhaps through a dropout."""
    if not isinstance(tensor.content, FeatureMap):
        return False
    layer = builder.layers[tensor.content.number]
    if isinstance(layer, Dropout):
        layer = builder.layers[layer.inputs[0].number]
    return isinstance(layer, Softmax)


def align_heads(builder: GraphBuilder, *matrices: TracedTensor) -> list[TracedTensor]:
    """Return the tensors with the same heads, as PyTorch broadcasts them, and with their batch among those."""
    aligned = align_batches(matrices, builder.batch_size)
    batch_dim = aligned[0].batch_dim
    require(batch_dim is None or batch_dim < aligned[0].rank - 2, MIXES_EXAMPLES)
    heads = np.broadcast_shapes(*(tensor.sizes[:-2] for tensor in aligned))
    return [tensor.view(np.broadcast_to(tensor.indices, heads + tensor.sizes[-2:])) for tensor in aligned]


def _add_product(builder: GraphBuilder, left: TracedTensor, right: TracedTensor) -> TracedTensor:
    if left.batch_dim == left.rank - 2 and right.batch_dim is None and left.sizes[-2] == 1:
        # The examples are the rows, so each becomes a head of one row.
        factors = (lower_unsqueeze(builder, factor, dim) for factor, dim in ((left, -2), (right, -3)))
        return _drop_dim(_add_product(builder, *factors), -2)
    is_shared = [factor.batch_dim is None for factor in (left, right)]
    left, right = align_heads(builder, left, right)
    for factor, rows, is_copied in zip((left, right), (right.sizes[-1], left.sizes[-2]), is_shared, strict=True):
        is_cheap = factor.indices.size <= _MOST_COPIED_VALUES or rows >= _FEWEST_ROWS_PER_COPY
        require(is_cheap or not is_copied, "multiplies by a large matrix outside a linear layer")
    head_dims = range(left.rank - 2)
    heads = math.prod(left.sizes[:-2])
    sizes = (*left.sizes[:-1], right.sizes[-1])
    by_feature = ([*head_dims, -1], [-2])
    by_query = ([-2], [*head_dims, -1])
    if _holds_weights(builder, left) or right.rank - 1 in find_channel_dims(right):
        inputs = [builder.read_as(left, *by_query), builder.read_as(right, *by_feature)]
        return builder.add_layer_as(Mixture, inputs, left, sizes, *by_feature, heads=heads)
    inputs = [builder.read_as(left, *by_feature), builder.read_as(right, [*head_dims, -2], [-1])]
    return builder.add_layer_as(Scores, inputs, left, sizes, *by_query, heads=heads)


class _Factor(NamedTuple):
    """A matrix for each head, as one side of a product."""

    layout: Heads
    view: MapView
    is_transposed: bool = False

    def transpose(self) -> "_Factor":
        return self._replace(is_transposed=not self.is_transposed)


def _emit_product(builder: PassBuilder, heads: int, left: _Factor, right: _Factor, result: tuple[Any, ...]) -> None:
    """Emit left · right. `result` has the fields of its `Heads`, or a null map if it is not needed."""
    if result[0] is None:
        return
    scratch_size = left.layout.scratch_size + 2 * right.layout.scratch_size + Heads(*result[1:3]).scratch_size
    factors = (*left.layout.describe_input(left.view), *right.layout.describe_input(right.view))
    transposes = (left.is_transposed, right.is_transposed)
    builder.call("multiply_heads", *factors, *result, *transposes, heads, allocate_scratch(scratch_size))


@emit_layer.register
def emit_scores(layer: Scores, builder: PassBuilder) -> EmitBackward:
    heads = layer.heads
    queries, keys = (_Factor(Heads.along_channels(source, heads), builder.get_view(source)) for source in layer.inputs)
    layout = Heads.along_pixels(layer.output, heads)
    output = layout.prepare_output(builder, builder.get_view(layer.output), heads)
    _emit_product(builder, heads, keys, queries.transpose(), output)

    def emit_backward(gradient: MapView) -> None:
        scores = _Factor(layout, gradient)
        query_gradient = queries.layout.prepare_gradient(builder, layer.inputs[0], heads)
        _emit_product(builder, heads, scores.transpose(), keys, query_gradient)
        _emit_product(builder, heads, scores, queries, keys.layout.prepare_gradient(builder, layer.inputs[1], heads))

    return emit_backward


@emit_layer.register
def emit_mixture(layer: Mixture, builder: PassBuilder) -> EmitBackward:
    heads = layer.heads
    weights = _Factor(Heads.along_pixels(layer.inputs[0], heads), builder.get_view(layer.inputs[0]))
    values = _Factor(Heads.along_channels(layer.inputs[1], heads), builder.get_view(layer.inputs[1]))
    layout = Heads.along_channels(layer.output, heads)
    output = layout.prepare_output(builder, builder.get_view(layer.output), heads)
    _emit_product(builder, heads, weights.transpose(), values, output)

    def emit_backward(gradient: MapView) -> None:
        mixed = _Factor(layout, gradient)
        weight_gradient = weights.layout.prepare_gradient(builder, layer.inputs[0], heads)
        _emit_product(builder, heads, values, mixed.transpose(), weight_gradient)
        _emit_product(builder, heads, weights, mixed, values.layout.prepare_gradient(builder, layer.inputs[1], heads))

    return emit_backward
