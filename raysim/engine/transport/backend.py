"""The interface through which the driver gets a coordinator and workers, and the backend of `workers: 0`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from raysim.cluster.worker_sizing import choose_worker_shape
from raysim.config.schema import Config
from raysim.core.environment import isolated
from raysim.core.gpus import claim_gpu, find_gpu_problem
from raysim.data.clients.blocks import BlockReader, LocalBlocks, choose_cache_budget
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.server.coordinator import Coordinator, RoundReport
from raysim.engine.server.evaluation import Indexes
from raysim.engine.work.pool import LocalPool, WorkerPool
from raysim.engine.work.worker import Worker
from raysim.runs.journal import Journal
from raysim.runs.ownership import Generation

BYTES_PER_MB = 1 << 20


class CoordinatorHandle(Protocol):
    """The driver's view of a coordinator, wherever that runs."""

    def start(self, generation: Generation) -> RoundReport:
        """Begin the run, or resume it from its last checkpoint."""
        ...

    def advance(self) -> RoundReport:
        """Run the next round."""
        ...


class Backend(Protocol):
    """A place for a run's coordinator and workers."""

    def resolve(self, config: Config) -> Config:
        """Return the config with a worker's cores and GPU fixed. Those that cannot be had are refused."""
        ...

    def host(self, experiment: Experiment, data: FederatedData) -> AbstractContextManager[CoordinatorHandle]:
        """Provide a coordinator and its workers for one run."""
        ...

    def pool(
        self, experiment: Experiment, data: FederatedData, max_parallel_jobs: int
    ) -> AbstractContextManager[WorkerPool]:
        """Provide workers without a coordinator, and no more of them than there are jobs to run at once."""
        ...


def collect_indexes(data: FederatedData) -> Indexes:
    """Return which examples each client has in each split, which is all that a coordinator knows of the data."""
    return Indexes(
        data.clients.index,
        {split: layout.index for split, layout in data.evaluation.items()},
        {split: layout.index for split, layout in data.personal.items()},
        tuple(map(collect_indexes, data.periods)),
        data.changes.calendar if data.changes else None,
    )


class LocalCoordinator:
    """A coordinator in this process. Between rounds the caller has its own threads and random generators back."""

    def __init__(self, experiment: Experiment, data: FederatedData, pool: WorkerPool) -> None:
        self._experiment = experiment
        self._indexes = collect_indexes(data)
        self._pool = pool
        self._resources = experiment.config.resources
        self._device = torch.device(self._resources.device)

    def start(self, generation: Generation) -> RoundReport:
        with isolated(self._resources, self._device):
            self._coordinator = Coordinator(self._experiment, self._indexes, self._pool, Journal(generation))
            return self._coordinator.start()

    def advance(self) -> RoundReport:
        with isolated(self._resources, self._device):
            return self._coordinator.advance()


class LocalBackend:
    """The `Backend` that runs the coordinator and one worker in this process, without Ray."""

    def resolve(self, config: Config) -> Config:
        return choose_worker_shape(config, torch.cuda.is_available(), find_gpu_problem)

    @contextmanager
    def host(self, experiment: Experiment, data: FederatedData) -> Iterator[CoordinatorHandle]:
        with self.open_blocks(experiment, data) as blocks:
            yield LocalCoordinator(experiment, data, LocalPool(Worker(experiment, blocks)))

    @contextmanager
    def pool(self, experiment: Experiment, data: FederatedData, max_parallel_jobs: int) -> Iterator[WorkerPool]:
        resources = experiment.config.resources
        with self.open_blocks(experiment, data) as blocks, isolated(resources, torch.device(resources.device)):
            yield LocalPool(Worker(experiment, blocks))

    @contextmanager
    def open_blocks(self, experiment: Experiment, data: FederatedData) -> Iterator[BlockReader]:
        """Provide the reader from which the worker gets its data."""
        budget = experiment.config.resources.data_memory_mb * BYTES_PER_MB
        yield BlockReader(LocalBlocks(data.layouts), choose_cache_budget(data.layouts, budget))


class TrialBackend(LocalBackend):
    """The backend that trains in the process of a Tune trial, which may share its GPU with other trials."""

    def resolve(self, config: Config) -> Config:
        if config.resources.device == "cuda":
            claim_gpu(float(config.resources.gpus_per_worker))
        return super().resolve(config)
