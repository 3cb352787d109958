"""A model's changing values as three flat vectors, and an optimizer's state for them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raysim.core.trees import map_tensors


@dataclass(frozen=True)
class Weights:
    """A model as three flat vectors."""

    parameters: Tensor
    """The trainable parameters, a tied one once."""
    statistics: Tensor
    """The floating-point buffers, such as BatchNorm's running means and variances."""
    counters: Tensor
    """The integer buffers."""

    @property
    def nbytes(self) -> int:
        return self.parameters.nbytes + self.statistics.nbytes + self.counters.nbytes

    def with_parameters(self, parameters: Tensor) -> "Weights":
        """Return weights with these parameters and the same buffers."""
        return Weights(parameters, self.statistics, self.counters)


@dataclass(frozen=True)
class Moments:
    """An optimizer's state: its step count and its moment estimates, which appear at its first step."""

    steps: int = 0
    first: Tensor | None = None
    second: Tensor | None = None
    skipped: tuple[int, ...] | None = None
    """By parameter, the steps in which the loss did not reach it. None where there were none."""
    state_dict: dict[str, Any] | None = None
    """The state of a `torch.optim` class, which has it in place of `first` and `second`."""

    def copy(self) -> "Moments":
        if self.first is None and self.second is None and self.state_dict is None:
            return self
        copied: Moments = map_tensors(Tensor.clone, self)
        return copied


def widen_half_precision(value: Any) -> Any:
    """Return a half-precision tensor as float32, in which sums and the server's state are kept. Others stay."""
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_half else value
