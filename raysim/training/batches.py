"""Minibatches on the device: shuffled, augmented and normalised."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raysim.config.augment_schema import Augment
from raysim.config.schema import Config
from raysim.core.environment import CPU
from raysim.core.errors import ConfigError
from raysim.core.randomness import make_generator
from raysim.core.trees import map_tensors
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.data.clients.skews import as_masks
from raysim.data.description import Description
from raysim.data.encoding.mask_classes import IGNORED
from raysim.models.introspection import call_module
from raysim.models.stand_ins import is_compiled_teacher
from raysim.tasks.next_token import NO_TARGET
from raysim.training.augmentation import Augmentation, Draws, Images, choose_augmentation, draw_augmentations
from raysim.training.token_batches import split_token_rows

# Small batches are prepared in chunks of about so many examples, since the cost of each call outweighs the arithmetic.
_CHUNK_EXAMPLES = 256
# Where each example is read or transformed singly, a chunk is smaller, as the last step may leave most of it unused.
_COSTLY_CHUNK_EXAMPLES = 32
# A whole group's inputs are normalised in pieces of so many values, which stay in the cache.
_CACHED_VALUES = 1 << 17
# Seeding a generator takes as long as a small client's step, and all the trials of a search draw the same orders.
_LONGEST_REMEMBERED_ORDER = 512
# Rounding these before the mean is subtracted would lose the differences between large numbers, such as times.
_TOO_FINE_FOR_FLOAT32 = (torch.float64, torch.int64, torch.int32)


@dataclass(frozen=True)
class Batch:
    """Examples on the client's device, as the model takes them."""

    inputs: Any
    """A tensor or, for a model with several inputs, a tuple of them."""
    targets: Tensor
    indices: Tensor
    """Each example's index in the client's data, which stays the same from round to round."""
    tokens: int | None = None
    """For text, how many of the targets are not padding."""

    def __len__(self) -> int:
        return self.indices.shape[0]

    @property
    def weight(self) -> int:
        """The number of examples or tokens that the mean loss is taken over."""
        return self.tokens or len(self)

    def copied_inputs(self) -> Any:
        """Return a copy of the inputs for a second pass, since a model may change its inputs in place."""
        return map_tensors(Tensor.clone, self.inputs)

    def inputs_for(self, module: nn.Module) -> Any:
        """Return the inputs for a second pass through a module. They are a copy unless it is known to keep off them."""
        return self.inputs if is_compiled_teacher(module) else self.copied_inputs()

    def through(self, module: nn.Module) -> Any:
        """Return a module's outputs for a copy of the inputs, be they one or several."""
        return call_module(module, self.inputs_for(module))

    @torch.no_grad()
    def per_example(self, function: Callable[["Batch"], Tensor]) -> Tensor:
        """Return `function(self)`, without gradients. It has a row for each example, which depends on that alone.

        A trainer may call the function once for the examples of several steps, which is faster for a teacher.
        """
        rows = function(self)
        if not (isinstance(rows, Tensor) and rows.shape[:1] == (len(self),)):
            raise ConfigError("batch.per_example: the function must return one tensor, with a row for each example.")
        return rows

    def rows(self, start: int, stop: int) -> "Batch":
        """Return the examples from `start` to `stop` as a batch that shares this one's memory."""
        inputs, targets = map_tensors(lambda values: values[start:stop].data, (self.inputs, self.targets))
        tokens = int((targets != NO_TARGET).sum()) if self.tokens else self.tokens
        return Batch(inputs, targets, self.indices[start:stop], tokens)


class Epoch(NamedTuple):
    """The random draws for one pass over a client's examples."""

    order: np.ndarray
    augmentations: Draws | None
    """The augmentation at each position in that order."""

    def truncate(self, count: int) -> "Epoch":
        return Epoch(self.order[:count], None if self.augmentations is None else self.augmentations[:count])


class Scales(NamedTuple):
    """The mean and the standard deviation of each of an example's stored values."""

    mean: Tensor
    deviation: Tensor


