"""What a method may decide in a schedule's place."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from raysim.config.base import Settings
from raysim.core.timing import RoundTiming
from raysim.core.weights import Weights
from raysim.data.description import Federation
from raysim.systems.schedule import Outlook, Plan, Schedule

ChooseCohort = Callable[[int, Weights], Iterable[int]]
TimeRound = Callable[[RoundTiming], Mapping[int, float]]


@dataclass(frozen=True)
class MethodHooks:
    """Those of an `Algorithm`'s hooks that a schedule reads. None stands for one that the method does not override."""

    server_trains: bool = False
    choose_cohort: ChooseCohort | None = None
    time_round: TimeRound | None = None


class MethodsChoice(Schedule):
    """The clients that the method names, as far as they are free."""

    def __init__(self, choose_cohort: ChooseCohort, federation: Federation) -> None:
        super().__init__(Settings(), federation)
        self._choose_cohort = choose_cohort

    def plan(self, outlook: Outlook, state: None) -> tuple[Plan, None]:
        clients = self._choose_cohort(outlook.round, outlook.versions[outlook.round - 1])
        return Plan.of(filter(outlook.population.is_free, clients)), None
