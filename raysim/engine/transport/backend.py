"""Where a run's coordinator and workers live. The backend of `workers: 0` is here too."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from raysim.cluster.plan import with_worker_shape
from raysim.config.schema import Config
from raysim.core.environment import isolated
from raysim.core.gpus import claim_gpu, gpu_problem
from raysim.data.clients.blocks import BlockReader, LocalBlocks, cache_budget
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.server.coordinator import Coordinator, Step
from raysim.engine.server.evaluation import Indexes
from raysim.engine.work.pool import LocalPool, Pool
from raysim.engine.work.worker import Worker
from raysim.runs.journal import Journal
from raysim.runs.ownership import Generation


class Stepper(Protocol):
    """A coordinator, wherever it runs."""

    def start(self, generation: Generation) -> Step: ...

    def advance(self) -> Step: ...


class Backend(Protocol):
    def resolve(self, config: Config) -> Config:
        """Fix a worker's cores and GPU, and refuse those that cannot be had."""
        ...

    def host(self, experiment: Experiment, data: FederatedData) -> AbstractContextManager[Stepper]: ...

    def pool(self, experiment: Experiment, data: FederatedData, useful: int) -> AbstractContextManager[Pool]:
        """Workers without a coordinator, for at most `useful` jobs at a time."""
        ...


def indexes_of(data: FederatedData) -> Indexes:
    return Indexes(
        data.clients.index,
        {split: layout.index for split, layout in data.evaluation.items()},
        {split: layout.index for split, layout in data.personal.items()},
    )


class InProcess:
    """A coordinator in this process. Between rounds the caller's threads and generators are its own."""

    def __init__(self, experiment: Experiment, data: FederatedData, pool: Pool) -> None:
        self._experiment, self._indexes, self._pool = experiment, indexes_of(data), pool
        self._settings = (experiment.config.resources, torch.device(experiment.config.resources.device))

    def start(self, generation: Generation) -> Step:
        with isolated(*self._settings):
            self._coordinator = Coordinator(self._experiment, self._indexes, self._pool, Journal(generation))
            return self._coordinator.start()

    def advance(self) -> Step:
        with isolated(*self._settings):
            return self._coordinator.advance()


class LocalBackend:
    def resolve(self, config: Config) -> Config:
        return with_worker_shape(config, torch.cuda.is_available(), gpu_problem)

    @contextmanager
    def host(self, experiment: Experiment, data: FederatedData) -> Iterator[Stepper]:
        with self.reading(experiment, data) as blocks:
            yield InProcess(experiment, data, LocalPool(Worker(experiment, blocks)))

    @contextmanager
    def pool(self, experiment: Experiment, data: FederatedData, useful: int) -> Iterator[Pool]:
        resources = experiment.config.resources
        with self.reading(experiment, data) as blocks, isolated(resources, torch.device(resources.device)):
            yield LocalPool(Worker(experiment, blocks))

    @contextmanager
    def reading(self, experiment: Experiment, data: FederatedData) -> Iterator[BlockReader]:
        budget = experiment.config.resources.data_memory_mb << 20
        yield BlockReader(LocalBlocks(data.layouts), cache_budget(data.layouts, budget))


class TrialBackend(LocalBackend):
    """Trains in the process of a Tune trial, which may share its card with others."""

    def resolve(self, config: Config) -> Config:
        if config.resources.device == "cuda":
            claim_gpu(float(config.resources.gpus_per_worker))
        return super().resolve(config)
