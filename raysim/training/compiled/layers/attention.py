"""Scaled dot-product attention as one layer, which takes each head from its queries to its output in the cache."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from raysim.training.compiled.graph import BLOCK, FeatureMap, Layer, pad_to_blocks, require
from raysim.training.compiled.heads import NO_HEADS, Heads, count_matrix_values
from raysim.training.compiled.layers.arithmetic import lower_not
from raysim.training.compiled.layers.dropout import describe_torch_dropout
from raysim.training.compiled.layers.products import align_heads
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.masks import Mask, emit_mask, fit_mask
from raysim.training.compiled.memory import MapView, allocate_scratch
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor, align_batches

# Mirrors `PANEL_QUERIES` in kernels/attention.h.
_PANEL_QUERIES = 2 * BLOCK
# With more keys than this, the backward pass computes the weights again, since they would take too much memory.
_MOST_KEYS_SAVED = 128


@dataclass(frozen=True)
class Attention(Layer):
    """Attention of its first three inputs: queries, keys and values, each of which is [token, head and feature].

    A bias of the scores may follow, and then a map that is not zero where a score is hidden. These two lie as `Scores`
    do, but may have one head for all.
    """

    heads: int
    scale: float
    has_bias: bool = False
    hidden_score: float | None = None
    """What takes the place of hidden scores, or None if there is no map of those."""
    is_causal: bool = False
    may_be_empty: bool = False
    """Whether a query that sees no key gets weights of zero, as in PyTorch's own attention, and not NaN."""
    dropout: Mask | None = None

    @property
    def bias(self) -> FeatureMap | None:
        return self.inputs[3] if self.has_bias else None

    @property
    def hidden(self) -> FeatureMap | None:
        return None if self.hidden_score is None else self.inputs[-1]

    @property
    def multiplications(self) -> int:
        return (self.inputs[0].size + self.output.size) * self.inputs[1].pixels

    @property
    def draws_globally(self) -> bool:
        return self.dropout is not None and self.dropout.draws_globally

    def for_evaluation(self) -> Self:
        return replace(self, dropout=None)


@lowers("scaled_dot_product_attention")
def lower_attention(
    builder: GraphBuilder,
    query: TracedTensor,
    key: TracedTensor,
    value: TracedTensor,
    attn_mask: TracedTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TracedTensor:
    require(builder.is_training or not dropout_p, "drops out during evaluation")
    if enable_gqa:
        key = _repeat_heads(key, query)
        value = _repeat_heads(value, query)
    query, key, value = align_heads(builder, query, key, value)
    has_right_shapes = query.sizes[-1] == key.sizes[-1] and key.sizes[-2] == value.sizes[-2]
    require(has_right_shapes and query.batch_dim is not None, "gives attention the wrong shapes")
    by_feature = ([*range(query.rank - 2), -1], [-2])
    inputs = [builder.read_as(tensor, *by_feature) for tensor in (query, key, value)]
    score_sizes = (*query.sizes[:-1], key.sizes[-2])
    settings: dict[str, Any] = {
        "heads": math.prod(query.sizes[:-2]),
        "scale": float(query.sizes[-1] ** -0.5 if scale is None else scale),
        "is_causal": is_causal,
        "may_be_empty": True,
    }
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        inputs.append(_read_by_score(builder, lower_not(builder, attn_mask), query, score_sizes))
        settings["hidden_score"] = -math.inf
    elif attn_mask is not None:
        inputs.append(_read_by_score(builder, attn_mask, query, score_sizes))
        settings["has_bias"] = True
    if dropout_p:
        score_map = FeatureMap(0, score_sizes[-2], math.prod(score_sizes) // score_sizes[-2])
        scores = replace(query, content=score_map, indices=builder.number_values(score_sizes, [-2]))
        settings["dropout"] = fit_mask(scores, *describe_torch_dropout(dropout_p))
        assert settings["dropout"]
    return builder.add_layer_as(Attention, inputs, query, (*query.sizes[:-1], value.sizes[-1]), *by_feature, **settings)


def _repeat_heads(tensor: TracedTensor, query: TracedTensor) -> TracedTensor:
    """Return keys or values with a head for each of the queries', as grouped-query attention shares them."""
    dim = tensor.resolve_dim(-3)
    return tensor.view(tensor.indices.repeat(query.sizes[-3] // tensor.sizes[dim], dim))


def _read_by_score(
    builder: GraphBuilder, tensor: TracedTensor, query: TracedTensor, sizes: tuple[int, ...]
) -> FeatureMap:
    """Return a tensor as a map that lies like scores of these sizes, with only one head if all are the same."""
    _, aligned = align_batches([query, tensor], builder.batch_size)
    indices = np.broadcast_to(aligned.indices, sizes).reshape(-1, *sizes[-2:])
    if (indices == indices[:1]).all():
        indices = indices[:1]
    return builder.read_as(aligned.view(indices), [1], [0, 2])


@emit_layer.register
def emit_attention(layer: Attention, builder: PassBuilder) -> EmitBackward:
    heads = layer.heads
    sources = layer.inputs[:3]
    layouts = [Heads.along_channels(source, heads) for source in sources]
    queries, keys, values = layouts
    output = Heads.along_channels(layer.output, heads)

    def lay_out_scores(feature_map: FeatureMap) -> Heads:
        return Heads(keys.rows, queries.rows, pixel_stride=keys.rows if feature_map.pixels > keys.rows else 0)

    shared_arguments: list[Any] = []
    for layout, source in zip(layouts, sources, strict=True):
        shared_arguments += layout.describe_input(builder.get_view(source))
    for by_score in (layer.bias, layer.hidden):
        shared_arguments += (
            lay_out_scores(by_score).describe_input(builder.get_view(by_score)) if by_score else NO_HEADS
        )
    shared_arguments += (heads, layer.scale, float(layer.hidden_score or 0), layer.is_causal, layer.may_be_empty)
    if layer.dropout and builder.mode.trained_names is not None:
        shared_arguments += (emit_mask(builder, layer.dropout), layer.dropout.scale)
    else:
        shared_arguments += (None, 1.0)
    saves_weights = builder.needs_gradient(layer.output) and keys.rows <= _MOST_KEYS_SAVED
    saved_size = builder.mode.examples * heads * pad_to_blocks(queries.rows) * keys.rows
    shared_arguments.append(allocate_scratch(saved_size) if saves_weights else None)

    # The backward pass has twice the inputs and the panels that the forward pass has.
    widest = max(keys.columns, values.columns)
    panel_size = count_matrix_values(keys.rows, _PANEL_QUERIES) + count_matrix_values(widest, _PANEL_QUERIES)
    scratch_size = 2 * (sum(layout.scratch_size for layout in layouts) + panel_size) + output.scratch_size
    target = output.prepare_output(builder, builder.get_view(layer.output), heads)
    builder.call("attend", *shared_arguments, allocate_scratch(scratch_size), *target)

    def emit_backward(gradient: MapView) -> None:
        gradients = [*output.describe_input(gradient)]
        for layout, source in zip(layouts, sources, strict=True):
            gradients += layout.prepare_gradient(builder, source, heads)
        if layer.bias and builder.needs_gradient(layer.bias):
            bias_gradient, accumulates = builder.claim_gradient(layer.bias)
            if not accumulates:
                builder.call("clear_map", bias_gradient)
            gradients += lay_out_scores(layer.bias).prepare_output(builder, bias_gradient, heads, adds=True)
        else:
            gradients += NO_HEADS
        builder.call("attend_backward", *shared_arguments, allocate_scratch(scratch_size), *gradients)

    return emit_backward
