"""The stand-ins for tensors while a model is traced.

A traced tensor is a view: some content, such as a layer's output, and a table that says where each of its values lies
in that content. Reshaping, permuting and slicing change only the table, so they cost nothing when the network runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from raysim.training.compiled.graph import FeatureMap, UnsupportedError, require

Shape = tuple[int, ...]

ZERO = -1
"""The index that stands for a zero, as in padding."""
MIXES_EXAMPLES = "computes across examples"


@dataclass(frozen=True)
class ModelInput:
    """The model's input, as a tensor's content. An index counts the values of one example."""


@dataclass(frozen=True)
class Stored:
    """A parameter, or a buffer that is part of the model's weights. Its values are known only when the network runs."""

    name: str
    size: int
    is_parameter: bool


@dataclass(frozen=True, eq=False)
class Constant:
    """Values that are the same in every step, such as those of `torch.arange`."""

    values: np.ndarray

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Return the values at these indices."""
        return np.append(self.values, self.values.dtype.type(0))[indices]


Content = FeatureMap | ModelInput | Stored | Constant


@dataclass
class Memory:
    """What tensors share if they may be views of each other in PyTorch."""

    is_writable: bool = True
    version: int = 0
    """The number of operations that have changed it in place."""


@dataclass(eq=False)
class TracedTensor:
    """Stands for a tensor while a model is traced."""

    content: Content
    indices: np.ndarray
    """For a batch of one example, each value's index in the content. In a map that is `channel·pixels + pixel`."""
    dtype: torch.dtype
    batch_dim: int | None = 0
    """The dimension that holds the batch, or None for a tensor that has none, as a parameter."""
    batch_step: int = 1
    """How many consecutive positions of that dimension belong to one example, as the heads do in `[B * heads]`."""
    ending: str | None = None
    """The name of a last function that has been applied to it, as in `Graph.ending`."""
    memory: Memory = field(default_factory=Memory)
    version: int = 0
    """The version of `memory` that its content stands for."""

    @property
    def sizes(self) -> Shape:
        """Its whole shape, for a batch of one example."""
        return self.indices.shape

    @property
    def rank(self) -> int:
        return self.indices.ndim

    @property
    def is_batch_first(self) -> bool:
        """Whether the first dimension holds the batch, and nothing else."""
        return self.batch_dim == 0 and self.sizes[0] == 1

    @property
    def shape(self) -> Shape:
        """The shape of one example. Raises `UnsupportedError` unless the batch comes first."""
        require(self.batch_dim is not None, "computes a layer's weights, or gives it an input without a batch")
        require(self.is_batch_first, "gives a layer an input whose first dimension is not the batch")
        return self.sizes[1:]

    @property
    def name(self) -> str:
        """The name of a parameter. Raises `UnsupportedError` for any other tensor."""
        raise UnsupportedError("computes a layer's weights")

    @property
    def is_model_input(self) -> bool:
        return isinstance(self.content, ModelInput)

    @property
    def constant(self) -> np.ndarray | None:
        """Its values, if they are the same in every step."""
        return self.content.take(self.indices) if isinstance(self.content, Constant) else None

    def get_full_shape(self, batch_size: int) -> Shape:
        """Return its shape as the model sees it."""
        return tuple(size * batch_size if dim == self.batch_dim else size for dim, size in enumerate(self.sizes))

    def resolve_dim(self, dim: int) -> int:
        """Return the number of a dimension that an operation works along, which must not be the batch's."""
        require(-self.rank <= dim < self.rank, "names a dimension that a tensor does not have")
        require(dim % self.rank != self.batch_dim, MIXES_EXAMPLES)
        return dim % self.rank

    def view(self, indices: np.ndarray) -> "TracedTensor":
        """Return another view of its content, with the batch in the same dimension."""
        return self.view_with_batch(indices, self.batch_dim, self.batch_step)

    def view_with_batch(self, indices: np.ndarray, batch_dim: int | None, batch_step: int) -> "TracedTensor":
        """Return another view of its content, with the batch in this dimension."""
        require(not self.ending, f"goes on after a {self.ending}")
        require(indices.size, "makes an empty tensor")
        indices = np.asarray(indices, np.int32)
        return TracedTensor(self.content, indices, self.dtype, batch_dim, batch_step, None, self.memory, self.version)

    def splice(self, dim: int, count: int, indices: np.ndarray) -> "TracedTensor":
        """Return a view with `count` more dimensions at position `dim`, or with fewer if that is negative."""
        batch_dim = self.batch_dim
        if batch_dim is not None and batch_dim >= dim:
            batch_dim += count
        return self.view_with_batch(indices, batch_dim, self.batch_step)

    def add_leading_dims(self, rank: int) -> "TracedTensor":
        """Return a view with at least so many dimensions, of which the new ones come first and have size 1."""
        missing = max(0, rank - self.rank)
        return self.splice(0, missing, self.indices.reshape((1,) * missing + self.sizes))

    def clone(self) -> "TracedTensor":
        """Return the same values in a memory of their own."""
        return replace(self.view(self.indices), memory=Memory(), version=0)


