"""What the simulated clock knows of a round before it has timed it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Cost(NamedTuple):
    """What a client's local training, or one phase of it, takes of its device."""

    bytes_down: int
    examples: float
    """Each example counts once for every pass that it takes part in."""
    bytes_up: int

    def plus_bytes(self, down: int, up: int) -> "Cost":
        """Return this cost with further traffic."""
        return Cost(self.bytes_down + down, self.examples, self.bytes_up + up)


@dataclass(frozen=True)
class RoundTiming:
    """What `Algorithm.time_round` works from."""

    round: int
    costs: Mapping[int, Sequence[Cost]]
    """The cost of each selected client in each of the round's calls. Under `fixed_work`, only that of the first."""
    seconds: Callable[[int, Cost], float]
    """Returns how long a client's device takes for a cost."""
