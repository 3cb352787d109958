"""The interface of a schedule, which selects the clients. Version v of the model is the one after v rounds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from raysim.config.effects import INEXACT_MEAN, Declaration, Effect
from raysim.config.pluggable import DeclaresEffects
from raysim.core.errors import ConfigError
from raysim.core.randomness import make_generator
from raysim.core.timing import Cost
from raysim.core.weights import Weights
from raysim.data.description import Federation
from raysim.systems.population import Population

_SAME_ROUND = "{} needs its whole cohort to answer and train in the same round."
REFUSED_BY_STALE_UPDATES = {
    Effect.NEEDS_EXACT_MEAN: INEXACT_MEAN,
    Effect.GATHERS: _SAME_ROUND,
    Effect.CUSTOM_CALLS: _SAME_ROUND,
    Effect.DESTINATIONS: _SAME_ROUND,
}


@dataclass(frozen=True)
class Visit:
    """One client's training, whose update arrives in this round."""

    client: int
    version: int | None = None
    """The version of the model that it starts from: the newest, or one that the last plan kept."""
    discount: float = 1.0
    """The factor on its delta."""


class TimelineEntry(NamedTuple):
    """A visit on the simulated clock, with its times in seconds."""

    client: int
    start: float
    end: float
    outcome: str
    """One of `arrived`, `late` and `dropped`."""


@dataclass(frozen=True)
class Plan:
    """Whose updates arrive in a round."""

    visits: Sequence[Visit]
    """A client that is named again trains again, from the state that its earlier visit left."""
    keep: Collection[int] = ()
    """The versions that later rounds will start from."""
    lost: Sequence[int] = ()
    """Clients that get the model and never report. They cost their download, and do not train."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    polled: Sequence[int] = ()
    """Clients that got the model to report a loss. Those that do not go on to train cost their download."""
    timeline: Sequence[TimelineEntry] = ()
    statistics_share: float = 1.0
    """How far the server's running statistics move to the aggregate's."""
    asked: int | None = None
    """The number of clients that were to report. None stands for the visits and the lost clients."""
    is_cut_off: bool = False
    """The simulated time ran out before the server's step."""

    @classmethod
    def of(cls, clients: Iterable[int]) -> "Plan":
        """Return the plan in which each of these clients trains once, from the newest model."""
        return cls([Visit(client) for client in sorted(clients)])

    def list_idle_downloads(self) -> list[int]:
        """For raysim: return the clients that download the model and send no update."""
        if self.asked is not None:
            # Under asynchrony, a client that is polled now and trains in a later round downloads twice.
            return [*self.lost, *self.polled]
        counted = {*(visit.client for visit in self.visits), *self.lost}
        return [*self.lost, *(client for client in self.polled if client not in counted)]

    def declare(self, schedule_name: str, newest_version: int) -> Declaration:
        """For raysim: return what this plan does and refuses, since a user's schedule may declare nothing."""
        effects = {}
        refuses: dict[Effect, str] = {}
        if any(visit.version != newest_version for visit in self.visits):
            refuses |= REFUSED_BY_STALE_UPDATES
        if len({visit.client for visit in self.visits}) < len(self.visits):
            effects[Effect.REPEATED_CLIENTS] = schedule_name
        return Declaration(schedule_name, effects, refuses)


@dataclass(frozen=True)
class Outlook:
    """What a schedule can know. None of it depends on real time or on the workers."""

    round: int
    versions: Mapping[int, Weights]
    """The newest model and those that were kept, by version. Each has only the part that is sent."""
    bytes_down: int
    """The size of one client's download."""
    bytes_up: int
    """The size of one update, after the stages."""
    sizes: Callable[[list[int]], list[int]]
    """Returns the number of examples of each of these clients."""
    work: Callable[[int], int]
    """Returns the number of examples that a client steps through in one call of `train`."""
    losses: Callable[[list[int]], list[float]]
    """Evaluates the newest model on these clients' training data."""
    example_losses: Callable[[list[int]], list[np.ndarray]]
    """Evaluates it likewise, and returns the loss of each example."""
    cost: Callable[[int], Cost]
    """Returns a client's bytes down, examples processed and bytes up: a forecast, until its visit is measured."""
    measure: Callable[[Sequence[Visit]], Mapping[int, list[Cost]]]
    """For raysim's clock: by client, the cost of each phase of its last visit among these. It may have to run them."""
    population: Population
    """Says who is free, and draws among those."""
    wanted: int
    """How many clients to name: the cohort, or more under over-selection, or the free slots under asynchrony."""
    turn: int
    """Counts the times that clients have been chosen. Only under asynchrony is that not the round."""
    seconds: Callable[[int], float] = lambda client: 0.0
    """Returns the simulated time of a client's visit, according to `cost`."""


