"""Leaving out the pixels that nothing reads, such as all but the class token in a transformer's last block."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raysim.training.compiled.copies import Rearrangement
from raysim.training.compiled.graph import FeatureMap, Layer
from raysim.training.compiled.layers.activations import Activate
from raysim.training.compiled.layers.arithmetic import Affine, Product
from raysim.training.compiled.layers.attention import Attention
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.compiled.layers.dropout import Dropout
from raysim.training.compiled.layers.elementwise import Add, Relu
from raysim.training.compiled.layers.layer_norm import LayerNorm
from raysim.training.compiled.tensors import ZERO
from raysim.training.compiled.windows import Axis

# Picking pixels costs a copy, so a layer is pruned only if it needs at most this share of them.
_LARGEST_SHARE = 0.5


def prune_pixels(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Return layers with the same result, of which those that work pixel by pixel compute only what is read."""
    pruner = _Pruner(layers)
    for layer in layers:
        pruner.append(layer)
    return tuple(pruner.layers)


def _count_pixelwise_inputs(layer: Layer) -> int:
    """Return for how many of its first inputs each pixel of a layer's output depends only on the same pixel."""
    if isinstance(layer, Attention):
        # A mask of the scores goes by the positions of the queries.
        return 0 if layer.is_causal or layer.bias or layer.hidden else 1
    if type(layer) is Convolution:
        return 1 if layer.axes and all(axis == Axis(axis.length, kernel_size=1) for axis in layer.axes) else 0
    if type(layer) in (Activate, Add, Affine, Dropout, LayerNorm, Product, Relu):
        return sum(source.pixels == layer.output.pixels for source in layer.inputs)
    return 0


def _find_kept_pixels(layers: Sequence[Layer]) -> dict[FeatureMap, list[int]]:
    """Return the pixels that are still computed, for each map that is pruned."""
    is_read = {layer.output: np.zeros(layer.output.pixels, bool) for layer in layers}
    is_read[layers[-1].output][:] = True
    kept = {}
    for layer in reversed(layers):
        if isinstance(layer, Rearrangement):
            for source, table in zip(layer.inputs, layer.indices, strict=True):
                indices = np.frombuffer(table, np.int32)
                is_read[source][indices[indices != ZERO] % source.pixels] = True
            continue
        is_needed = is_read[layer.output]
        pruned_inputs = _count_pixelwise_inputs(layer) if 0 < is_needed.mean() <= _LARGEST_SHARE else 0
        if pruned_inputs:
            kept[layer.output] = np.flatnonzero(is_needed).tolist()
        for position, source in enumerate(layer.inputs):
            is_read[source] |= is_needed if position < pruned_inputs else True
    return kept


class _Pruner:
    """Rewrites the layers one by one. Its methods take feature maps as they were before."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers: list[Layer] = []
        self._kept = _find_kept_pixels(layers)
        self._free_numbers = itertools.count(max(layer.output.number for layer in layers) + 1)

    def append(self, layer: Layer) -> None:
        if isinstance(layer, Rearrangement):
            tables = [np.frombuffer(table, np.int32) for table in layer.indices]
            indices = tuple(map(self._renumber, layer.inputs, tables))
            layer = replace(layer, inputs=tuple(map(self._shrink, layer.inputs)), indices=indices)
        elif layer.output in self._kept:
            pixels = self._kept[layer.output]
            count = _count_pixelwise_inputs(layer)
            inputs = (*(self._pick(source, pixels) for source in layer.inputs[:count]), *layer.inputs[count:])
            layer = replace(_fit_settings(layer, pixels), inputs=inputs, output=self._shrink(layer.output))
        self.layers.append(layer)

    def _shrink(self, feature_map: FeatureMap) -> FeatureMap:
        if feature_map not in self._kept:
            return feature_map
        return feature_map._replace(pixels=len(self._kept[feature_map]))

    def _renumber(self, source: FeatureMap, indices: np.ndarray) -> bytes:
        """Return indices into a map as those into what remains of it."""
        if source in self._kept:
            kept = self._kept[source]
            channels, pixels = np.divmod(indices, source.pixels)
            indices = np.where(indices == ZERO, ZERO, channels * len(kept) + np.searchsorted(kept, pixels))
        return indices.astype(np.int32).tobytes()

    def _pick(self, source: FeatureMap, pixels: list[int]) -> FeatureMap:
        """Return a map with just these pixels of another."""
        if self._kept.get(source) == pixels:
            return self._shrink(source)
        output = FeatureMap(next(self._free_numbers), source.channels, len(pixels))
        indices = np.arange(source.size).reshape(source.shape)[:, pixels]
        self.layers.append(Rearrangement((self._shrink(source),), output, (self._renumber(source, indices),)))
        return output


def _fit_settings(layer: Layer, pixels: list[int]) -> Layer:
    """Return the layer with its own settings cut down to these pixels. A mask is still drawn whole."""
    if isinstance(layer, Convolution):
        return replace(layer, axes=(Axis(len(pixels), kernel_size=1),))
    if isinstance(layer, Dropout):
        coordinates = tuple(layer.mask.pixel_coordinates[pixel] for pixel in pixels)
        return replace(layer, mask=replace(layer.mask, pixel_coordinates=coordinates))
    if isinstance(layer, Attention) and layer.dropout:
        coordinates = tuple(layer.dropout.channel_coordinates[pixel] for pixel in pixels)
        return replace(layer, dropout=replace(layer.dropout, channel_coordinates=coordinates))
    return layer