@dataclass(eq=False)
class TracedParameter(TracedTensor):
    """Stands for a whole parameter, which a layer can take as its weight."""

    @property
    def shape(self) -> Shape:
        """The parameter's whole shape."""
        return self.sizes

    @property
    def name(self) -> str:
        assert isinstance(self.content, Stored)
        return self.content.name


def take_one_example(values: np.ndarray, dim: int, step: int, batch_size: int) -> np.ndarray | None:
    """Return the first example's part of an array with the batch in this dimension, or None if the examples differ."""
    if values.shape[dim] % (batch_size * step):
        return None
    before = values.shape[:dim]
    after = values.shape[dim + 1 :]
    by_example = values.reshape(*before, -1, batch_size, step, *after)
    first = by_example.take([0], axis=dim + 1)
    return first.reshape(*before, -1, *after) if (by_example == first).all() else None


def recognize_batch(values: np.ndarray, batch_size: int) -> tuple[np.ndarray, int | None]:
    """Return one example's part of an array that repeats it for each, and the batch's dimension. Or the array and None.

    A dimension may have the batch's size by chance. The trace for a second batch size then differs.
    """
    for dim, size in enumerate(values.shape):
        example = take_one_example(values, dim, 1, batch_size) if size == batch_size else None
        if example is not None:
            return example, dim
    return values, None


def align_batches(tensors: Sequence[TracedTensor], batch_size: int) -> list[TracedTensor]:
    """Return the tensors with one rank, and with the batch in one dimension, as PyTorch would broadcast them."""
    rank = max(tensor.rank for tensor in tensors)
    aligned = [tensor.add_leading_dims(rank) for tensor in tensors]
    leader = next((tensor for tensor in aligned if tensor.batch_dim is not None), None)
    return aligned if leader is None else [_follow_batch(tensor, leader, batch_size) for tensor in aligned]


def _follow_batch(tensor: TracedTensor, leader: TracedTensor, batch_size: int) -> TracedTensor:
    dim = leader.batch_dim
    assert dim is not None
    if tensor.batch_dim is not None:
        has_same_batch = (tensor.batch_dim, tensor.batch_step) == (dim, leader.batch_step)
        require(has_same_batch and tensor.sizes[dim] == leader.sizes[dim], MIXES_EXAMPLES)
        return tensor
    if tensor.sizes[dim] == 1:
        return tensor.view_with_batch(tensor.indices, dim, leader.batch_step)
    compared = tensor.indices if tensor.constant is None else tensor.constant
    is_repeated = take_one_example(compared, dim, leader.batch_step, batch_size) is not None
    require(is_repeated, "treats examples by their position in the batch")
    positions = np.arange(tensor.sizes[dim]).reshape(-1, batch_size, leader.batch_step)[:, 0].ravel()
    return tensor.view_with_batch(tensor.indices.take(positions, dim), dim, leader.batch_step)


def find_channel_dims(tensor: TracedTensor) -> list[int]:
    """Return the dimensions that are best taken as channels, where an operation has no need of its own."""
    content = tensor.content
    if not isinstance(content, FeatureMap):
        if tensor.is_model_input and tensor.is_batch_first and tensor.rank > 1:
            return [1]
        return [dim for dim, size in enumerate(tensor.sizes) if size > 1][-1:]
    pure_dims: list[int] = []
    mixed_dims: list[int] = []
    for dim in range(tensor.rank):
        lines = np.moveaxis(tensor.indices, dim, 0)
        are_real = (lines[1:] != ZERO) & (lines[:-1] != ZERO)
        channels, pixels = np.divmod(lines, content.pixels)
        if (are_real & (channels[1:] != channels[:-1])).any():
            moves_pixel = (are_real & (pixels[1:] != pixels[:-1])).any()
            (mixed_dims if moves_pixel else pure_dims).append(dim)
    return pure_dims or mixed_dims
