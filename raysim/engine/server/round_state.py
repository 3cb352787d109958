"""What the coordinator holds for a whole run, and for the round in progress."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from raysim.core.environment import CPU, seed_globals
from raysim.core.errors import error_context
from raysim.core.randomness import derive_seed
from raysim.core.weights import Weights
from raysim.data.clients.layout import LayoutIndex
from raysim.engine.experiment import Experiment
from raysim.engine.work.messages import ModelVersion
from raysim.engine.work.pool import WorkerPool
from raysim.engine.work.results import MetricKey
from raysim.runs.journal import Journal


@dataclass(frozen=True)
class RunServices:
    """What every round works with."""

    experiment: Experiment
    clients: LayoutIndex
    """Where each client's training examples are."""
    pool: WorkerPool
    journal: Journal

    @cached_property
    def is_foreseeable(self) -> bool:
        """Whether the config lets a round's stale clients be known, and trained, before the round."""
        experiment = self.experiment
        has_exact_costs = experiment.costs is not None and experiment.costs.is_exact
        return experiment.parts.schedule.is_foreseeable and has_exact_costs and not experiment.algorithm.has_own_round()

    def seed_globals(self, round_number: int, *purpose: Any) -> None:
        """Seed the coordinator's global random generators, so that a part which draws from them is repeatable."""
        seed_globals(derive_seed(self.experiment.config.seed, "globals", round_number, *purpose), CPU)

    @contextmanager
    def running_hook(self, round_number: int, *purpose: Any) -> Iterator[None]:
        """Run a part's hook with seeded generators, and report an exception with its round."""
        with error_context(f"in round {round_number}, on the server"):
            self.seed_globals(round_number, *purpose)
            yield


@dataclass
class RoundState:
    """A round in progress. It is thrown away if the round has to be repeated."""

    number: int
    weights: Weights
    """The run's model at the start of the round."""
    versions: dict[int, ModelVersion]
    """The newest model and those that the schedule has kept, each under the number of rounds that made it."""
    stage_messages: dict[str, Any]
    part_states: dict[str, Any]
    """The state of the schedule, the stages and the aggregation rule, by name."""
    diagnose: bool = False
    """Whether to measure how alike the clients' deltas are."""
    previous_aggregate: Tensor | None = None
    aggregate: Tensor | None = None
    """The mean delta, where the diagnostics compare it with the next round's."""
    metrics: dict[MetricKey, Any] = field(default_factory=dict)
    notices: set[str] = field(default_factory=set)

    @property
    def newest_version(self) -> int:
        return self.number - 1

    def set_part_state(self, name: str, state: Any) -> None:
        """Store a part's new state. None keeps the one that it has."""
        if state is not None:
            self.part_states[name] = state

    def report(self, owner: str, metrics: Mapping[str, Any]) -> None:
        self.metrics |= {(owner, name): value for name, value in metrics.items()}


def repetition_key(earlier_calls: int) -> tuple[int, ...]:
    """Return what a seed's key gains in a round's later calls. The first call's draws are those of a plain round."""
    return (earlier_calls,) if earlier_calls else ()
