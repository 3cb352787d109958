"""Operator fusion: joining layers, so that a feature map is passed over fewer times."""

from collections.abc import Sequence
from dataclasses import replace

from raysim.training.compiled.graph import FeatureMap, Layer, count_readers
from raysim.training.compiled.layers.activations import Activate
from raysim.training.compiled.layers.depthwise_block import fuse_depthwise_blocks
from raysim.training.compiled.layers.elementwise import Add, Relu
from raysim.training.compiled.layers.norms import Norm
from raysim.training.compiled.layers.pooling import Pooling


def fuse_layers(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Return layers that compute the same, with activations and residual sums joined to the layers before them."""
    readers = count_readers(layers)
    fused: list[Layer] = []

    def find_producer(source: FeatureMap) -> Layer:
        return next(earlier for earlier in reversed(fused) if earlier.output == source)

    for layer in layers:
        # A fusion may change only those layers whose output nothing else reads.
        producers = [find_producer(source) for source in layer.inputs if readers[source] == 1]
        if producers and isinstance(layer, Add):
            _append_add(fused, layer, producers)
        elif producers and isinstance(layer, Relu):
            _append_relu(fused, layer, producers[0])
        elif producers and isinstance(layer, Activate):
            _append_activation(fused, layer, producers[0])
        elif producers and isinstance(layer, Pooling) and layer.is_maximum:
            _append_max_pooling(fused, layer, producers[0])
        else:
            fused.append(layer)
    return tuple(fuse_depthwise_blocks(fused))


def _append_add(fused: list[Layer], add: Add, producers: list[Layer]) -> None:
    """Append a sum, or move a norm to its place that adds the other input as its residual."""
    norm = next((producer for producer in producers if _can_take_residual(producer, fused)), None)
    if norm is None:
        fused.append(add)
        return
    residual = next(source for source in add.inputs if source != norm.output)
    fused.remove(norm)
    fused.append(replace(norm, inputs=(*norm.inputs, residual), output=add.output))


def _can_take_residual(layer: Layer, fused: list[Layer]) -> bool:
    if not isinstance(layer, Norm) or layer.has_relu or layer.activation or layer.has_residual:
        return False
    if not layer.is_batch_norm:
        return True
    # Moving it must not change the order of two updates of the same statistics.
    calls = [other for other in fused if isinstance(other, Norm) and other.module_name == layer.module_name]
    return len(calls) == 1


def _append_relu(fused: list[Layer], relu: Relu, producer: Layer) -> None:
    """Append a ReLU, or let the layer before it apply it."""
    if producer.can_fuse_relu and not (isinstance(producer, Norm) and producer.activation):
        fused[fused.index(producer)] = replace(producer, output=relu.output, has_relu=True)
    else:
        fused.append(relu)


def _append_activation(fused: list[Layer], layer: Activate, producer: Layer) -> None:
    """Append an activation, or let the norm before it apply it."""
    if isinstance(producer, Norm) and not (producer.has_relu or producer.activation) and layer.activation.keeps_zero:
        fused[fused.index(producer)] = replace(producer, output=layer.output, activation=layer.activation)
    else:
        fused.append(layer)


def _append_max_pooling(fused: list[Layer], pooling: Pooling, producer: Layer) -> None:
    """Append a max pooling, which takes over a fused ReLU before it. The two commute, and it has fewer values."""
    if producer.has_relu and not isinstance(producer, Add | Relu):
        fused[fused.index(producer)] = replace(producer, has_relu=False)
        pooling = replace(pooling, has_relu=True)
    fused.append(pooling)
