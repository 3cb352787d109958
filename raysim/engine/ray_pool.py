"""Running jobs on worker actors that may be slow to arrive, and may die."""

import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from raysim.engine.pool import Job, Outcome, Result
from raysim.engine.wire import pack, unpack
from raysim.errors import RaysimError

MAX_ATTEMPTS = 4
# How far dispatch may run ahead of the oldest unfinished job, which bounds the results held.
WINDOW_PER_WORKER = 4


@dataclass(frozen=True)
class Roster:
    """The workers of one run."""

    workers: list[Any]
    key: str
    briefing: ray.ObjectRef

    def greet(self, worker: int) -> ray.ObjectRef:
        """Resolves once that worker is alive and has built its model, however long a restart takes."""
        reference: ray.ObjectRef = (
            self.workers[worker].prepare.options(max_task_retries=MAX_ATTEMPTS).remote(self.key, [self.briefing])
        )
        return reference


@dataclass
class _Ticket:
    place: int
    job: Job[Any]
    attempts: int = 0
    worker: int = -1
    parcel: Any = None


@dataclass
class _Batch:
    """One call of `map`."""

    fresh: Iterator[Job[Any]]
    count: int
    arguments: tuple[str, ray.ObjectRef]
    parcels: Sequence[Any]
    issued: int = 0
    delivered: int = 0
    again: deque[_Ticket] = field(default_factory=deque)
    running: dict[ray.ObjectRef, _Ticket] = field(default_factory=dict)
    finished: dict[int, Outcome[Any]] = field(default_factory=dict)


def get(reference: ray.ObjectRef) -> Any:
    """Like `ray.get`, but raysim's errors and the system's arrive as themselves."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, RaysimError | OSError):
            raise error.cause from None
        raise


class RayPool:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._load: dict[int, int] = {}  # the jobs held by each worker that is ready
        self._arriving = {roster.greet(worker): worker for worker in range(len(roster.workers))}

    def map(
        self, jobs: Iterable[Job[Result]], count: int, shared: Any = None, parcels: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        batch = _Batch(iter(jobs), count, (uuid.uuid4().hex, ray.put(pack(shared))), parcels)
        while batch.delivered < count:
            self._dispatch(batch)
            if outcome := batch.finished.pop(batch.delivered, None):
                batch.delivered += 1
                yield Outcome(unpack(outcome.result), outcome.parcel)
            else:
                self._collect(batch)

    def open(self, parcel: Any) -> Any:
        return unpack(get(parcel))

    def _dispatch(self, batch: _Batch) -> None:
        while self._load:
            worker = min(self._load, key=self._load.__getitem__)
            # A second job hides the gap between jobs, but near the end it could leave another worker idle.
            depth = 2 if batch.count - batch.issued > len(self._load) else 1
            if self._load[worker] >= depth or not (ticket := self._next_ticket(batch)):
                return
            roster = self._roster
            result, ticket.parcel = (
                roster.workers[worker]
                .run.options(num_returns=2)
                .remote(roster.key, [roster.briefing], *batch.arguments, pack(ticket.job), *batch.parcels)
            )
            ticket.worker = worker
            batch.running[result] = ticket
            self._load[worker] += 1

    def _next_ticket(self, batch: _Batch) -> _Ticket | None:
        if batch.again:
            return batch.again.popleft()
        if batch.issued >= min(batch.count, batch.delivered + WINDOW_PER_WORKER * len(self._load)):
            return None
        batch.issued += 1
        return _Ticket(batch.issued - 1, next(batch.fresh))

    def _collect(self, batch: _Batch) -> None:
        (reference,), _ = ray.wait([*self._arriving, *batch.running])
        if reference in self._arriving:
            get(reference)
            self._load[self._arriving.pop(reference)] = 0
            return
        ticket = batch.running.pop(reference)
        try:
            batch.finished[ticket.place] = Outcome(get(reference), ticket.parcel)
            self._load[ticket.worker] -= 1
        except RayActorError as error:
            self._lose_worker(batch, ticket, error)

    def _lose_worker(self, batch: _Batch, ticket: _Ticket, cause: Exception) -> None:
        ticket.attempts += 1
        if ticket.attempts == MAX_ATTEMPTS:
            raise RaysimError(f"A worker died {MAX_ATTEMPTS} times while {ticket.job}. Ray says: {cause}") from None
        held = [reference for reference, other in batch.running.items() if other.worker == ticket.worker]
        batch.again.extend([ticket, *map(batch.running.pop, held)])
        del self._load[ticket.worker]
        self._arriving[self._roster.greet(ticket.worker)] = ticket.worker
