"""When a job is late and when a worker is slow, so that another worker should repeat the job.

A job is judged by the finished jobs of the same call, and before there are any by recent ones of its class. No result
depends on this.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from raysim.engine.work.pool import WorkerJob

# A job is late once it has taken so many times as long as the slowest comparable one, and then so many seconds more.
_LATE_FACTOR = 1.5
_GRACE_SECONDS = 0.3
# Earlier calls may have had other work, so they are a weaker guide.
_LATE_FACTOR_BY_EARLIER_CALLS = 3
_GRACE_SECONDS_BY_EARLIER_CALLS = 2
_REMEMBERED_JOBS = 16
# A worker is slow once so many jobs in a row have taken it so many times as long as the others' did.
_SLOW_JOBS = 2
_SLOW_FACTOR = 3


@dataclass
class _Slowest:
    """The longest time of some jobs. A larger job may take longer in proportion, and a smaller one just as long."""

    seconds: float = 0.0
    seconds_per_unit: float = 0.0

    def add(self, size: int, seconds: float) -> None:
        self.seconds = max(self.seconds, seconds)
        self.seconds_per_unit = max(self.seconds_per_unit, seconds / size)

    def predict(self, size: int) -> float:
        return max(self.seconds, self.seconds_per_unit * size)


@dataclass
class Durations:
    """What the finished jobs of one call have taken on good workers."""

    count: int = 0
    on_worker: _Slowest = field(default_factory=_Slowest)
    in_all: _Slowest = field(default_factory=_Slowest)
    """With the transfers, as the coordinator saw them."""


class Pace:
    """Learns from the jobs that end."""

    def __init__(self) -> None:
        self._slow_jobs: Counter[int] = Counter()
        self._recent: defaultdict[type, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_REMEMBERED_JOBS))

    def is_slow(self, worker: int) -> bool:
        return self._slow_jobs[worker] >= _SLOW_JOBS

    def mark_late(self, worker: int) -> None:
        """Count a worker as slow until it has done a job at the usual pace."""
        self._slow_jobs[worker] = _SLOW_JOBS

    def record(self, worker: int, job: WorkerJob[Any], peers: Durations, on_worker: float, in_all: float) -> None:
        """Learn from the seconds that a job has taken, by the worker's clock and by the coordinator's."""
        if peers.count and on_worker > _SLOW_FACTOR * peers.on_worker.predict(job.size):
            self._slow_jobs[worker] += 1
        else:
            self._slow_jobs[worker] = 0
        if not self.is_slow(worker):
            peers.count += 1
            peers.on_worker.add(job.size, on_worker)
            peers.in_all.add(job.size, max(on_worker, in_all))

    def remember(self, job: WorkerJob[Any], seconds: float) -> None:
        """Keep the time of a job's first answer, for the jobs of later calls."""
        self._recent[type(job)].append((job.size, seconds))

    def compute_patience(self, job: WorkerJob[Any], peers: Durations) -> float:
        """Return the seconds after which a job is late. They have no end while there is nothing to compare it with."""
        if peers.count:
            return _LATE_FACTOR * peers.in_all.predict(job.size) + _GRACE_SECONDS
        earlier = [seconds * max(1, job.size / size) for size, seconds in self._recent[type(job)]]
        return _LATE_FACTOR_BY_EARLIER_CALLS * max(earlier, default=math.inf) + _GRACE_SECONDS_BY_EARLIER_CALLS
