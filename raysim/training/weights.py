"""A model's changing values as three flat vectors."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Weights:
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
        return replace(self, parameters=parameters)
