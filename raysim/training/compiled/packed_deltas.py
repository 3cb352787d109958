"""A client's delta that stays packed until something reads it, and the packed sum of a group's deltas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from raysim.core.allocation import allocate_zeros
from raysim.core.deltas import Delta, DeltaSum
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.compiled.program import Call, Program, StepState


@dataclass(eq=False)
class PackedDelta(Delta):
    """The delta `base` minus the trained parameters, which are still in the kernels' layout."""

    network: CompiledNetwork
    base: Tensor
    start: Tensor
    """The flat parameters that training began from. They supply the idle taps if `trained` leaves those out."""
    trained: Tensor

    @property
    def _has_idle_taps(self) -> bool:
        return self.trained.shape[0] == self.network.packing.trained_size

    def parameters(self) -> Tensor:
        """Return the trained parameters as a new flat vector."""
        flat = torch.empty(self.start.shape, dtype=self.trained.dtype)
        if not self._has_idle_taps:
            flat.copy_(self.start)
        return self.network.packing.unpack(self.trained, flat)

    def dense(self) -> Tensor:
        trained = self.parameters()
        return torch.sub(self.base, trained, out=trained)

    def add_to(self, total: DeltaSum, weight: float) -> None:
        # A packed sum would miss a difference in the idle taps.
        if not (self._has_idle_taps or self.start is self.base):
            super().add_to(total, weight)
            return
        size = self.trained.shape[0]
        key = (self.network, size)
        if key not in total.postponed:
            total.postponed[key] = _PackedSum(self.network, size)
        total.postponed[key].include(self, weight)


class _PackedSum:
    """A weighted sum of packed deltas, so that a group of clients is unpacked only once."""

    def __init__(self, network: CompiledNetwork, size: int) -> None:
        self._network = network
        self._total = allocate_zeros(size, network.dtype)
        self._program: Program | None = None
        self._program_addresses = (0, 0)

    def include(self, delta: PackedDelta, weight: float) -> None:
        size = self._total.shape[0]
        base = self._network.pack_cached(delta.base, size)
        addresses = (base.data_ptr(), delta.trained.data_ptr())
        if self._program is None or addresses != self._program_addresses:
            call = Call("add_difference", (self._total, base, delta.trained, size))
            self._program = Program(self._network.library, [call])
            self._program_addresses = addresses
        self._program.run(StepState(gradient_weight=weight))

    def add_to(self, total: Tensor) -> None:
        self._network.packing.unpack(self._total, total, adding=True)
