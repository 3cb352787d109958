"""Starting and ending the driver's workers. An actor that waits for a node is the run's request to the autoscaler.

Such requests add up across runs, where `request_resources` would let one run replace another's.
"""

import logging
import random
import time
from typing import Any

import ray
from ray.actor import ActorHandle

from raysim.cluster.nodes import count_live_worker_slots, get_capacity
from raysim.cluster.worker_sizing import WorkerShape
from raysim.engine.transport.actor_classes import WorkerActor
from raysim.engine.transport.remote_calls import UNLIMITED, kill_actors, ping_worker

log = logging.getLogger("raysim")

# How often the user is told that workers are still missing.
NOTICE_SECONDS = 30
# After one to two times this long with no new worker on a full cluster, a run gives its workers back.
DEADLOCK_SECONDS = 60
# A worker that is still busy with an earlier run's job after so long is restarted.
_UNLOAD_SECONDS = 3


class WorkerGroup:
    """Worker actors that all reserve the same cores and GPU share. They are kept from run to run."""

    def __init__(self) -> None:
        self._workers: list[ActorHandle] = []
        self._shape: WorkerShape | None = None
        self._pings: list[ray.ObjectRef] = []
        """The last run's first call to each worker."""
        self._unloads: list[ray.ObjectRef] = []
        """The last run's final call to each worker."""

    def request(self, shape: WorkerShape, count: int) -> list[ActorHandle]:
        """Return `count` workers without waiting for them to start. Workers of another shape are released."""
        if shape != self._shape:
            self.release()
            self._shape = shape
        actor_class: Any = ray.remote(num_cpus=shape.cpus, num_gpus=shape.gpus, max_restarts=UNLIMITED)(WorkerActor)
        while len(self._workers) < count:
            self._workers.append(actor_class.remote())
        return self._workers[:count]

    def acquire(self, shape: WorkerShape, minimum: int, count: int) -> list[ActorHandle]:
        """Request `count` workers, and return them once `minimum` have started."""
        self._restart_stuck_workers()
        while True:
            workers = self.request(shape, count)
            self._pings = [ping_worker(worker) for worker in workers]
            if _wait_for_minimum(self._pings, shape, minimum):
                return workers
            log.warning("Other work holds the rest of the cluster. Giving these workers back, to ask again.")
            self.release()

    def unload_experiment(self) -> None:
        """Have each worker free its model and data. The workers stay."""
        self._unloads = [worker.unload_experiment.remote() for worker in self._workers]

    def release(self) -> None:
        """End the workers, which frees their cores and GPUs and withdraws the requests that are still open."""
        kill_actors(self._workers)
        self._workers = []
        self._pings = []
        self._unloads = []

    def _restart_stuck_workers(self) -> None:
        """A run may end while a worker hangs, since another has repeated its job."""
        if not self._pings:
            return
        answered, _ = ray.wait(self._pings, num_returns=len(self._pings), timeout=0)
        calls = zip(self._workers, self._pings, self._unloads, strict=False)
        started = {unload: worker for worker, ping, unload in calls if ping in answered}
        if started:
            _, stuck = ray.wait(list(started), num_returns=len(started), timeout=_UNLOAD_SECONDS)
            for unload in stuck:
                ray.kill(started[unload], no_restart=False)


def _wait_for_minimum(pings: list[ray.ObjectRef], shape: WorkerShape, minimum: int) -> bool:
    """Wait until `minimum` of the workers have answered their pings, and return True.

    Return False where this run holds some of its minimum and a full cluster offers no more, since two such runs would
    wait for each other forever.
    """
    # If the live nodes have no room, the user is told at once.
    timeout = 0 if count_live_worker_slots(shape) < minimum else NOTICE_SECONDS
    # Not the run's seeded generator: two equal runs must not give up at the same moment.
    max_stalled_seconds = DEADLOCK_SECONDS * random.SystemRandom().uniform(1, 2)
    started_count = 0
    last_progress_at = time.monotonic()
    while True:
        answered, _ = ray.wait(pings, num_returns=minimum, timeout=timeout)
        if len(answered) >= minimum:
            return True
        can_grow = count_live_worker_slots(shape) < get_capacity().count_room(shape)
        if len(answered) != started_count or can_grow:
            started_count = len(answered)
            last_progress_at = time.monotonic()
        if started_count > 0 and time.monotonic() - last_progress_at > max_stalled_seconds:
            return False
        log.warning(
            "Waiting for workers of %s: %d are here, of the %d needed to start and the %d asked for. %s",
            shape,
            started_count,
            minimum,
            len(pings),
            "The autoscaler has to add nodes." if can_grow else "They are starting, or other work holds the cluster.",
        )
        timeout = NOTICE_SECONDS
