"""ReLU, and the sum of two feature maps."""

from dataclasses import dataclass

from raysim.training.compiled.graph import Layer
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward, PassBuilder, emit_layer
from raysim.training.compiled.tensors import TracedTensor


@dataclass(frozen=True)
class Relu(Layer):
    """A ReLU that is not fused into the layer before it. Its `has_relu` is always true."""

    can_fuse_relu = True


@lowers("relu")
def lower_relu(builder: GraphBuilder, input: TracedTensor, inplace: bool = False) -> TracedTensor:
    source = builder.read_map(input, allow_reshaped=True)
    return builder.add_elementwise_layer(Relu, [source], input, inplace, has_relu=True)


@lowers("relu_")
def lower_relu_in_place(builder: GraphBuilder, input: TracedTensor) -> TracedTensor:
    return lower_relu(builder, input, inplace=True)


@emit_layer.register
def emit_relu(layer: Relu, builder: PassBuilder) -> EmitBackward:
    (source,) = layer.inputs
    builder.call("add", builder.get_view(layer.output), builder.get_view(source).values, None, True)

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient)
        builder.add_gradient(source, gradient)

    return emit_backward


@dataclass(frozen=True)
class Add(Layer):
    """The sum of two feature maps of one shape."""

    can_fuse_relu = True


@emit_layer.register
def emit_add(layer: Add, builder: PassBuilder) -> EmitBackward:
    first, second = layer.inputs
    output = builder.get_view(layer.output)
    builder.call("add", output, builder.get_view(first).values, builder.get_view(second).values, layer.has_relu)

    def emit_backward(gradient: MapView) -> None:
        builder.emit_relu_backward(layer, gradient)
        builder.add_gradient(second, gradient, is_last_use=False)
        builder.add_gradient(first, gradient)

    return emit_backward
