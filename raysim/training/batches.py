"""Minibatches on the device: shuffled, augmented and normalised."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raysim.data.blocks import Examples
from raysim.data.description import Description
from raysim.randomness import generator

PADDING = 4
# Small batches are prepared together, since the cost of each call outweighs the arithmetic.
_PREPARED_AT_ONCE = 256


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    targets: Tensor
    indices: Tensor
    """Each example's place in the client's data, which stays the same from round to round."""

    def __len__(self) -> int:
        return self.inputs.shape[0]


class Preprocessor:
    """From stored pixels or vectors to a model's inputs."""

    def __init__(self, data: Description, device: torch.device, dtype: torch.dtype) -> None:
        shape = (-1, 1, 1) if data.is_image else (-1,)
        self._mean, self._std = (
            (torch.tensor(values, dtype=torch.float64) * data.scale).to(device, dtype).view(shape)
            for values in (data.mean, data.std)
        )

    def normalize(self, raw: Tensor) -> Tensor:
        return raw.to(self._mean, copy=True).sub_(self._mean).div_(self._std)

    def batches(
        self, examples: Examples, order: np.ndarray, size: int, moves: np.ndarray | None = None
    ) -> Iterator[Batch]:
        device = self._mean.device
        step = size * max(1, _PREPARED_AT_ONCE // size)
        for start in range(0, len(order), step):
            indices = order[start : start + step]
            block = examples.take(indices)
            raw = torch.from_numpy(block.inputs).to(device)
            if moves is not None:
                raw = crop_and_flip(raw, torch.from_numpy(moves[start : start + step]).to(device))
            targets = torch.from_numpy(block.labels).to(device)
            if targets.is_floating_point():
                targets = targets.to(self._mean.dtype)
            inputs, places = self.normalize(raw), torch.from_numpy(indices).to(device)
            for first in range(0, len(indices), size):
                rows = slice(first, first + size)
                # `.data` lets a model change one batch in place without autograd minding the others.
                yield Batch(inputs[rows].data, targets[rows], places[rows])

    def shuffled_epochs(self, examples: Examples, size: int, seed: int, augment: bool) -> Iterator[Batch]:
        """Epoch after epoch without end, each in a new order."""
        orders = generator(seed, "order")
        augmentation = generator(seed, "augment") if augment else None
        while True:
            moves = draw_moves(len(examples), augmentation) if augmentation else None
            yield from self.batches(examples, orders.permutation(len(examples)), size, moves)


def draw_moves(count: int, rng: np.random.Generator) -> np.ndarray:
    """For each image: the top and left of its crop, and whether to flip it."""
    return rng.integers(0, [2 * PADDING + 1, 2 * PADDING + 1, 2], (count, 3))


def crop_and_flip(images: Tensor, moves: Tensor) -> Tensor:
    count, _, height, width = images.shape
    top, left, flip = moves.unbind(dim=1)
    windows = functional.pad(images, [PADDING] * 4).unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(count, device=images.device), :, top, left]
    return torch.where(flip.bool().view(-1, 1, 1, 1), crops.flip(3), crops).contiguous()
