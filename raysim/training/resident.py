"""One model that stays on its device and is reset in place for each client."""

import torch
from torch import Tensor, nn

from raysim.errors import ConfigError
from raysim.models.freezing import FROZEN_MARK
from raysim.training.environment import CPU
from raysim.training.layers import DropoutMasks, guard_batch_norm
from raysim.training.weights import Weights


class FlatModel:
    """A module whose trainable parameters are views of one vector, `flat`."""

    def __init__(self, module: nn.Module, device: torch.device = CPU) -> None:
        self.module = module.to(device)
        self.device = device
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        if not self.parameters:
            raise ConfigError("model.name: the model has no trainable parameters.")
        if len(dtypes := {p.dtype for p in self.parameters}) > 1:
            raise ConfigError(f"model.name: the trainable parameters mix the types {sorted(map(str, dtypes))}.")
        self.flat = torch.cat([p.detach().reshape(-1) for p in self.parameters])
        for parameter, view in zip(self.parameters, self.split(self.flat), strict=True):
            parameter.data = view
        self._addresses = [p.data_ptr() for p in self.parameters]

        # Buffers are looked up on each use, because a model may assign new tensors to them.
        saved = module.state_dict().keys()
        self._statistics: list[tuple[nn.Module, str]] = []
        self._counters: list[tuple[nn.Module, str]] = []
        self._unsaved: list[tuple[nn.Module, str, Tensor]] = []
        for name, buffer in module.named_buffers():
            path, _, attribute = name.rpartition(".")
            slot = (module.get_submodule(path), attribute)
            if hasattr(slot[0], FROZEN_MARK):
                continue
            if name not in saved:
                self._unsaved.append((*slot, buffer.clone()))
            else:
                (self._statistics if buffer.is_floating_point() else self._counters).append(slot)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of a flat vector, shaped like the parameters."""
        pieces = vector.split([p.numel() for p in self.parameters])
        return [piece.view(p.shape) for piece, p in zip(pieces, self.parameters, strict=True)]

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        self.flat.copy_(weights.parameters)
        for slots, vector in ((self._statistics, weights.statistics), (self._counters, weights.counters)):
            if buffers := [getattr(*slot) for slot in slots]:
                for buffer, piece in zip(buffers, vector.split([b.numel() for b in buffers]), strict=True):
                    buffer.copy_(piece.view(buffer.shape))
        for owner, attribute, initial in self._unsaved:
            setattr(owner, attribute, initial.clone())

    @torch.no_grad()
    def read(self) -> Weights:
        if self._addresses != [p.data_ptr() for p in self.parameters]:
            raise RuntimeError("the model replaced a parameter's .data; change it in place, as with copy_()")
        return Weights(
            self.flat.clone(),
            self._joined(self._statistics, self.flat.dtype),
            self._joined(self._counters, torch.int64),
        )

    def _joined(self, slots: list[tuple[nn.Module, str]], dtype: torch.dtype) -> Tensor:
        start = torch.empty(0, dtype=dtype, device=self.device)
        return torch.cat([start, *(getattr(*slot).reshape(-1) for slot in slots)])


class Resident(FlatModel):
    """A worker's model."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module, device)
        self.dropout = DropoutMasks(module, device)
        guard_batch_norm(module)
        self._gradient: tuple[Tensor, list[Tensor]] | None = None

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """The gradient for each parameter; zeros for one that the loss does not reach."""
        for parameter in self.parameters:
            parameter.grad = None
        loss.backward()
        return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters]

    def flatten(self, gradients: list[Tensor]) -> Tensor:
        """The gradients as one vector, which the next call overwrites."""
        if self._gradient is None:
            vector = torch.empty_like(self.flat)
            self._gradient = (vector, self.split(vector))
        vector, views = self._gradient
        torch._foreach_copy_(views, gradients)
        return vector
