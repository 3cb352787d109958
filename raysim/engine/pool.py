"""How the coordinator gets work done, and the pool that does it in the calling process."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from raysim.engine.worker import Worker
from raysim.training.trees import to_device

Result = TypeVar("Result", covariant=True)


class Job(Protocol[Result]):
    """A pure function of its fields and `shared`, so that it is always safe to run again."""

    def run(self, worker: Worker, shared: Any, parcels: Sequence[Any]) -> tuple[Result, Any]:
        """Returns a result for the coordinator, and a parcel: bulk that may go straight to another job."""
        ...


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    result: Result
    parcel: Any
    """A handle, for `Pool.open` or `Pool.map`."""


class Pool(Protocol):
    def map(
        self, jobs: Iterable[Job[Result]], count: int, shared: Any = None, parcels: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        """Outcomes in the order of the `count` jobs. Jobs are taken as workers come free, not all at once."""
        ...

    def open(self, parcel: Any) -> Any: ...


def execute(job: Job[Result], worker: Worker, shared: Any, parcels: Sequence[Any]) -> tuple[Result, Any]:
    """`shared` is on the worker's device already. What comes back is on the CPU."""
    outcome: tuple[Result, Any] = to_device(job.run(worker, shared, to_device(list(parcels), worker.device)), "cpu")
    return outcome


class LocalPool:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def map(
        self, jobs: Iterable[Job[Result]], count: int, shared: Any = None, parcels: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        shared = to_device(shared, self._worker.device)
        for job in jobs:
            yield Outcome(*execute(job, self._worker, shared, parcels))

    def open(self, parcel: Any) -> Any:
        return parcel
