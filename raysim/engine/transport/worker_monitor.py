"""A run's workers, and which of them are ready. They may be slow to arrive, and may die and return."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import ray
from ray.actor import ActorHandle
from ray.exceptions import OutOfMemoryError, RayActorError

from raysim.core.errors import RaysimError
from raysim.engine.faults import MAX_ATTEMPTS
from raysim.engine.transport.remote_calls import get_result, ping_worker

# Ray declares a node dead some time after its actors stop answering, so a lost worker's node is watched for this long.
_SUSPECT_SECONDS = 120


@dataclass(frozen=True)
class WorkerHandles:
    """What a pool needs to give a run's jobs to the driver's workers."""

    actors: list[ActorHandle]
    run_key: str
    """A random name for the run, by which a worker knows whether it has loaded it."""
    experiment_ref: ray.ObjectRef
    """The run's `PackedExperiment`, in the object store."""


class WorkerMonitor:
    """Tracks which workers can take jobs. Each is known by its index in `WorkerHandles.actors`.

    A worker is ready once it has answered a ping, however long that takes, and has then loaded the experiment. A worker
    that is lost goes through both steps again.
    """

    def __init__(self, handles: WorkerHandles, count_event: Callable[[str], None]) -> None:
        self.ready: set[int] = set()
        self._handles = handles
        self._count_event = count_event
        self._pings: dict[ray.ObjectRef, int] = {}
        self._loads: dict[ray.ObjectRef, int] = {}
        self._failed_loads: Counter[int] = Counter()
        self._node_of_worker: dict[int, str] = {}
        self._suspect_since: dict[str, float] = {}
        self._lost_nodes: set[str] = set()
        for worker in range(len(handles.actors)):
            self._send_ping(worker)

    @property
    def pending_calls(self) -> list[ray.ObjectRef]:
        """The calls to workers that are not ready yet. The pool waits for these along with its jobs."""
        return [*self._pings, *self._loads]

    def get_node(self, worker: int) -> str:
        """Return the node on which a worker last answered."""
        return self._node_of_worker[worker]

    def list_ready_by_node(self) -> dict[str, list[ActorHandle]]:
        workers: dict[str, list[ActorHandle]] = {}
        for worker in self.ready:
            workers.setdefault(self.get_node(worker), []).append(self._handles.actors[worker])
        return workers

    def handle_reply(self, reference: ray.ObjectRef) -> None:
        """Move a worker on by one step, now that one of `pending_calls` has finished."""
        if reference in self._pings:
            self._handle_ping_reply(reference)
        else:
            self._handle_load_reply(reference)

    def mark_lost(self, worker: int, event: str) -> None:
        """Count the event, and take the worker out until Ray has restarted it, on another node if need be."""
        self.ready.discard(worker)
        self._suspect_since[self._node_of_worker[worker]] = time.monotonic()
        self._count_event(event)
        self._send_ping(worker)

    def count_lost_nodes(self) -> None:
        """Count, once each, the nodes of lost workers that Ray has since declared dead."""
        if not self._suspect_since:
            return
        dead_nodes = {node["NodeID"] for node in ray.nodes() if not node["Alive"]}
        for node in (self._suspect_since.keys() & dead_nodes) - self._lost_nodes:
            self._lost_nodes.add(node)
            self._count_event("nodes_lost")
        cutoff = time.monotonic() - _SUSPECT_SECONDS
        self._suspect_since = {
            node: since for node, since in self._suspect_since.items() if node not in dead_nodes and since > cutoff
        }

    def _send_ping(self, worker: int) -> None:
        self._pings[ping_worker(self._handles.actors[worker])] = worker

    def _handle_ping_reply(self, reference: ray.ObjectRef) -> None:
        worker = self._pings.pop(reference)
        try:
            self._node_of_worker[worker] = get_result(reference)
        except RayActorError as error:  # Ray has given this actor up
            raise RaysimError(f"A worker cannot start. Is raysim installed on every node? {error}") from None
        actor = self._handles.actors[worker]
        load: ray.ObjectRef = actor.load_experiment.remote(self._handles.run_key, [self._handles.experiment_ref])
        self._loads[load] = worker

    def _handle_load_reply(self, reference: ray.ObjectRef) -> None:
        worker = self._loads.pop(reference)
        try:
            get_result(reference)
        except (RayActorError, OutOfMemoryError) as error:
            self._failed_loads[worker] += 1
            if self._failed_loads[worker] == MAX_ATTEMPTS:
                raise RaysimError(f"A worker died {MAX_ATTEMPTS} times while building its model: {error}") from None
            self.mark_lost(worker, "workers_lost")
        else:
            self._failed_loads[worker] = 0
            self.ready.add(worker)
