"""The driver's actors. It makes them all, so none depends on the life of a worker's node."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysim.cluster import plan
from raysim.cluster.nodes import live_nodes, own_node
from raysim.cluster.plan import WorkerShape
from raysim.config.schema import Config
from raysim.data.blocks import BlockReader
from raysim.data.federated import FederatedData
from raysim.engine.actors import Briefing, CoordinatorActor, WorkerActor
from raysim.engine.backend import LocalBackend, Stepper, indexes_of
from raysim.engine.block_store import BlockStore, fetch_blocks
from raysim.engine.coordinator import Indexes, Step
from raysim.engine.experiment import Experiment
from raysim.engine.ray_pool import Roster, get
from raysim.errors import DivergedError
from raysim.runs.ownership import Generation

log = logging.getLogger("raysim")

WAITING_NOTICE_SECONDS = 30


class RayBackend:
    """Its actors stay warm from run to run, until `close`. A `store` that is passed in is only borrowed."""

    def __init__(self, store: ActorHandle | None = None) -> None:
        self._borrowed_store = store
        self._own_store: ActorHandle | None = None
        self._coordinator: ActorHandle | None = None
        self._workers: list[ActorHandle] = []
        self._shape: WorkerShape | None = None

    def resolve(self, config: Config) -> Config:
        config = plan.fitted_to(config, live_nodes())
        return plan.resolve(config, has_gpus=bool(config.resources.gpus_per_worker))

    @contextmanager
    def host(self, experiment: Experiment, data: FederatedData) -> Iterator[Stepper]:
        config = experiment.config
        cohort = config.server.cohort_size(experiment.setup.clients)
        count = plan.worker_count(config.resources, live_nodes(), cohort)
        store = self._borrowed_store or self._own_store
        if store is None:
            store = self._own_store = beside_driver(BlockStore)
        coordinator = self._coordinator = self._coordinator or beside_driver(CoordinatorActor)
        workers = self._hire(WorkerShape.of(config.resources), count)
        try:
            with _registered(store, experiment, data) as cache_bytes:
                roster = Roster(workers, experiment.key, ray.put(Briefing.of(experiment, store, cache_bytes)))
                _await_workers(roster, 1 if config.resources.workers == "auto" else count)
                yield _RemoteCoordinator(coordinator, indexes_of(data), roster)
        except BaseException as error:
            # After anything but a stop between rounds, the actors may still be busy with the abandoned round.
            if not isinstance(error, GeneratorExit | DivergedError):
                self.close()
            raise
        finally:
            if self._coordinator is coordinator:
                coordinator.forget.remote(experiment.key)
                for worker in workers:
                    worker.forget.remote()

    def dismiss_workers(self) -> None:
        """Free their cores and GPUs."""
        _kill(self._workers)
        self._workers = []

    def close(self) -> None:
        self.dismiss_workers()
        _kill([actor for actor in (self._coordinator, self._own_store) if actor])
        self._coordinator = self._own_store = None

    def _hire(self, shape: WorkerShape, count: int) -> list[ActorHandle]:
        if shape != self._shape:
            self.dismiss_workers()
            self._shape = shape
        actor: Any = ray.remote(num_cpus=shape.cpus, num_gpus=shape.gpus, max_restarts=-1)(WorkerActor)
        self._workers += [actor.remote() for _ in range(count - len(self._workers))]
        return self._workers[:count]


class SharedDataBackend(LocalBackend):
    """Trains in this process, on blocks in the object store that other processes read too."""

    def __init__(self, store: ActorHandle) -> None:
        self._store = store

    @contextmanager
    def reading(self, experiment: Experiment, data: FederatedData) -> Iterator[BlockReader]:
        with _registered(self._store, experiment, data) as cache_bytes:
            yield BlockReader(partial(fetch_blocks, self._store), cache_bytes)


class _RemoteCoordinator:
    def __init__(self, actor: ActorHandle, indexes: Indexes, roster: Roster) -> None:
        self._actor, self._indexes, self._roster = actor, indexes, roster

    def start(self, generation: Generation) -> Step:
        step: Step = get(self._actor.start.remote(self._roster.briefing, self._indexes, self._roster, generation))
        return step

    def advance(self) -> Step:
        step: Step = get(self._actor.advance.remote(self._roster.key))
        return step


def beside_driver(kind: type, name: str | None = None) -> ActorHandle:
    """These actors read the driver's disk, and reserve no core."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(kind)
    handle: ActorHandle = actor.options(num_cpus=0, scheduling_strategy=here, name=name).remote()
    return handle


@contextmanager
def _registered(store: ActorHandle, experiment: Experiment, data: FederatedData) -> Iterator[int]:
    """Offer the data's blocks through `store`. Yields how many bytes of them a worker may cache."""
    budget = min(experiment.config.resources.data_memory_mb << 20, int(own_node()["object_store_memory"] / 2))
    get(store.register.remote(experiment.key, data.layouts, budget))
    try:
        # A block that a worker holds stays in the object store, so workers cache only data that all fits.
        yield budget if sum(layout.nbytes for layout in data.layouts) <= budget else 0
    finally:
        store.release.remote(experiment.key)


def _await_workers(roster: Roster, minimum: int) -> None:
    greetings = [roster.greet(worker) for worker in range(len(roster.workers))]
    while len(ready := ray.wait(greetings, num_returns=minimum, timeout=WAITING_NOTICE_SECONDS)[0]) < minimum:
        log.warning(
            "Waiting for workers: %d of %d are ready. Other work may hold the cluster.",
            len(ready),
            minimum,
        )
    for greeting in ready:
        get(greeting)


def _kill(actors: list[ActorHandle]) -> None:
    if ray.is_initialized():
        for actor in actors:
            ray.kill(actor)
