"""What ordinary, grouped and transposed convolutions have in common."""

import math
from collections import Counter
from dataclasses import dataclass

from raysim.training.compiled.graph import Layer, PackedShape
from raysim.training.compiled.windows import Axis, find_live_taps


@dataclass(frozen=True)
class SlidingLayer(Layer):
    """Slides a window of weights over a feature map, and adds a bias to each output channel."""

    weight: str
    bias: str | None
    axes: tuple[Axis, ...]

    @property
    def tap_count(self) -> int:
        """The positions in its window."""
        return math.prod(axis.kernel_size for axis in self.axes)

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return (self.weight, self.bias) if self.bias else (self.weight,)

    def describe_parameters(self, uses: Counter[str]) -> list[tuple[str, PackedShape]]:
        shapes = [(self.weight, self.describe_weight(is_shared=uses[self.weight] > 1))]
        if self.bias:
            shapes.append((self.bias, PackedShape(self.output.channels)))
        return shapes

    def describe_weight(self, is_shared: bool) -> PackedShape:
        """Return the packed shape of the weight, which other layers use too if it `is_shared`."""
        raise NotImplementedError

    def list_packed_taps(self, keeps_all: bool) -> tuple[int, ...]:
        """Return the taps that meet real pixels, or all of them, as a weight that other layers share must have."""
        return tuple(range(self.tap_count)) if keeps_all else find_live_taps(self.axes)
