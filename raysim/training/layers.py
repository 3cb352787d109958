"""What raysim changes in a resident model's layers: seeded dropout, and BatchNorm on a single value."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raysim.models.freezing import FROZEN_MARK
from raysim.randomness import derive_seed


class DropoutMasks:
    """Draws each `nn.Dropout` mask from (client, step, layer), whatever else the model draws."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._generator = torch.Generator(device)
        self._step: tuple[int, int] = (0, 0)
        self._calls: Counter[int] = Counter()
        for position, layer in enumerate(m for m in model.modules() if type(m) is nn.Dropout):
            layer.forward = partial(self._forward, layer, position)  # type: ignore[method-assign]

    def begin_step(self, seed: int, step: int) -> None:
        self._step = (seed, step)
        self._calls.clear()

    def _forward(self, layer: nn.Dropout, position: int, values: Tensor) -> Tensor:
        if not layer.training or layer.p == 0:
            return values
        self._calls[position] += 1  # a layer that is used twice in a step gets two masks
        seed, step = self._step
        self._generator.manual_seed(derive_seed(seed, "dropout", step, position, self._calls[position]))
        kept = torch.rand(values.shape, generator=self._generator, device=values.device).ge_(layer.p)
        return values * kept.to(values.dtype).mul_(1 / (1 - layer.p) if layer.p < 1 else 0)


def guard_batch_norm(model: nn.Module) -> None:
    """A frozen layer uses its running statistics. So does a batch with one value per channel, which has no variance."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) or hasattr(layer, FROZEN_MARK):
            layer.forward = partial(_batch_norm_forward, layer)


def _batch_norm_forward(layer: Any, values: Tensor) -> Tensor:
    was_training = layer.training
    layer.training = was_training and values.numel() > layer.num_features and not hasattr(layer, FROZEN_MARK)
    try:
        normalised: Tensor = type(layer).forward(layer, values)
        return normalised
    finally:
        layer.training = was_training
