"""One model that stays on its device and is reset in place for each client."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from raysim.core.errors import ConfigError
from raysim.core.parts import Part
from raysim.core.weights import Weights
from raysim.models.state.shared import SharedState
from raysim.training.batches import Batch
from raysim.training.buffers import as_real
from raysim.training.delta_views import DeltaViews
from raysim.training.flat_model import FlatModel
from raysim.training.layers import DropoutMasks, guard_batch_norm
from raysim.training.module_state import ModuleStateGuard
from raysim.training.operators.fast_layers import DeferredGradient, FastLayers, MemoryFormats


@dataclass(frozen=True)
class Gradients:
    """The result of a backward pass."""

    dense: list[Tensor | None]
    """One for each parameter. It is None where the loss does not reach it, or all of its gradient is deferred."""
    deferred: list[DeferredGradient]
    """Gradients that are still two factors, whose product can be added straight into the weights."""


class WorkerModel(FlatModel):
    """A module that trains one client after another. Loading weights removes every trace of the last client."""

    def __init__(
        self,
        module: nn.Module,
        device: torch.device,
        layout: MemoryFormats | None = None,
        micro_batch: int | None = None,
    ) -> None:
        """Take the module over. With a `layout`, it gets the faster layers of the `kernels` path."""
        super().__init__(module, device)
        self.shared_state = SharedState(module)
        self.state_guard = ModuleStateGuard(module)
        self.dropout = DropoutMasks(module, device)
        self._frozen_norm_layers: list[nn.Module] = []
        guard_batch_norm(module, self._frozen_norm_layers)
        self.delta_views = DeltaViews()
        """The results that still point into `flat`."""
        self._kernels = FastLayers(module, layout) if layout else None
        self._micro_batch = micro_batch

    def load(self, weights: Weights) -> None:
        self.delta_views.copy_on_write()
        self.state_guard.restore()
        super().load(weights)

    def read(self, copy: bool = True) -> Weights:
        self.state_guard.check()
        return super().read(copy)

    def begin_training(self) -> None:
        """Switch to train mode, except for the norm layers that `masked` has frozen."""
        self.module.train()
        for layer in self._frozen_norm_layers:
            layer.training = False

    @contextmanager
    def masked(self, mask: Part | None) -> Iterator[None]:
        """Train only `mask` in this block. The rest takes no gradient, and its norm layers stay in eval mode."""
        if mask:
            self._frozen_norm_layers[:] = self._find_norm_layers_outside(mask)
            for parameter, slot in zip(self.parameters, self.slots, strict=False):  # The parameters' slots come first.
                parameter.requires_grad_(slot.name in mask.names)
        try:
            yield
        finally:
            self._frozen_norm_layers.clear()
            for parameter in self.parameters:  # A loss, too, may have frozen some.
                if not parameter.requires_grad:
                    parameter.requires_grad_(True)

    def gradients(self, compute_loss: Callable[[], Tensor], defer: bool = False) -> Gradients:
        """Return the gradients of a loss. `defer` allows deferred ones, if the loss does not itself differentiate."""
        self.clear_gradients()
        with self._deferring(defer) as deferred:
            loss = compute_loss()
        if deferred:
            raise ConfigError("client.train: this loss differentiates the model, so it cannot be forward_only.")
        loss.backward()
        return Gradients(self.collect_gradients().dense, deferred)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def collect_gradients(self) -> Gradients:
        """Return what backward passes have left in the parameters' `grad`."""
        self.gather()
        dense = [None if parameter.grad is None else parameter.grad.to_dense() for parameter in self.parameters]
        return Gradients(dense, [])

    def differentiate_batch(
        self, loss: Callable[[nn.Module, Batch], Tensor], batch: Batch, defer: bool
    ) -> tuple[Tensor, Gradients]:
        """Return the batch's loss and its gradients, which are summed over micro-batches if it is larger than one."""
        losses: list[Tensor] = []

        def compute_share_of_loss(piece: Batch) -> Tensor:
            value = loss(self.module, piece)
            if piece is not batch:
                value = value * (piece.weight / batch.weight)
            losses.append(value.detach())
            return value

        size = self._micro_batch
        if not size or len(batch) <= size:
            gradients = self.gradients(partial(compute_share_of_loss, batch), defer)
            return losses[0], gradients
        gradients = self.gradients(partial(compute_share_of_loss, batch.rows(0, size)))
        for start in range(size, len(batch), size):
            compute_share_of_loss(batch.rows(start, start + size)).backward()
            gradients = self.collect_gradients()
        return sum(losses[1:], losses[0]), gradients

    @torch.no_grad()
    def apply_sgd_step(self, gradients: Gradients, lr: float) -> None:
        """Take a step of bare SGD, without making a flat gradient."""
        pairs = zip(self.parameters, gradients.dense, strict=True)
        parameters: list[Tensor] = [parameter for parameter, gradient in pairs if gradient is not None]
        if parameters:
            dense = [gradient for gradient in gradients.dense if gradient is not None]
            torch._foreach_add_(parameters, dense, alpha=-lr)
        for product in gradients.deferred:
            product.add_to(product.weight, -lr)
        gradients.deferred.clear()  # They hold activations, which the next step's would otherwise add to.

    @torch.no_grad()
    def flatten(self, gradients: Gradients) -> Tensor:
        """Return the gradients as one vector, which the next call overwrites."""
        views = self._gradient_views
        for view, gradient in zip(views.values(), gradients.dense, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(as_real(gradient))
        for product in gradients.deferred:
            product.add_to(views[id(product.weight)], 1)
        gradients.deferred.clear()
        return self._flat_gradient

    def find_unreached(self, gradients: Gradients) -> set[int]:
        """Return the positions of the parameters that train, but that the loss does not depend on."""
        deferred_ids = {id(product.weight) for product in gradients.deferred}
        return {
            position
            for position, (parameter, dense) in enumerate(zip(self.parameters, gradients.dense, strict=True))
            if dense is None and parameter.requires_grad and id(parameter) not in deferred_ids
        }

    @cached_property
    def _flat_gradient(self) -> Tensor:
        return torch.empty_like(self.flat)

    @cached_property
    def _gradient_views(self) -> dict[int, Tensor]:
        """Each parameter's piece of the flat gradient, by the parameter's id."""
        return dict(zip(map(id, self.parameters), self.split(self._flat_gradient), strict=True))

    def _find_norm_layers_outside(self, mask: Part) -> list[nn.Module]:
        layers = dict(self.module.named_modules())
        statistics = [slot.name for slot in self.slots if slot.vector == "statistics" and slot.name not in mask.names]
        owners = [layers[name.rpartition(".")[0]] for name in statistics]
        return [layer for layer in owners if hasattr(layer, "track_running_stats")]

    @contextmanager
    def _deferring(self, defer: bool) -> Iterator[list[DeferredGradient]]:
        """Yield the list that the backward pass of what runs in this block will fill."""
        deferred: list[DeferredGradient] = []
        if self._kernels and defer:
            self._kernels.deferred = deferred
        try:
            yield deferred
        finally:
            if self._kernels:
                self._kernels.deferred = None