class Preprocessor:
    """Turns stored pixels, vectors or tokens into a model's inputs on its device."""

    def __init__(self, data: Description, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._shape = data.input_shape
        self._data = data
        self._is_image = data.is_image
        self._takes_ids = data.takes_ids
        self._mask_channels = data.mask
        self._has_class_masks = data.target_kind == "mask"
        self._framing = None if data.is_resized else data.framing
        self._white = data.scale
        self._is_8_bit = data.scale == 255 and not data.by_client
        self._parts = [Preprocessor(part, device, dtype) for part in data.parts or ()]
        """One for each input, where the model has several."""

        axes_after_channels = len(data.input_shape) - 1 - data.channel_axis
        shape = (len(data.mean), *[1] * axes_after_channels)
        self._exact_mean = (torch.tensor(data.mean, dtype=torch.float64) * data.scale).to(device).view(shape)
        self._exact_std = (torch.tensor(data.std, dtype=torch.float64) * data.scale).to(device).view(shape)
        working_dtype = torch.promote_types(dtype, torch.float32)  # Half precision would do only after the scaling.
        self._mean = self._exact_mean.to(working_dtype)
        self._std = self._exact_std.to(working_dtype)

    @classmethod
    def for_prediction(cls, data: Description, dtype: torch.dtype) -> "Preprocessor":
        """Return a preprocessor on the CPU for a prediction's inputs, which were resized as they were read."""
        return cls(replace(data, framing=None), CPU, dtype)

    def batches(
        self, examples: Examples, order: np.ndarray, size: int, augmentations: Draws | None = None
    ) -> Iterator[Batch]:
        """Yield the examples at the indices in `order`, `size` at a time. `augmentations` has a row for each index."""
        if self._data.is_text:
            for start in range(0, len(order), size):
                yield _make_text_batch(examples, order[start : start + size], self._data, self._device)
            return
        is_costly = augmentations is not None and (examples.is_random or augmentations.is_applied_singly)
        chunk_size = find_chunk_size(size, _COSTLY_CHUNK_EXAMPLES if is_costly else _CHUNK_EXAMPLES)
        for start in range(0, len(order), chunk_size):
            chunk = slice(start, start + chunk_size)
            draws = None if augmentations is None else augmentations[chunk]
            block = examples.draw(order[chunk], draws.item_seeds) if draws else examples.take(order[chunk])
            raw = self.send(block.inputs)
            targets = self.targets(block.labels)
            if draws and draws.augmentation:
                raw, targets = self.augment(raw, targets, draws.augmentation, self.send(draws.parameters))
            inputs = self.normalize(raw)
            targets = self.resize_masks(targets)
            indices = self.send(order[chunk])
            count = indices.shape[0]
            if count <= size:
                yield Batch(self.split_inputs(inputs), targets, indices)
                continue
            for first in range(0, count, size):
                rows = slice(first, first + size)
                # `.data` lets a model change one batch in place without autograd minding the others.
                yield Batch(self.split_inputs(inputs[rows].data), targets[rows], indices[rows])

    def even_batches(
        self, examples: Examples, order: np.ndarray, size: int, augmentations: Draws | None = None
    ) -> Iterator[Batch]:
        """Yield as many batches as `batches` does, but with sizes that differ by one at most."""
        for rows in np.array_split(np.arange(len(order)), math.ceil(len(order) / size)):
            batch_augmentations = None if augmentations is None else augmentations[rows]
            yield from self.batches(examples, order[rows], len(rows), batch_augmentations)

    def shuffled_epochs(self, examples: Examples, size: int, seed: int, augment: Augment) -> Iterator[Batch]:
        """Yield batches without end, with each epoch in a new order."""
        for epoch in draw_epochs(examples, seed, augment):
            yield from self.batches(examples, epoch.order, size, epoch.augmentations)

    def send(self, values: np.ndarray) -> Tensor:
        """Return an array as a tensor on the device."""
        return torch.from_numpy(values).to(self._device)

    def targets(self, labels: np.ndarray) -> Tensor:
        """Return stored labels as the task takes them."""
        targets = self.send(labels)
        return targets.to(self._mean.dtype) if targets.is_floating_point() else targets.long()

    def resize_masks(self, targets: Tensor) -> Tensor:
        """Return segmentation masks at the size of the model's inputs. Other targets stay as they are."""
        size = self._shape[1:]
        if not self._has_class_masks or targets.shape[1:] == size:
            return targets
        return functional.interpolate(targets[:, None].float(), size, mode="nearest-exact")[:, 0].long()

    def augment(
        self, pixels: Tensor, targets: Tensor, augmentation: Augmentation, parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Augment stored images, and their targets too where those are masks."""
        images = augmentation.apply(self.pair_with_masks(pixels, targets), parameters)
        if images.masks is None:
            return images.pixels, targets
        if self._has_class_masks:
            return images.pixels, images.masks[:, 0]
        masks = images.masks if self._mask_channels == "first" else images.masks.movedim(1, -1)
        return images.pixels, masks.flatten(1)

    def pair_with_masks(self, pixels: Tensor, targets: Tensor) -> Images:
        """Return stored images as an augmentation takes them."""
        if self._has_class_masks:
            return Images(pixels, self._white, targets[:, None], mask_fill=IGNORED)
        if self._mask_channels:
            return Images(pixels, self._white, as_masks(targets, self._mask_channels, pixels.shape[2:]))
        return Images(pixels, self._white)

    def normalize(self, raw: Tensor) -> Tensor:
        """Return stored inputs resized and standardised. Several stay as they are, in one row, for `split_inputs`."""
        if self._parts:
            return raw
        if self._takes_ids:
            return raw.long()
        if self._framing:
            raw = self._framing.frame_batch(raw, self._is_8_bit)
        if self._is_image and raw.ndim == 4 and raw.shape[1:] != self._shape:
            raw = self._resize(raw)
        return self._standardise(raw).to(self._dtype)

    def find_scale_of_each_value(self) -> Scales | None:
        """Return the scales, if `normalize` does nothing else to bytes or floats that have the model's shape."""
        if self._parts or self._takes_ids or self._framing or self._data.is_text or self._mean.dtype != self._dtype:
            return None
        return Scales(self._mean.expand(self._shape).contiguous(), self._std.expand(self._shape).contiguous())

    def split_inputs(self, inputs: Tensor) -> Any:
        """Split a row of several inputs into a tuple, and normalise each. A single input is returned as it is."""
        if not self._parts:
            return inputs
        pieces = inputs.split([math.prod(part._shape) for part in self._parts], dim=1)
        return tuple(
            part.normalize(piece.unflatten(1, part._shape)) for part, piece in zip(self._parts, pieces, strict=True)
        )

    def _resize(self, images: Tensor) -> Tensor:
        """Return images with the model's height, width and number of channels."""
        if images.shape[2:] != self._shape[1:]:
            images = functional.interpolate(images.to(self._mean), self._shape[1:], mode="bilinear", antialias=True)
        return images.expand(-1, *self._shape)

    def _standardise(self, raw: Tensor) -> Tensor:
        if raw.dtype in _TOO_FINE_FOR_FLOAT32:
            return (raw - self._exact_mean) / self._exact_std
        rows_in_cache = _CACHED_VALUES // math.prod(raw.shape[1:])
        is_on_cpu = raw.is_cpu and self._mean.is_cpu
        if not (is_on_cpu and raw.is_contiguous() and 0 < rows_in_cache < len(raw)):
            return raw.to(self._mean, copy=True).sub_(self._mean).div_(self._std)
        inputs = self._mean.new_empty(raw.shape)
        for destination, source in zip(inputs.split(rows_in_cache), raw.split(rows_in_cache), strict=True):
            destination.copy_(source).sub_(self._mean).div_(self._std)
        return inputs


def check_augmentation(config: Config, data: Description, sample: Block) -> None:
    """Refuse a `data.augment` that is wrong, or that does not suit these training examples."""
    if augmentation := choose_augmentation(config.data.augment):
        preprocessor = Preprocessor(data, CPU, torch.float32)
        images = preprocessor.pair_with_masks(preprocessor.send(sample.inputs), preprocessor.targets(sample.labels))
        augmentation.check(images, has_noise=bool(config.partition.feature_noise))


def find_chunk_size(batch_size: int, about: int = _CHUNK_EXAMPLES) -> int:
    """Return how many examples are prepared at once, which is a whole number of batches."""
    return batch_size * max(1, about // batch_size)


def draw_epochs(examples: Examples, seed: int, augment: Augment) -> Iterator[Epoch]:
    """Yield the draws of one epoch after another over the examples, without end."""
    count = len(examples)
    augment_rng = make_generator(seed, "augment") if augment or examples.is_random else None
    for order in _draw_orders(seed, count):
        augmentations = draw_augmentations(examples, count, augment_rng, augment) if augment_rng else None
        yield Epoch(order, augmentations)


def _draw_orders(seed: int, count: int) -> Iterator[np.ndarray]:
    """Yield one random order of so many examples after another."""
    is_remembered = count <= _LONGEST_REMEMBERED_ORDER
    if is_remembered:
        yield _draw_first_order(seed, count).astype(np.int64)
    rng = make_generator(seed, "order")
    if is_remembered:
        rng.permutation(count)
    while True:
        yield rng.permutation(count)


@lru_cache(maxsize=8192)
def _draw_first_order(seed: int, count: int) -> np.ndarray:
    return make_generator(seed, "order").permutation(count).astype(np.int16)


def _make_text_batch(examples: Examples, indices: np.ndarray, data: Description, device: torch.device) -> Batch:
    """Return a batch as wide as its longest sentence, with a target for each token that has one."""
    block = examples.take(indices)
    inputs, targets = split_token_rows(block.inputs, data, device)
    return Batch(inputs, targets, torch.from_numpy(indices).to(device), tokens=int(block.labels.sum()))
