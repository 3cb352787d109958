"""Layer norm and RMS norm, over the last dimensions of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from raysim.training.compiled.graph import Layer, require
from raysim.training.compiled.layers.arithmetic import lower_add, lower_mul
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.memory import MapView, allocate_scratch
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedParameter, TracedTensor


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Normalizes the channels of each pixel."""

    weight: str | None
    bias: str | None
    epsilon: float | None
    """None stands for the precision of the model's type."""
    centres: bool
    """Whether it subtracts the mean, which RMS norm does not."""

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return tuple(name for name in (self.weight, self.bias) if name)


@lowers("layer_norm")
def lower_layer_norm(
    builder: GraphBuilder,
    input: TracedTensor,
    normalized_shape: Sequence[int],
    weight: TracedTensor | None = None,
    bias: TracedTensor | None = None,
    eps: float = 1e-5,
) -> TracedTensor:
    return _add_norm(builder, input, tuple(normalized_shape), weight, bias, eps, centres=True)


@lowers("rms_norm")
def lower_rms_norm(
    builder: GraphBuilder,
    input: TracedTensor,
    normalized_shape: Sequence[int],
    weight: TracedTensor | None = None,
    eps: float | None = None,
) -> TracedTensor:
    return _add_norm(builder, input, tuple(normalized_shape), weight, None, eps, centres=False)


def _add_norm(
    builder: GraphBuilder,
    input: TracedTensor,
    shape: tuple[int, ...],
    weight: TracedTensor | None,
    bias: TracedTensor | None,
    epsilon: float | None,
    centres: bool,
) -> TracedTensor:
    dims = [input.resolve_dim(dim) for dim in range(-len(shape), 0)]
    affine = [tensor for tensor in (weight, bias) if tensor is not None]
    has_right_shapes = input.sizes[-len(shape) :] == shape and all(tensor.sizes == shape for tensor in affine)
    require(has_right_shapes, "gives a layer norm the wrong shape")
    if not all(isinstance(tensor, TracedParameter) for tensor in affine):
        output = _add_norm(builder, input, shape, None, None, epsilon, centres)
        return lower_add(builder, lower_mul(builder, output, weight or 1), bias or 0)
    settings = {"weight": weight and weight.name, "bias": bias and bias.name, "epsilon": epsilon, "centres": centres}
    return builder.add_layer_as(LayerNorm, [builder.read_as(input, dims)], input, input.sizes, dims, None, **settings)


@emit_layer.register
def emit_layer_norm(layer: LayerNorm, builder: PassBuilder) -> EmitBackward:
    source = builder.get_view(layer.inputs[0])
    weight = builder.get_parameter(layer.weight) if layer.weight else None
    bias = builder.get_parameter(layer.bias) if layer.bias else None
    epsilon = torch.finfo(builder.vectors.weights.dtype).eps if layer.epsilon is None else layer.epsilon
    means = allocate_scratch(source.rows)
    inverse_stds = allocate_scratch(source.rows)
    shared_arguments = (source, layer.output.channels, layer.centres, weight, means, inverse_stds)
    builder.call("normalize_rows", *shared_arguments, builder.get_view(layer.output).values, bias, float(epsilon))

    def emit_backward(gradient: MapView) -> None:
        builder.call(
            "normalize_rows_backward",
            *shared_arguments,
            gradient.values,
            *builder.claim_optional_gradient(layer.inputs[0]),
            builder.get_parameter_gradient(layer.weight),
            builder.get_parameter_gradient(layer.bias),
        )

    return emit_backward
