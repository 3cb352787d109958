"""The softmax along any dimension. A last `log_softmax` becomes no layer, since PyTorch applies it to the outputs."""

from dataclasses import dataclass, replace
from typing import Any

from raysim.training.compiled.graph import Layer, require
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor, find_channel_dims


@dataclass(frozen=True)
class Softmax(Layer):
    """Takes the softmax of each run of consecutive pixels, in each channel."""

    length: int
    """The pixels of a run."""


@lowers("softmax")
def lower_softmax(builder: GraphBuilder, input: TracedTensor, dim: int | None = None, **options: Any) -> TracedTensor:
    require(options.get("dtype") in (None, builder.dtype), f"takes a softmax in {options.get('dtype')}")
    require(dim is not None or input.rank == 2, "takes a softmax without naming its dimension")
    dim = input.resolve_dim(1 if dim is None else dim)
    other_dims = [other for other in range(input.rank) if other != dim]
    channel_dims = find_channel_dims(input)
    if dim in channel_dims:
        channel_dims = other_dims[-1:]
    dims = (channel_dims, [*(other for other in other_dims if other not in channel_dims), dim])
    source = builder.read_as(input, *dims)
    return builder.add_layer_as(Softmax, [source], input, input.sizes, *dims, length=input.sizes[dim])


@lowers("log_softmax")
def lower_log_softmax(
    builder: GraphBuilder, input: TracedTensor, dim: int | None = None, **options: Any
) -> TracedTensor:
    # Without a dimension, PyTorch takes the second one too, unless there are three.
    is_over_classes = input.rank in (2, 4) if dim is None else input.resolve_dim(dim) == 1
    require(input.is_batch_first and is_over_classes, "takes a log_softmax along another dimension than the second")
    require(not options.get("dtype"), f"takes a log_softmax in {options.get('dtype')}")
    return replace(input.clone(), ending="log_softmax")


@emit_layer.register
def emit_softmax(layer: Softmax, builder: PassBuilder) -> EmitBackward:
    (source,) = layer.inputs
    shared_arguments = (builder.get_view(layer.output).values, layer.output.channels, layer.length)
    builder.call("softmax", builder.get_view(source), *shared_arguments)

    def emit_backward(gradient: MapView) -> None:
        builder.call("softmax_backward", gradient, *shared_arguments)
        builder.add_gradient(source, gradient)

    return emit_backward
