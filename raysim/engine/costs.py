"""What a visit costs a client. The simulated clock needs that before the round, to decide who arrives in time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from raysim.algorithms.base import Algorithm
from raysim.core.timing import Cost
from raysim.systems.schedule import Visit
from raysim.training.compute_cost import ComputeCost
from raysim.training.workload import Workload


@dataclass(frozen=True)
class Costs:
    """A forecast of any visit's cost, from the dry run."""

    compute: ComputeCost
    bytes_up: int
    is_exact: bool
    """Whether the method promises that every visit is like the dry run's. Otherwise the clock measures each."""

    def forecast(
        self, algorithm: Algorithm, workload: Workload, round_number: int, client: int, size: int, bytes_down: int
    ) -> Cost:
        """Return the cost for a client of `size` examples, without the stages' overhead."""
        bytes_down, bytes_up = algorithm.traffic(client, size) or (bytes_down, self.bytes_up)
        return Cost(bytes_down, self.compute.examples(workload, round_number, client, size), bytes_up)


class RoundCosts:
    """The costs of one round's visits: as measured where they have been, and as forecast otherwise."""

    def __init__(
        self,
        forecast: Callable[[int], Cost],
        run_visits: Callable[[Sequence[Visit]], Mapping[int, list[Cost]]] | None,
    ) -> None:
        """`run_visits` makes visits whose results are thrown away. It is None where the forecast is exact."""
        self._forecast = forecast
        self._run_visits = run_visits
        self._costs_by_call: dict[int, list[Cost]] = {}

    def total(self, client: int) -> Cost:
        """Return a client's cost over all the round's calls."""
        costs = self._costs_of(client)
        return Cost(
            bytes_down=sum(cost.bytes_down for cost in costs),
            examples=sum(cost.examples for cost in costs),
            bytes_up=sum(cost.bytes_up for cost in costs),
        )

    def measure(self, visits: Sequence[Visit]) -> dict[int, list[Cost]]:
        """Return each of these clients' costs, with one for each of the round's calls."""
        if self._run_visits and visits:
            self._costs_by_call |= self._run_visits(visits)
        return {visit.client: self._costs_of(visit.client) for visit in visits}

    def _costs_of(self, client: int) -> list[Cost]:
        if client not in self._costs_by_call:
            self._costs_by_call[client] = [self._forecast(client)]
        return self._costs_by_call[client]
