"""Linear layers. Over one vector they are a convolution with no axes, and over tokens one with a window of 1."""

from raysim.training.compiled.graph import FeatureMap, require
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.compiled.lowering import GraphBuilder, lowers
from raysim.training.compiled.tensors import TracedParameter, TracedTensor
from raysim.training.compiled.windows import Axis


@lowers("linear")
def lower_linear(
    builder: GraphBuilder, input: TracedTensor, weight: TracedParameter, bias: TracedParameter | None = None
) -> TracedTensor:
    name = weight.name
    input.resolve_dim(-1)
    require(weight.sizes[1:] == input.sizes[-1:], f"gives {name} the wrong shape")
    require(bias is None or bias.sizes == weight.sizes[:1], "has a bias of an unusual shape")
    source = _find_flattened_map(builder, input) or builder.read_as(input, [-1])
    tokens = input.indices.size // input.sizes[-1]
    axes = (Axis(length=tokens, kernel_size=1),) if tokens > 1 else ()
    sizes = (*input.sizes[:-1], weight.sizes[0])
    bias_name = None if bias is None else bias.name
    return builder.add_layer_as(Convolution, [source], input, sizes, [-1], weight=name, bias=bias_name, axes=axes)


def _find_flattened_map(builder: GraphBuilder, input: TracedTensor) -> FeatureMap | None:
    """Return the map of which the input is the flattened form, if there is one. The kernels read that as it lies."""
    content = input.content
    if not isinstance(content, FeatureMap) or input.ending or not content.size == input.indices.size == input.sizes[-1]:
        return None
    return content if (input.indices == builder.number_values(input.sizes, [-1])).all() else None
