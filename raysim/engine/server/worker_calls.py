"""The calls of `Server` that involve no cohort: `on_worker` and `gather_pooled`."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from raysim.algorithms.messages import Round
from raysim.algorithms.server import Result, Server
from raysim.config.effects import Effect
from raysim.core.errors import ConfigError
from raysim.core.randomness import make_generator
from raysim.core.weights import Weights
from raysim.data.clients.layout import ExampleSpans
from raysim.engine.server.client_values import ClientValues
from raysim.engine.server.evaluation import BATCHES_A_JOB
from raysim.engine.server.round_state import RunServices
from raysim.engine.work.client_jobs import CallPooledShare
from raysim.engine.work.messages import AlgorithmFunction
from raysim.engine.work.pool import WorkerPool
from raysim.engine.work.server_job import CallOnWorker, merge_uploads
from raysim.training.client import Client


class RemoteUploads(Mapping[int, Any]):
    """A call's uploads, which stay on the workers' nodes unless the coordinator reads them."""

    def __init__(self, pool: WorkerPool, payload_refs: list[Any]) -> None:
        self._pool = pool
        self.payload_refs = payload_refs

    @cached_property
    def fetched(self) -> dict[int, Any]:
        return merge_uploads(self._pool.open(payload_ref) for payload_ref in self.payload_refs)

    def __getitem__(self, client: int) -> Any:
        return self.fetched[client]

    def __iter__(self) -> Iterator[int]:
        return iter(self.fetched)

    def __len__(self) -> int:
        return len(self.fetched)


class WorkerCalls:
    """Runs a method's functions on workers, for one round or one evaluation."""

    def __init__(self, services: RunServices, round_number: int, weights: Weights) -> None:
        self._services = services
        self._algorithm = services.experiment.algorithm
        self._round = round_number
        self._weights = weights
        self._worker_calls = 0
        self._pooled_calls = 0
        self.examples = 0
        """The examples that the server has processed, for the simulated clock."""

    def on_worker(self, function: Callable[..., Result], arguments: tuple[Any, ...], cohort_examples: int) -> Result:
        # Uploads go from the workers that made them to this one, without passing through the coordinator.
        sent_arguments = list(arguments)
        payload_refs: list[Any] = []
        upload_ranges = {}
        for place, argument in enumerate(arguments):
            if isinstance(argument, RemoteUploads):
                sent_arguments[place] = argument.fetched
            elif isinstance(argument, Round) and isinstance(argument.uploads, RemoteUploads):
                first = len(payload_refs)
                payload_refs += argument.uploads.payload_refs
                upload_ranges[place] = range(first, len(payload_refs))
                sent_arguments[place] = replace(argument, uploads={})
        job = CallOnWorker(
            function=AlgorithmFunction.of(function, self._algorithm),
            arguments=sent_arguments,
            upload_ranges=upload_ranges,
            weights=self._weights,
            round=self._round,
            earlier_calls=self._worker_calls,
            size=max(1, cohort_examples),
        )
        (outcome,) = self._services.pool.map([job], 1, payload_refs=payload_refs)
        self._services.seed_globals(self._round, "after a worker", self._worker_calls)
        self._worker_calls += 1
        self.examples += outcome.result.examples
        value: Result = outcome.result.value
        return value

    def gather_pooled(self, function: Callable[[Client], Result]) -> list[Result]:
        config = self._services.experiment.config
        index = self._services.clients
        self._services.experiment.parts.compatibility.check(type(self._algorithm).__name__, [Effect.POOLS_DATA])
        name = AlgorithmFunction.of(function, self._algorithm)
        order = make_generator(config.seed, "recalibrate").permutation(index.examples)
        share_count = math.ceil(index.examples / (BATCHES_A_JOB * config.evaluation.batch_size))
        jobs = (
            CallPooledShare(
                name,
                self._round,
                number,
                ExampleSpans(index.layout, index.block_rows, rows.tolist(), (rows + 1).tolist()),
            )
            for number, rows in enumerate(np.array_split(order, share_count))
        )
        answers = [outcome.result for outcome in self._services.pool.map(jobs, share_count, self._weights)]
        self._services.seed_globals(self._round, "after pooled data", self._pooled_calls)
        self._pooled_calls += 1
        return answers


class EvaluationServer(Server):
    """The server that `Algorithm.before_evaluation` gets. It comes between rounds, and so has no cohort."""

    def __init__(self, services: RunServices, round_number: int, weights: Weights) -> None:
        self.round = round_number
        self.weights = weights
        self._workers = WorkerCalls(services, round_number, weights)
        self._client_values = ClientValues(services, services.journal, round_number, weights)

    @property
    def cohort(self) -> list[int]:
        return []

    def train(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError("before_evaluation has no cohort to train. Train in run_round.")

    def gather(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError("before_evaluation has no cohort to ask. Use server.gather_pooled, or ask in run_round.")

    def reply(self, client: int, value: Any) -> NoReturn:
        raise ConfigError("before_evaluation must leave the clients as they are. Reply in run_round.")

    def read_reply(self, client: int) -> Any:
        return self._client_values.read_reply(client)

    def read_state(self, client: int) -> Any:
        return self._client_values.read_state(client)

    def gather_pooled(self, function: Callable[[Client], Result]) -> list[Result]:
        return self._workers.gather_pooled(function)

    def on_worker(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self._workers.on_worker(function, arguments, cohort_examples=0)
