"""What raysim changes in the layers of a worker's model: seeded dropout, and BatchNorm on a single value."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raysim.core.randomness import derive_seed
from raysim.models.freezing import FROZEN_MARK

MaskKey = tuple[int, int]
"""A dropout layer's position among the model's, and the number of its call within a step."""


class DropoutMasks:
    """Draws each `nn.Dropout` mask from a seed of the client, the step and the layer, whatever else the model draws."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._generator = torch.Generator(device)
        self._seeds: Sequence[tuple[int, int]] = [(0, 0)]
        """A client's seed and its step, for each row under `vmap`."""
        self.is_replaying = False
        """Whether a compiled network's earlier calls are being repeated, which may happen in a backward pass."""
        self._calls: Counter[int] = Counter()
        self._vmap_state: tuple[Tensor, dict[MaskKey, Tensor]] | None = None
        dropouts = [layer for layer in model.modules() if type(layer) is nn.Dropout]
        for position, layer in enumerate(dropouts):
            if "forward" not in vars(layer):
                layer.forward = partial(self._forward, layer, position)  # type: ignore[method-assign]

    def begin_step(self, seeds: Sequence[int], step: int) -> None:
        """Say whose step comes next. There is one seed or, under `vmap`, one for each client."""
        self._seeds = [(seed, step) for seed in seeds]
        self._calls.clear()

    def begin_examples(self, seed: int, steps: Sequence[int]) -> None:
        """Say that `vmap` takes one client's examples next, and that each gets the masks of a step of its own."""
        self._seeds = [(seed, step) for step in steps]
        self._calls.clear()

    @contextmanager
    def under_vmap(self, client: Tensor, draws: dict[MaskKey, Tensor]) -> Iterator[None]:
        """Give each client its own masks in this block.

        `client` is the batched index into the seeds. `draws` keeps the uniform numbers, with a row for each client.
        """
        self._vmap_state = (client, draws)
        try:
            yield
        finally:
            self._vmap_state = None

    def redraw(self, draws: dict[MaskKey, Tensor]) -> None:
        """Overwrite the numbers of an earlier step with those of the present one."""
        for key, rows in draws.items():
            for seed, row in zip(self._seeds, rows, strict=True):
                row.uniform_(generator=self._seed_generator(seed, key))

    def _forward(self, layer: nn.Dropout, position: int, values: Tensor) -> Tensor:
        if not layer.training or layer.p == 0:
            return values
        if may_be_recomputed() and not self.is_replaying:
            return nn.Dropout.forward(layer, values)
        self._calls[position] += 1  # A layer that is used twice in a step gets two masks.
        key = (position, self._calls[position])
        scale = 1 / (1 - layer.p) if layer.p < 1 else 0
        if self._vmap_state is None:
            uniform = self._draw_uniform(self._seeds[0], key, values.shape)
            return values * uniform.ge_(layer.p).to(values.dtype).mul_(scale)
        client, draws = self._vmap_state
        if key not in draws:
            draws[key] = torch.stack([self._draw_uniform(seed, key, values.shape) for seed in self._seeds])
        masks = draws[key].ge(layer.p).to(values.dtype).mul_(scale)
        return values * masks[client[None]][0]  # Under `vmap`, older PyTorch cannot index by a scalar.

    def _draw_uniform(self, seed: tuple[int, int], key: MaskKey, shape: torch.Size) -> Tensor:
        return torch.rand(shape, generator=self._seed_generator(seed, key), device=self._generator.device)

    def _seed_generator(self, seed: tuple[int, int], key: MaskKey) -> torch.Generator:
        client_seed, step = seed
        return self._generator.manual_seed(derive_seed(client_seed, "dropout", step, *key))


def may_be_recomputed() -> bool:
    """Return whether activation checkpointing may be on. It repeats a mask only by rewinding the global generator."""
    is_in_autograd_function = not torch._C._is_fwd_grad_enabled()
    is_in_backward = torch._C._current_graph_task_id() != -1
    has_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return is_in_autograd_function or is_in_backward or has_saved_tensor_hooks


def set_mode(model: nn.Module, trains: bool) -> None:
    """Switch the mode by the very calls that a run makes, since a model may override either."""
    if trains:
        model.train()
    else:
        model.eval()


def guard_batch_norm(model: nn.Module, masked_layers: Container[nn.Module] = ()) -> None:
    """Make norm layers use their running statistics where they are frozen, or get a single value for each channel.

    A single value has no variance. A layer is frozen too for as long as it is in `masked_layers`.
    """
    for layer in model.modules():
        has_statistics = isinstance(layer, _BatchNorm) or getattr(layer, "track_running_stats", False)
        if has_statistics or getattr(layer, FROZEN_MARK, False):
            layer.forward = partial(_run_guarded_norm, layer, layer.forward, masked_layers)


def _run_guarded_norm(
    layer: Any, forward: Callable[..., Any], masked_layers: Container[nn.Module], /, *args: Any, **kwargs: Any
) -> Any:
    inputs = args[0] if args else next(iter(kwargs.values()), None)
    has_single_value = isinstance(inputs, Tensor) and inputs.numel() <= getattr(layer, "num_features", 0)
    was_training = layer.training
    is_frozen = getattr(layer, FROZEN_MARK, False) or layer in masked_layers
    layer.training = was_training and not has_single_value and not is_frozen
    try:
        return forward(*args, **kwargs)
    finally:
        layer.training = was_training
