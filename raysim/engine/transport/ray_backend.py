"""The backend whose coordinator and workers are Ray actors."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.actor import ActorHandle
from ray.exceptions import OutOfMemoryError, RayActorError

from raysim.cluster import plan
from raysim.cluster.nodes import capacity, own_node
from raysim.cluster.plan import WorkerShape
from raysim.config.schema import Config
from raysim.core.errors import DivergedError
from raysim.data.clients.blocks import BlockReader, cache_budget
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.faults import ActorLostError
from raysim.engine.server.cohorts import usual_groups
from raysim.engine.server.coordinator import Step
from raysim.engine.server.evaluation import Indexes
from raysim.engine.transport.backend import Stepper, TrialBackend, indexes_of
from raysim.engine.transport.block_store import StoredBlocks
from raysim.engine.transport.crew import Crew
from raysim.engine.transport.hosts import Briefing
from raysim.engine.transport.ray_pool import RayPool
from raysim.engine.transport.roster import Roster, get
from raysim.engine.work.pool import Pool
from raysim.runs.ownership import Generation


class RayBackend:
    """Its actors stay warm from run to run, until `close`. A `store` that is passed in is only borrowed."""

    def __init__(self, store: ActorHandle | None = None, crew: Crew | None = None) -> None:
        self._crew = crew or Crew(store)
        self._workforce = self._crew.workforce

    def resolve(self, config: Config) -> Config:
        return plan.fitted_to(config, capacity())

    @contextmanager
    def host(self, experiment: Experiment, data: FederatedData) -> Iterator[Stepper]:
        config, index = experiment.config, data.clients.index
        # Nodes that are there anyway may as well share the evaluation. None is rented just for that.
        useful = usual_groups(config, index) if capacity().can_grow else config.cohort_size(index.clients)
        coordinator = self._crew.coordinator()
        with self._roster(experiment, data, useful) as roster:
            try:
                yield _RemoteCoordinator(coordinator, indexes_of(data), roster)
            except ActorLostError:
                self._crew.dismiss_coordinator()  # the workers, and so their nodes, stay for the next one
                raise
            finally:
                self._crew.forget(roster.key)

    @contextmanager
    def pool(self, experiment: Experiment, data: FederatedData, useful: int) -> Iterator[Pool]:
        with self._roster(experiment, data, useful) as roster:
            yield RayPool(roster, experiment.config, count_event=lambda name: None)

    @contextmanager
    def _roster(self, experiment: Experiment, data: FederatedData, useful: int) -> Iterator[Roster]:
        store, resources, key = self._crew.store(), experiment.config.resources, uuid.uuid4().hex
        try:
            workers = self._workforce.hire(WorkerShape.of(resources), *plan.worker_range(resources, capacity(), useful))
            with _registered(store, key, experiment, data) as cache_bytes:
                yield Roster(workers, key, ray.put(Briefing.of(key, experiment, store, cache_bytes)))
        except BaseException as error:
            # After anything but a stop between rounds, the actors may still be busy with the abandoned round.
            if not isinstance(error, GeneratorExit | DivergedError | ActorLostError):
                self.close()
            raise
        finally:
            self._workforce.forget()

    def dismiss_workers(self) -> None:
        self._workforce.dismiss()

    def close(self) -> None:
        self._crew.dismiss()


class SharedDataBackend(TrialBackend):
    """Trains in this process, on blocks in the object store that other processes read too."""

    def __init__(self, store: ActorHandle) -> None:
        self._store = store

    @contextmanager
    def reading(self, experiment: Experiment, data: FederatedData) -> Iterator[BlockReader]:
        with _registered(self._store, uuid.uuid4().hex, experiment, data) as cache_bytes:
            yield BlockReader(StoredBlocks(self._store), cache_bytes)


class _RemoteCoordinator:
    def __init__(self, actor: ActorHandle, indexes: Indexes, roster: Roster) -> None:
        self._actor, self._indexes, self._roster = actor, indexes, roster

    def start(self, generation: Generation) -> Step:
        return _step(self._actor.start.remote(self._roster.briefing, self._indexes, self._roster, generation))

    def advance(self) -> Step:
        return _step(self._actor.advance.remote(self._roster.key))


def _step(reference: ray.ObjectRef) -> Step:
    try:
        step: Step = get(reference)
    except (RayActorError, OutOfMemoryError) as error:
        raise ActorLostError(f"The coordinator died: {error}") from None
    return step


@contextmanager
def _registered(store: ActorHandle, key: str, experiment: Experiment, data: FederatedData) -> Iterator[int]:
    """Offer the data's blocks through `store`. Yields how many bytes of them a worker may cache."""
    budget = min(experiment.config.resources.data_memory_mb << 20, int(own_node()["object_store_memory"] / 2))
    get(store.register.remote(key, data.layouts, budget))
    try:
        yield cache_budget(data.layouts, budget)
    finally:
        store.release.remote(key)