class Schedule(DeclaresEffects, ABC):
    """Client selection: who trains in each round, and from which version of the model.

    It keeps nothing on `self`. State goes into a hook and comes out of it, and None keeps the state that went in.
    """

    _interface = "Schedule"

    def __init__(self, settings: Any, federation: Federation) -> None:
        self.settings = settings
        self.federation = federation

    @classmethod
    def effects(cls, settings: Any) -> set[Effect]:
        """Return what it does that another part may have to refuse."""
        return super().effects(settings) | {Effect.CHOSEN_COHORT, Effect.UNEVEN_TURNS}

    @classmethod
    def refuses(cls, settings: Any) -> dict[Effect, str]:
        """Return the effects that it cannot work with, each with the reason. `{}` there stands for the other part."""
        return {Effect.NO_CLIENTS: "{} has no clients to choose from."}

    @property
    def selection(self) -> "Schedule":
        """The schedule that chooses the clients: this one, unless it is a clock around another."""
        return self

    @property
    def name(self) -> str:
        """The name by which messages refer to the schedule."""
        return type(self.selection).__name__

    @property
    def is_foreseeable(self) -> bool:
        """For raysim: whether it has stale clients, and its plans depend on nothing that training brings."""
        return False

    def generator(self, outlook: Outlook) -> np.random.Generator:
        """Return a random generator that depends only on the seed and the turn."""
        return make_generator(self.federation.seed, "selection", outlook.turn)

    def init(self) -> Any:
        """Return the schedule's state before round 1."""
        return None

    @abstractmethod
    def plan(self, outlook: Outlook, state: Any) -> tuple[Plan, Any]:
        """Return whose updates arrive in this round, and the new state."""

    def close(self, outlook: Outlook, delta: Tensor, losses: Mapping[int, float], state: Any) -> tuple[Tensor, Any]:
        """Receive each client's training loss. Return the aggregate delta for the server's step, and the new state."""
        return delta, state

    def charge_server(self, plan: Plan, examples: int, state: Any) -> tuple[Plan, Any]:
        """For raysim's clock: return the plan as it ends, once the server's step has processed so many examples."""
        return plan, state

    def checked_close(
        self, outlook: Outlook, delta: Tensor, losses: Mapping[int, float], state: Any
    ) -> tuple[Tensor, Any]:
        """For raysim: call `close` and check its result, since a delta of another shape would be broadcast silently."""
        result = self.close(outlook, delta, losses, state)
        if not _is_pair_of(result, Tensor) or result[0].shape != delta.shape or result[0].dtype != delta.dtype:
            raise ConfigError(f"{self.name}.close must return a delta like the one that it gets, and a state.")
        return result

    def checked_plan(self, outlook: Outlook, state: Any) -> tuple[Plan, Any]:
        """For raysim: call `plan` and check its result. Each visit of the returned plan names its version."""
        result = self.plan(outlook, state)
        if not (_is_pair_of(result, Plan) and all(isinstance(visit, Visit) for visit in result[0].visits)):
            raise ConfigError(f"{self.name}.plan must return raysim.Plan([raysim.Visit(client), ...]) and a state.")
        plan, state = result
        _check_clients(plan, self.federation.clients, self.name)
        _check_clients_have_examples(plan, outlook, self.name)
        visits = [_fill_in_version(visit, outlook.round - 1) for visit in plan.visits]
        _check_versions({visit.version for visit in visits} | set(plan.keep), outlook, self.name)
        return replace(plan, visits=visits, keep=sorted(set(map(int, plan.keep)))), state


def _is_pair_of(result: object, first_type: type) -> bool:
    """Return whether a hook's result is a value of that type followed by a state."""
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], first_type)


def _fill_in_version(visit: Visit, newest_version: int) -> Visit:
    version = newest_version if visit.version is None else int(visit.version)
    return Visit(int(visit.client), version, visit.discount)


def _check_clients(plan: Plan, population: int, schedule_name: str) -> None:
    for client in (*(visit.client for visit in plan.visits), *plan.lost, *plan.polled):
        if not (isinstance(client, int | np.integer) and 0 <= int(client) < population):
            raise ConfigError(
                f"{schedule_name}.plan names client {client!r}, and the clients are 0 to {population - 1}."
            )


def _check_clients_have_examples(plan: Plan, outlook: Outlook, schedule_name: str) -> None:
    if outlook.population.free_filter is None:
        return
    clients = [visit.client for visit in plan.visits]
    for client, size in zip(clients, outlook.sizes(clients), strict=True):
        if not size:
            raise ConfigError(
                f"{schedule_name}.plan names client {client}, which has no examples in round {outlook.round}. "
                "See outlook.population."
            )


def _check_versions(versions: set[int | None], outlook: Outlook, schedule_name: str) -> None:
    missing = versions - outlook.versions.keys()
    if missing:
        raise ConfigError(
            f"{schedule_name}.plan names version {missing.pop()} in round {outlook.round}, which has "
            f"{sorted(outlook.versions)}. Each plan must keep those that are still to be used."
        )
