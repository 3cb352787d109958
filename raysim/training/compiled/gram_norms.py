"""The rules by which a layer with many weights and few pixels finds its examples' gradient norms.

Gram matrices over the pixels give the norm, so no example's gradient is ever made. For an embedding, that of the inputs
only says which ids are equal. The ordinary backward kernel then sums the weight's gradient for the whole batch, from
the scaled gradient of the output.
"""

import numpy as np

from raysim.training.compiled.example_passes import ExamplePassBuilder, emit_example_gradients
from raysim.training.compiled.graph import FeatureMap
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.compiled.layers.embedding import Embedding
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import EmitBackward
from raysim.training.compiled.program import Call
from raysim.training.compiled.windows import tabulate_windows

# In processor cycles: a dot product's cost for each block and for its end, and the cost of keeping one value of an
# example's own gradient and adding it to the sum.
_BLOCK_COST = 3
_DOT_PRODUCT_COST = 15
_KEPT_VALUE_COST = 0.7


@emit_example_gradients.register
def emit_gram_norms(
    layer: Convolution, builder: ExamplePassBuilder, emit_backward: EmitBackward, gradient: MapView
) -> None:
    if not _suits_gram_norms(layer, builder):
        builder.emit_one_at_a_time(layer, gradient)
        return
    source = builder.get_view(layer.inputs[0])
    if layer.is_linear:
        source = source.flatten()
    windows = np.ascontiguousarray(tabulate_windows(layer.axes), np.int64)
    kept = builder.allocate_like(layer.output)
    builder.copy(gradient, kept)
    builder.emit_relu_backward(layer, kept)
    has_bias = layer.bias in builder.trained_names
    input_gram = np.empty((source.pixels, source.pixels))
    builder.call("add_gram_norms", source, kept, windows, windows.shape[1], has_bias, input_gram, builder.squared_norms)
    builder.summing_calls.append(Call("scale_examples", (source, kept, builder.factors)))
    builder.summing_calls += builder.list_parameter_calls(layer, emit_backward, kept)


@emit_example_gradients.register
def emit_embedding_norms(
    layer: Embedding, builder: ExamplePassBuilder, emit_backward: EmitBackward, gradient: MapView
) -> None:
    if builder.parameter_uses[layer.weight] > 1:
        builder.emit_one_at_a_time(layer, gradient)
        return
    ids = builder.get_view(layer.inputs[0])
    kept = builder.allocate_like(layer.output)
    builder.copy(gradient, kept)
    matches = np.empty(ids.pixels, np.int64)
    builder.call("add_embedding_norms", ids, kept, layer.padding_id, matches, builder.squared_norms)
    builder.summing_calls.append(Call("scale_examples", (ids, kept, builder.factors)))
    builder.summing_calls += builder.list_parameter_calls(layer, emit_backward, kept)


def _suits_gram_norms(layer: Convolution, builder: ExamplePassBuilder) -> bool:
    """Return whether the Gram matrices give this layer's norms, and cost less than the examples' own gradients."""
    is_shared = any(builder.parameter_uses[name] > 1 for name in layer.parameter_names)
    if is_shared or layer.weight not in builder.trained_names or layer.output in builder.pooled_argmax:
        return False
    if layer.is_linear:
        return True
    cost = _estimate_gram_cost(layer.inputs[0], taps=0) + _estimate_gram_cost(layer.output, layer.tap_count)
    return cost < _KEPT_VALUE_COST * builder.vectors.packing.shapes[layer.weight].packed_size


def _estimate_gram_cost(feature_map: FeatureMap, taps: int) -> float:
    pairs = feature_map.pixels * (feature_map.pixels + 1) / 2
    return pairs * (_BLOCK_COST * feature_map.blocks + _DOT_PRODUCT_COST + taps)
