"""A traced network, as layers that each make one feature map, in the order in which they run."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from raysim.core.parts import Slot

BLOCK = 16
"""The number of channels that lie side by side in memory. See kernels/kernel.h."""
SQUARE = BLOCK * BLOCK
"""The number of weights between one block of input channels and one block of output channels."""


def count_blocks(channels: int) -> int:
    """Return the number of blocks that hold so many channels."""
    return (channels + BLOCK - 1) // BLOCK


def pad_to_blocks(channels: int) -> int:
    """Return the number of channels, rounded up to whole blocks."""
    return count_blocks(channels) * BLOCK


class UnsupportedError(Exception):
    """The model does something that the kernels cannot. The message ends a sentence that begins with "it"."""


def require(condition: object, reason: str) -> None:
    """Raise `UnsupportedError` with the reason, unless the condition holds."""
    if not condition:
        raise UnsupportedError(reason)


class FeatureMap(NamedTuple):
    """The output of one layer for one example. Its pixels are counted over all spatial axes, and a vector has one."""

    number: int
    """The position of its layer in the trace, which tells maps of one shape apart."""
    channels: int
    pixels: int

    @property
    def blocks(self) -> int:
        return count_blocks(self.channels)

    @property
    def shape(self) -> tuple[int, int]:
        return self.channels, self.pixels

    @property
    def size(self) -> int:
        return self.channels * self.pixels


class PackedShape(NamedTuple):
    """The shape of a parameter in the kernels' layout. With no `taps` it is a plain vector, such as a bias."""

    outputs: int
    inputs: int = 1
    all_taps: int = 1
    """The number of positions in a convolution's window."""
    taps: tuple[int, ...] = ()
    """The positions that are packed here."""
    is_flattened: bool = False
    """Whether the taps are the pixels of a map that a linear layer reads. They then lie inside each block of inputs."""
    is_grouped: bool = False
    """Whether the inputs are those of one group of a convolution. They are then not padded to whole blocks."""

    @property
    def flat_size(self) -> int:
        """The number of values in PyTorch's whole tensor."""
        return self.outputs * self.inputs * self.all_taps

    @property
    def packed_size(self) -> int:
        """The number of packed values, with the zeros that fill the last blocks."""
        if not self.taps:
            return pad_to_blocks(self.outputs)
        inputs = self.inputs if self.is_grouped else pad_to_blocks(self.inputs)
        return pad_to_blocks(self.outputs) * inputs * len(self.taps)


@dataclass(frozen=True)
class Layer:
    """One node of a graph. Each kind is a subclass in `layers/`, which overrides the defaults that do not fit it."""

    inputs: tuple[FeatureMap, ...]
    output: FeatureMap
    has_relu: bool = field(default=False, kw_only=True)
    """Whether the layer applies a ReLU to its output."""

    can_fuse_relu: ClassVar[bool] = False
    """Whether its kernels follow `has_relu`, so that a ReLU after it needs no layer of its own."""

    @property
    def parameter_names(self) -> tuple[str, ...]:
        return ()

    def describe_parameters(self, uses: Counter[str]) -> list[tuple[str, PackedShape]]:
        """Return each parameter's name and packed shape. `uses` counts the layers that use each parameter."""
        return [(name, PackedShape(self.output.channels)) for name in self.parameter_names]

    @property
    def statistic_names(self) -> tuple[str, ...]:
        """The names of the running statistics that it reads."""
        return ()

    @property
    def buffer_names(self) -> tuple[str, ...]:
        """The names of the other buffers that it reads, which are part of the model's weights."""
        return ()

    @property
    def multiplications(self) -> int:
        """The multiplications of its matrix products in one example's forward pass, as PyTorch would do it."""
        return 0

    @property
    def draws_globally(self) -> bool:
        """Whether it draws from PyTorch's global generator."""
        return False

    @property
    def flattens_input(self) -> bool:
        """Whether it reads its first input as one vector, which needs that map to have no gaps between its blocks."""
        return False

    @property
    def embedded_inputs(self) -> list[tuple[FeatureMap, int]]:
        """The inputs that can be computed straight into its output, each with its first channel there."""
        return []

    @property
    def id_count(self) -> int | None:
        """If it takes its input as ids, the number of ids that it knows."""
        return None

    def for_evaluation(self) -> Self | None:
        """Return the layer as evaluation runs it, or None if it then passes its input on unchanged."""
        return self


@dataclass(frozen=True)
class Input(Layer):
    """Reads the model's input into a feature map."""

    indices: bytes
    """An int32 array [channel, pixel] with each value's index in an example, or -1 for a zero."""


def count_readers(layers: Iterable[Layer]) -> Counter[FeatureMap]:
    """Return how often each feature map is a layer's input."""
    return Counter(source for layer in layers for source in layer.inputs)


def count_parameter_uses(layers: Iterable[Layer]) -> Counter[str]:
    """Return how many layers use each parameter."""
    return Counter(name for layer in layers for name in layer.parameter_names)


@dataclass(frozen=True)
class Graph:
    """A whole model, as the driver sends it to the workers. Its shapes leave out the batch's dimension."""

    layers: tuple[Layer, ...]
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    ending: str | None
    """The name of a last function, such as `log_softmax`, which PyTorch applies along dimension 1."""
    slots: tuple[Slot, ...]
    takes_ids: bool = False
    """Whether the input is whole numbers. The kernels get them as floating-point numbers."""

    @property
    def output(self) -> FeatureMap:
        return self.layers[-1].output

    @property
    def draws_globally(self) -> bool:
        """Whether a training step draws from PyTorch's global generator."""
        return any(layer.draws_globally for layer in self.layers)

    @property
    def multiplications(self) -> int:
        """The multiplications of the matrix products in one example's forward pass, as PyTorch would do it."""
        return sum(layer.multiplications for layer in self.layers)

    @property
    def mirrored_counters(self) -> list[Slot]:
        """The model's counters, if a layer reads one, such as a mask. The kernels find them after the statistics."""
        counters = [slot for slot in self.slots if slot.vector == "counters"]
        read_names = {name for layer in self.layers for name in layer.buffer_names}
        return counters if any(slot.name in read_names for slot in counters) else []

    @property
    def input_size(self) -> int:
        return math.prod(self.input_shape)
