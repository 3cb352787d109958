"""Embeddings: of ids that are the model's input or a buffer, and of constant ids, such as positions."""

from collections import Counter
from dataclasses import dataclass

import torch

from raysim.training.compiled.graph import Layer, PackedShape, require
from raysim.training.compiled.layers.arithmetic import lower_div, lower_masked_fill, lower_ne, lower_not
from raysim.training.compiled.layers.reductions import lower_mean, lower_sum
from raysim.training.compiled.layers.reshaping import lower_to, lower_unsqueeze
from raysim.training.compiled.lowering import FUNCTION_LOWERINGS, GraphBuilder, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import ModelInput, Stored, TracedParameter, TracedTensor

# Ids lie in a feature map, and float32 holds every whole number up to this one.
_MOST_ROWS = 1 << 24
_NO_PADDING = -1


@dataclass(frozen=True)
class Embedding(Layer):
    """Looks up a row of its weight for each pixel. Its input has one channel, and comes from an `Input` or a `Load`."""

    weight: str
    rows: int
    padding_id: int

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return (self.weight,)

    def describe_parameters(self, uses: Counter[str]) -> list[tuple[str, PackedShape]]:
        return [(self.weight, PackedShape(self.rows * self.output.channels))]

    @property
    def id_count(self) -> int:
        return self.rows


@lowers("embedding")
def lower_embedding(
    builder: GraphBuilder,
    input: TracedTensor,
    weight: TracedParameter,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> TracedTensor:
    has_options = max_norm is not None or scale_grad_by_freq or sparse
    require(not has_options, "has an embedding with max_norm, scale_grad_by_freq or sparse")
    rows, channels = weight.sizes
    padding_id = _NO_PADDING if padding_idx is None else padding_idx % rows
    ids = input.constant
    if ids is not None:
        require(weight.batch_dim is None, "embeds with a table for each example")
        require(ids.min() >= 0 and ids.max() < rows, "embeds a position that its table does not have")
        require(padding_id not in ids, "embeds a constant padding_idx")
        return weight.view_with_batch(weight.indices[ids], input.batch_dim, input.batch_step).clone()
    can_be_checked = isinstance(input.content, ModelInput | Stored)
    require(can_be_checked and input.dtype in (torch.int32, torch.int64), "embeds computed ids")
    require(rows <= _MOST_ROWS, f"has an embedding of more than {_MOST_ROWS} rows")
    source = builder.read_as(input, channel_dims=[])
    sizes = (*input.sizes, channels)
    return builder.add_layer_as(
        Embedding, [source], input, sizes, [-1], weight=weight.name, rows=rows, padding_id=padding_id
    )


@lowers("embedding_bag")
def lower_embedding_bag(
    builder: GraphBuilder,
    input: TracedTensor,
    weight: TracedParameter,
    offsets: TracedTensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: TracedTensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> TracedTensor:
    is_by_rows = input.rank == 2 and offsets is None and per_sample_weights is None
    require(is_by_rows and mode != "max", "has a bag of embeddings with offsets, weights or a maximum")
    rows = lower_embedding(builder, input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if padding_idx is None:
        return lower_sum(builder, rows, 1) if mode == "sum" else lower_mean(builder, rows, 1)
    is_token = lower_ne(builder, lower_unsqueeze(builder, input, -1), padding_idx % weight.sizes[0])
    total = lower_sum(builder, lower_masked_fill(builder, rows, lower_not(builder, is_token), 0), 1)
    if mode == "sum":
        return total
    counts = lower_to(builder, lower_sum(builder, is_token, 1), builder.dtype)
    return lower_div(builder, total, FUNCTION_LOWERINGS["clamp"](builder, counts, min=1))


@emit_layer.register
def emit_embedding(layer: Embedding, builder: PassBuilder) -> EmitBackward:
    ids = builder.get_view(layer.inputs[0]).values
    table = builder.get_parameter(layer.weight)
    builder.call("embed", builder.get_view(layer.output), ids, table, layer.output.channels)

    def emit_backward(gradient: MapView) -> None:
        # A step of plain SGD then touches only the batch's rows, and not the whole table.
        takes_step = builder.mode.is_plain_sgd and builder.parameter_uses[layer.weight] == 1
        if takes_step:
            builder.updated_in_backward.add(layer.weight)
        target = table if takes_step else builder.get_parameter_gradient(layer.weight)
        builder.call("embed_backward", gradient, ids, target, layer.output.channels, layer.padding_id, takes_step)

    return emit_backward
