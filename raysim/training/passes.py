"""Counting the examples that a client or the server processes, for the simulated clock."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from raysim.core.trees import tree_leaves
from raysim.models.stand_ins import find_backend
from raysim.training.batches import Batch
from raysim.training.directions import Direction, LocalStep
from raysim.training.steps import Loss


class ForwardCounter:
    """Counts the examples that go through a module, whether it is called whole or layer by layer."""

    def __init__(self, module: nn.Module) -> None:
        self._examples_by_layer: Counter[str] = Counter()
        self.is_paused = False
        self._depth = 0
        self._hooks: list[RemovableHandle] = []
        backend = find_backend(module)
        self._watchers = backend.watchers if backend else []
        self._watchers.append(self)
        if not backend:
            self.watch(module)

    def watch(self, module: nn.Module) -> None:
        """Put hooks on a real module."""
        for name, layer in module.named_modules():
            self._watch_layer(name, layer)

    def count_call(self, examples: int) -> None:
        """Count a call that a compiled network has answered in the module's place."""
        if not self.is_paused:
            self._examples_by_layer[""] += examples

    @property
    def examples(self) -> int:
        """The count. Layers that are called one after another, as an extractor and a classifier are, make one pass."""
        through_layers = [count for name, count in self._examples_by_layer.items() if name]
        return self._examples_by_layer[""] + max(through_layers, default=0)

    def __enter__(self) -> "ForwardCounter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._watchers.remove(self)
        for hook in self._hooks:
            hook.remove()

    def _watch_layer(self, name: str, layer: nn.Module) -> None:
        # These are functions and not methods, so that a deep copy of the module reports to this counter too.
        def enter_layer(layer: nn.Module, args: Any, kwargs: Any) -> None:
            if not (self._depth or self.is_paused):
                inputs = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim)
                self._examples_by_layer[name] += len(next(inputs, ()))
            self._depth += 1

        def leave_layer(layer: nn.Module, args: Any, outputs: Any) -> None:
            self._depth -= 1

        # TorchScript modules run these hooks, but refuse to register them by their own methods.
        self._hooks.append(nn.Module.register_forward_pre_hook(layer, enter_layer, with_kwargs=True))
        self._hooks.append(nn.Module.register_forward_hook(layer, leave_layer, always_call=True))


class PassCounter:
    """Counts the examples of one client's round, once for each pass that they take part in."""

    def __init__(self, watches_modules: bool) -> None:
        """Start at zero. Hooks slow a module down, so `watches_modules` is on only where a clock reads the count."""
        self._watches_modules = watches_modules
        self._requested = 0
        self._drawn = 0
        self._forwarded_in_losses = 0
        self._modules: list[ForwardCounter] = []
        self.shared_model: ForwardCounter | None = None
        """Another counter, on a model that raysim may use for the passes that this one counts."""

    @property
    def examples(self) -> int:
        """The count. A batch that the method draws and puts through a module counts once."""
        forwarded = self._forwarded_in_losses + sum(counter.examples for counter in self._modules)
        return self._requested + max(self._drawn, forwarded)

    @property
    def has_drawn(self) -> bool:
        """Whether the method has drawn batches for a pass of its own."""
        return self._drawn > 0

    @contextmanager
    def counting_pass(self, examples: int) -> Iterator[None]:
        """Count a pass that raysim makes in this block, on the method's behalf."""
        self._requested += examples
        if self.shared_model:
            self.shared_model.is_paused = True
        try:
            yield
        finally:
            if self.shared_model:
                self.shared_model.is_paused = False

    def count_batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Count batches as they are drawn, since they may go through a network that raysim does not know."""
        for batch in batches:
            self._drawn += len(batch)
            yield batch

    def watch_module(self, module: nn.Module) -> None:
        """Count the examples that go through a module of the method's own from now on."""
        if self._watches_modules:
            self._modules.append(ForwardCounter(module))

    def watch_loss(self, loss: Loss) -> Loss:
        """Return a loss that counts its forward passes beyond the step's own."""
        if not self._watches_modules:
            return loss

        def counting_loss(module: nn.Module, batch: Batch) -> Tensor:
            with ForwardCounter(module) as counter:
                value = loss(module, batch)
            self._forwarded_in_losses += max(0, counter.examples - len(batch))
            return value

        return counting_loss

    def watch_direction(self, direction: Direction) -> Direction:
        """Return a direction that counts the examples of every gradient that it takes."""

        def counting_direction(step: LocalStep) -> Tensor:
            vector = direction(step)
            self._requested += step.examples_seen
            return vector

        return counting_direction
