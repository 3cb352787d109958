"""The fusions of transformers: attention that is written out step by step, and a residual sum after a dropout."""

from collections.abc import Sequence
from dataclasses import replace

from raysim.training.compiled.graph import FeatureMap, Layer, count_readers
from raysim.training.compiled.layers.arithmetic import Affine, MaskedFill
from raysim.training.compiled.layers.attention import Attention
from raysim.training.compiled.layers.dropout import Dropout
from raysim.training.compiled.layers.elementwise import Add
from raysim.training.compiled.layers.products import Mixture, Scores
from raysim.training.compiled.layers.softmax import Softmax


def fuse_attention(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Return layers that compute the same, with one for each chain from `Scores` through a softmax to a `Mixture`."""
    fused = list(layers)
    for scores in layers:
        if isinstance(scores, Scores):
            _fuse_chain(fused, scores)
    for dropout in layers:
        if isinstance(dropout, Dropout) and dropout in fused:
            _fuse_residual(fused, dropout)
    return tuple(fused)


def _find_only_reader(layers: list[Layer], feature_map: FeatureMap) -> Layer | None:
    if count_readers(layers)[feature_map] != 1:
        return None
    return next(layer for layer in layers if feature_map in layer.inputs)


def _replace_chain(layers: list[Layer], chain: Sequence[Layer], replacements: Sequence[Layer]) -> None:
    """Put layers in the place of a chain's last and remove its others, unless that would reorder random draws."""
    last = layers.index(chain[-1])
    for layer in chain:
        if layer.draws_globally and any(other.draws_globally for other in layers[layers.index(layer) + 1 : last]):
            return
    layers[last : last + 1] = replacements
    for layer in chain[:-1]:
        layers.remove(layer)


class _Adjustments:
    """What happens to scores before their softmax, as `scale · scores + bias`, in which some are then replaced."""

    def __init__(self) -> None:
        self.scale = 1.0
        self.bias: FeatureMap | None = None
        self.hidden: FeatureMap | None = None
        self.hidden_score: float | None = None
        self.bias_layers: list[Layer] = []
        """The layers that compute the bias. Each has the output of the one whose place it takes."""

    def absorb(self, layer: Layer | None, scores: FeatureMap) -> bool:
        """Take in a layer that reads the scores, and return whether that was possible."""
        if isinstance(layer, Affine) and not layer.shift:
            self.scale *= layer.scale
            if self.hidden_score is not None:
                self.hidden_score *= layer.scale
            if self.bias:
                self._extend_bias(replace(layer, inputs=(self.bias,)))
        elif isinstance(layer, Add) and not self.hidden:
            term = next(source for source in layer.inputs if source != scores)
            if self.bias:
                self._extend_bias(replace(layer, inputs=(self.bias, term)))
            else:
                self.bias = term
        elif isinstance(layer, MaskedFill) and not self.hidden and layer.inputs[0] == scores:
            self.hidden = layer.inputs[1]
            self.hidden_score = layer.value
        else:
            return False
        return True

    def _extend_bias(self, layer: Layer) -> None:
        self.bias_layers.append(layer)
        self.bias = layer.output


def _fuse_chain(layers: list[Layer], scores: Scores) -> None:
    chain: list[Layer] = [scores]

    def advance(layer: Layer) -> Layer | None:
        chain.append(layer)
        return _find_only_reader(layers, layer.output)

    adjustments = _Adjustments()
    layer = _find_only_reader(layers, scores.output)
    while layer and adjustments.absorb(layer, chain[-1].output):
        layer = advance(layer)
    if not (isinstance(layer, Softmax) and layer.length == scores.inputs[1].pixels):
        return
    layer = advance(layer)
    dropout = None
    if isinstance(layer, Dropout):
        dropout = layer.mask
        layer = advance(layer)
    if not (isinstance(layer, Mixture) and layer.heads == scores.heads and layer.inputs[0] == chain[-1].output):
        return
    chain.append(layer)

    factors = list(scores.inputs)
    for position, factor in enumerate(scores.inputs):
        scaling = next(other for other in layers if other.output == factor)
        if isinstance(scaling, Affine) and not scaling.shift and _find_only_reader(layers, factor):
            chain.insert(0, scaling)
            factors[position] = scaling.inputs[0]
            adjustments.scale *= scaling.scale
    by_score = [source for source in (adjustments.bias, adjustments.hidden) if source]
    attention = Attention(
        (*factors, layer.inputs[1], *by_score),
        layer.output,
        heads=scores.heads,
        scale=adjustments.scale,
        has_bias=adjustments.bias is not None,
        hidden_score=adjustments.hidden_score,
        dropout=dropout,
    )
    _replace_chain(layers, chain, [*adjustments.bias_layers, attention])


def _fuse_residual(layers: list[Layer], dropout: Dropout) -> None:
    add = _find_only_reader(layers, dropout.output)
    if isinstance(add, Add) and not add.has_relu:
        residual = next(source for source in add.inputs if source != dropout.output)
        _replace_chain(
            layers, [dropout, add], [replace(dropout, inputs=(*dropout.inputs, residual), output=add.output)]
        )
