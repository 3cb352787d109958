"""Concatenation. Along the channels it is a layer of its own, and along any other dimension a rearrangement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raysim.training.compiled.copies import Rearrangement
from raysim.training.compiled.graph import BLOCK, FeatureMap, Layer, require
from raysim.training.compiled.layers.reshaping import lower_unsqueeze
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import ZERO, TracedTensor, align_batches, find_channel_dims


class _ChannelRange(NamedTuple):
    """Where one input lies in a concatenation."""

    source: FeatureMap
    first_channel: int

    @property
    def fills_blocks(self) -> bool:
        return self.first_channel % BLOCK == 0 and self.source.channels % BLOCK == 0


@dataclass(frozen=True)
class Concatenation(Layer):
    """Joins its inputs along the channels. Those that fill whole blocks are usually computed in place."""

    @property
    def ranges(self) -> list[_ChannelRange]:
        ranges = []
        first_channel = 0
        for source in self.inputs:
            ranges.append(_ChannelRange(source, first_channel))
            first_channel += source.channels
        return ranges

    @property
    def embedded_inputs(self) -> list[tuple[FeatureMap, int]]:
        return [(part.source, part.first_channel) for part in self.ranges if part.fills_blocks]


@lowers("cat", "concat", "concatenate")
def lower_cat(builder: GraphBuilder, tensors: Sequence[TracedTensor], dim: int = 0) -> TracedTensor:
    require(len({(tensor.rank, tensor.dtype) for tensor in tensors}) == 1, "joins tensors of different types")
    parts = align_batches(tensors, builder.batch_size)
    dim = parts[0].resolve_dim(dim)
    other_sizes = {part.sizes[:dim] + part.sizes[dim + 1 :] for part in parts}
    require(len(other_sizes) == 1, "joins tensors of different shapes")
    sizes = list(parts[0].sizes)
    sizes[dim] = sum(part.sizes[dim] for part in parts)
    leader = max(parts, key=lambda part: (isinstance(part.content, FeatureMap), part.indices.size))
    channel_dims = find_channel_dims(leader) or [dim]
    if channel_dims == [dim]:
        sources = [builder.read_as(part, channel_dims) for part in parts]
        output = builder.add_layer_as(Concatenation, sources, leader, sizes, channel_dims)
    else:
        output = _join_by_moves(builder, parts, dim, sizes, channel_dims)
    return replace(output, dtype=leader.dtype)


@lowers("stack")
def lower_stack(builder: GraphBuilder, tensors: Sequence[TracedTensor], dim: int = 0) -> TracedTensor:
    return lower_cat(builder, [lower_unsqueeze(builder, tensor, dim) for tensor in tensors], dim)


def _join_by_moves(
    builder: GraphBuilder, parts: Sequence[TracedTensor], dim: int, sizes: list[int], channel_dims: list[int]
) -> TracedTensor:
    """Return a concatenation along a dimension that is not the channels, such as that of a class token."""
    boundaries = np.cumsum([part.sizes[dim] for part in parts[:-1]], dtype=int)
    places = np.split(builder.number_values(sizes, channel_dims), boundaries, dim)
    sources = []
    tables = []
    for part, place in zip(parts, places, strict=True):
        in_map = part if isinstance(part.content, FeatureMap) else builder.arrange(part)
        assert isinstance(in_map.content, FeatureMap)
        table = np.full(math.prod(sizes), ZERO, np.int32)
        table[place] = in_map.indices
        sources.append(in_map.content)
        tables.append(table.tobytes())
    return builder.add_layer_as(Rearrangement, sources, parts[0], sizes, channel_dims, indices=tuple(tables))


@emit_layer.register
def emit_concatenation(layer: Concatenation, builder: PassBuilder) -> EmitBackward:
    output = builder.get_view(layer.output)
    # The first copy by channels writes the zeros past the last channel.
    lacks_zeros = layer.output.channels % BLOCK != 0
    for part in layer.ranges:
        source = builder.get_view(part.source)
        if part.fills_blocks:
            builder.copy(source, output.narrow(part.first_channel, part.source.channels))
        else:
            builder.call("copy_channels", source, output, 0, part.first_channel, part.source.channels, lacks_zeros)
            lacks_zeros = False

    def emit_backward(gradient: MapView) -> None:
        for part in layer.ranges:
            if part.fills_blocks:
                builder.add_gradient(part.source, gradient.narrow(part.first_channel, part.source.channels))
            elif builder.needs_gradient(part.source):
                share = builder.allocate_like(part.source)
                builder.call("copy_channels", gradient, share, part.first_channel, 0, part.source.channels, True)
                builder.add_gradient(part.source, share)

    return emit_backward
