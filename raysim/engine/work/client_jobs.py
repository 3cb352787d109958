"""The jobs behind `Server.train`, `Server.gather` and `Server.gather_pooled`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raysim.algorithms.messages import GLOBAL_MODEL
from raysim.config.schema import Config
from raysim.core.errors import error_context
from raysim.core.weights import Weights
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import ExampleSpans
from raysim.engine.work.clients import NO_CLIENT
from raysim.engine.work.group_runner import GroupRunner
from raysim.engine.work.messages import AlgorithmFunction, ClientCall, GroupMember
from raysim.engine.work.pool import Outcome
from raysim.engine.work.results import CallResults, GroupOutput
from raysim.engine.work.worker import Worker
from raysim.training.trainers.registry import find_memory_setting
from raysim.updates.diagnostics import UpdateDiversity


@dataclass(frozen=True)
class CallGroup:
    """Runs a call's function on a group of clients.

    The clients' values are in parallel lists. To pickle an object for each would take a tenth of a small round.
    """

    clients: list[int]
    spans: ExampleSpans
    discounts: list[float]
    versions: list[int]
    earlier_visits: list[int]
    stored: dict[int, dict[str, np.ndarray]]
    size: int
    """The examples that the clients will step through."""
    is_training: bool = True

    def __str__(self) -> str:
        verb = "training" if self.is_training else "asking"
        noun = "clients" if len(self.clients) > 1 else "client"
        return f"{verb} {noun} {', '.join(map(str, self.clients))}"

    def memory_setting(self, config: Config) -> str:
        return find_memory_setting(config.resources.path) if self.is_training else "evaluation.batch_size"

    def run(self, worker: Worker, shared: ClientCall, payloads: Sequence[Any]) -> Outcome[GroupOutput]:
        members = self._list_members()
        data = worker.blocks.examples_by_span([member.span for member in members])
        output = GroupOutput(CallResults(self._start_diagnostics(worker, shared)))
        uploads: dict[int, Any] = {}
        with error_context(f"in round {shared.round}, {self}"):
            runners = {
                number: GroupRunner(worker, shared, shared.versions[number], output, uploads)
                for number in set(self.versions)
            }
            GroupRunner.run_clients([runners[number] for number in self.versions], members, data)
            for update_sum in output.results.update_sums.values():
                update_sum.delta.total()  # which adds the deltas that still lie in a trainer's memory
        for name in worker.models[shared.model].cache.list_changed_attributes():
            output.results.reports.notices.add(
                f"The model changes its attribute {name} as it trains. Each client starts from the value that it was "
                "built with. To have it sent and combined, register it as a buffer."
            )
        output.has_uploads = bool(uploads)
        partial_sum = output.results.detach_vectors() if shared.detaches_vectors else None
        return Outcome(output, uploads, partial_sum)

    def _list_members(self) -> list[GroupMember]:
        columns = zip(self.clients, self.spans, self.discounts, self.earlier_visits, strict=True)
        return [
            GroupMember(client, span, self.stored.get(client, {}), discount, earlier_visits)
            for client, span, discount, earlier_visits in columns
        ]

    def _start_diagnostics(self, worker: Worker, call: ClientCall) -> UpdateDiversity | None:
        if not call.diagnose:
            return None
        weights = worker.weights_of(call.versions[self.versions[0]], call.model)
        return UpdateDiversity.like(worker.parts.sent(weights).parameters)


@dataclass(frozen=True)
class CallPooledShare:
    """Runs a function on a share of all the clients' examples, with the run's model."""

    function: AlgorithmFunction
    round: int
    number: int
    """The share's place among them all."""
    spans: ExampleSpans
    """Where its examples are, one in each span."""

    def __str__(self) -> str:
        return "going through the pooled training data"

    @property
    def size(self) -> int:
        return len(self.spans.starts)

    def memory_setting(self, config: Config) -> str:
        return "evaluation.batch_size"

    def run(self, worker: Worker, shared: Weights, payloads: Sequence[Any]) -> Outcome[Any]:
        data = Examples.join(worker.blocks.examples_by_span(list(self.spans)))
        key = (self.round, NO_CLIENT, "pooled", self.number)
        with error_context(f"in round {self.round}, {self}"):
            worker.seed_globals("globals", *key)
            share = worker.models[GLOBAL_MODEL].clients.build(data, key, shared, contexts={})
            return Outcome(self.function.bind(worker.algorithm)(share))
