"""A job that the pool has taken, and each time that it was sent to a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from raysim.engine.transport.pace import Durations
from raysim.engine.transport.retention import SharedValue
from raysim.engine.transport.serialization import unpack
from raysim.engine.work.pool import Outcome, WorkerJob


class OutcomeRefs(NamedTuple):
    """References to the three fields of a job's `Outcome`, which Ray stores separately."""

    result: ray.ObjectRef
    payload: ray.ObjectRef
    partial_sum: ray.ObjectRef


@dataclass(eq=False)
class PendingJob:
    """A job from its first dispatch until its outcome is taken."""

    job: WorkerJob[Any]
    shared: SharedValue
    payload_refs: Sequence[Any] = ()
    peers: Durations = field(default_factory=Durations)
    """How long the other jobs of its `map` have taken."""
    is_wanted: bool = True
    """Whether a `map` waits for it. Otherwise it is not retried, and its failure is no error."""
    is_dropped: bool = False
    """Whether no outcome will come, because it has failed while it was not wanted, or its outcome was taken."""
    failures: int = 0
    needs_experiment: bool = False
    """Whether a worker has answered that it has not loaded this run. Only then is the experiment's reference sent
    along, since Ray's accounting for a reference in every call would cost as much as the call."""
    outcome: Outcome[Any] | None = None
    """The first answer. Its result is still packed."""
    workers: list[int] = field(default_factory=list)
    """The workers that have it now. There are several once it has been late."""

    @property
    def is_open(self) -> bool:
        """Whether an answer would still be taken."""
        return self.outcome is None and not self.is_dropped

    def take_outcome(self) -> Outcome[Any]:
        """Return the outcome and let go of it, since whoever started the job early may still hold the job."""
        outcome = self.outcome
        assert outcome
        self.outcome = None
        self.is_dropped = True
        return Outcome(unpack(outcome.result), outcome.payload_ref, outcome.partial_sum)


@dataclass(eq=False)
class Attempt:
    """A job in one worker's queue."""

    pending: PendingJob
    refs: OutcomeRefs
    started_at: float
    """When it was sent or, if it had to wait its turn, when the job before it was seen to end."""
