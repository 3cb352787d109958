"""The driver's actors. It makes them all, so none depends on the life of a worker's node."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysim.cluster import plan
from raysim.cluster.plan import WorkerShape
from raysim.config.schema import Config
from raysim.data.federated import FederatedData
from raysim.engine.actors import Briefing, CoordinatorActor, WorkerActor
from raysim.engine.backend import Stepper, indexes_of
from raysim.engine.block_store import BlockStore
from raysim.engine.coordinator import Indexes, Step
from raysim.engine.experiment import Experiment
from raysim.engine.ray_pool import Roster, get
from raysim.runs.ownership import Generation

log = logging.getLogger("raysim")

WAITING_NOTICE_SECONDS = 30


class RayBackend:
    """Its actors stay warm from run to run, until `close`."""

    def __init__(self) -> None:
        self._store: ActorHandle | None = None
        self._coordinator: ActorHandle | None = None
        self._workers: list[ActorHandle] = []
        self._shape: WorkerShape | None = None

    def resolve(self, config: Config) -> Config:
        nodes = _nodes()
        config = plan.resolve(config, any(node.get("GPU") for node in nodes))
        plan.worker_count(config.resources, nodes, useful=1)
        return config

    @contextmanager
    def host(self, experiment: Experiment, data: FederatedData) -> Iterator[Stepper]:
        config = experiment.config
        count = plan.worker_count(config.resources, _nodes(), config.server.cohort_size(experiment.setup.clients))
        try:
            store = self._store = self._store or _beside_driver(BlockStore)
            coordinator = self._coordinator = self._coordinator or _beside_driver(CoordinatorActor)
            workers = self._hire(WorkerShape.of(config.resources), count)
            budget = min(config.resources.data_memory_mb << 20, int(_object_store_bytes() / 2))
            # A block that a worker holds stays in the object store, so workers cache only data that all fits.
            fits = sum(layout.nbytes for layout in data.layouts) <= budget
            briefing = ray.put(Briefing.of(experiment, store, budget if fits else 0))
            roster = Roster(workers, experiment.key, briefing)
            get(store.register.remote(experiment.key, data.layouts, budget))
            _await_workers(roster, 1 if config.resources.workers == "auto" else count)
            yield _RemoteCoordinator(coordinator, indexes_of(data), roster)
        except BaseException:
            self.close()  # they may still be busy with the abandoned round
            raise
        store.release.remote(experiment.key)
        for actor in (coordinator, *workers):
            actor.forget.remote()

    def close(self) -> None:
        actors = [*filter(None, (self._coordinator, self._store)), *self._workers]
        self._coordinator, self._store, self._workers = None, None, []
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor)

    def _hire(self, shape: WorkerShape, count: int) -> list[ActorHandle]:
        if shape != self._shape:
            for worker in self._workers:
                ray.kill(worker)
            self._workers, self._shape = [], shape
        actor: Any = ray.remote(num_cpus=shape.cpus, num_gpus=shape.gpus, max_restarts=-1)(WorkerActor)
        self._workers += [actor.remote() for _ in range(count - len(self._workers))]
        return self._workers[:count]


class _RemoteCoordinator:
    def __init__(self, actor: ActorHandle, indexes: Indexes, roster: Roster) -> None:
        self._actor, self._indexes, self._roster = actor, indexes, roster

    def start(self, generation: Generation) -> Step:
        step: Step = get(self._actor.start.remote(self._roster.briefing, self._indexes, self._roster, generation))
        return step

    def advance(self) -> Step:
        step: Step = get(self._actor.advance.remote())
        return step


def _beside_driver(kind: type) -> ActorHandle:
    """These actors read the driver's disk, and reserve no core."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(kind)
    handle: ActorHandle = actor.options(num_cpus=0, scheduling_strategy=here).remote()
    return handle


def _await_workers(roster: Roster, minimum: int) -> None:
    greetings = [roster.greet(worker) for worker in range(len(roster.workers))]
    while len(ready := ray.wait(greetings, num_returns=minimum, timeout=WAITING_NOTICE_SECONDS)[0]) < minimum:
        log.warning("Waiting for workers: %d of %d are ready. Other work may hold the cluster.", len(ready), minimum)
    for greeting in ready:
        get(greeting)


def _nodes() -> list[plan.Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _object_store_bytes() -> float:
    here = ray.get_runtime_context().get_node_id()
    return float(next(node for node in ray.nodes() if node["NodeID"] == here)["Resources"]["object_store_memory"])
