"""Timing a round's visits for the simulated clock, by running the round and keeping nothing but their costs."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from raysim.algorithms.messages import Aggregate, Destination
from raysim.core.timing import Cost
from raysim.engine.server.aggregation import Aggregation
from raysim.engine.server.client_calls import CallTargets
from raysim.engine.server.dispatch import Dispatched
from raysim.engine.server.round_server import RoundServer
from raysim.engine.server.round_state import RoundState, RunServices
from raysim.engine.server.spool import Spool
from raysim.engine.work.results import CallResults
from raysim.runs.client_store import VALUE_KINDS, ValueKind
from raysim.runs.journal import Journal
from raysim.systems.schedule import Plan, Visit

_NO_COST = Cost(0, 0, 0)


def time_visits(
    services: RunServices, current: RoundState, server_state: Any, visits: Sequence[Visit]
) -> dict[int, list[Cost]]:
    """Return each client's cost in each of the round's calls. A call that leaves a client out costs it nothing."""
    algorithm = services.experiment.algorithm
    visit_counts = Counter(visit.client for visit in visits)
    called_again = {client for client, count in visit_counts.items() if count > 1 or algorithm.has_own_round()}
    scratch = replace(current, diagnose=False, metrics={}, notices=set())
    plan = Plan(visits, asked=services.experiment.parts.schedule.federation.cohort)
    server = _TimingServer(services, scratch, plan, _ScratchStates(services.journal, called_again))
    # The default round is stopped after its training. Before that, only `reply_to_all` gets the state.
    may_change_state = algorithm.has_own_round() or algorithm.asks_clients()
    with suppress(_TimedError):
        server.run(copy.deepcopy(server_state) if may_change_state else server_state)
    return {client: [costs.get(client, _NO_COST) for costs in server.costs] or [_NO_COST] for client in visit_counts}


class _TimedError(Exception):
    """Ends a round whose last call of clients has been made."""


class _ScratchStates:
    """Client states that are never written to disk. Those of clients that will be called again are kept in memory."""

    def __init__(self, journal: Journal, called_again: set[int]) -> None:
        self._journal = journal
        self._newer: dict[int, dict[str, np.ndarray]] = {client: {} for client in called_again}

    def read_client_values(
        self, clients: list[int], kinds: tuple[ValueKind, ...] = VALUE_KINDS
    ) -> dict[int, dict[str, np.ndarray]]:
        values = self._journal.read_client_values(clients, kinds)
        for client in self._newer.keys() & clients:
            values[client] = values.get(client, {}) | self._newer[client]
        return values

    def write_pending_client_values(self, kind: ValueKind, round_number: int, values: dict[int, Any]) -> None:
        for client in self._newer.keys() & values.keys():
            self._newer[client][kind] = np.frombuffer(values[client], np.uint8)


class _TimingServer(RoundServer):
    """Takes plain means, so that no other part's state changes, and no rule fails for lack of a whole cohort."""

    def __init__(self, services: RunServices, scratch: RoundState, plan: Plan, states: _ScratchStates) -> None:
        super().__init__(services, scratch, plan, None, states)
        self._compatibility = self._parts.compatibility  # these visits are not the round's plan
        self.costs: list[dict[int, Cost]] = []
        """For each call, the cost of each of its clients."""

    def _note_call(self, targets: CallTargets, results: CallResults) -> None:
        super()._note_call(targets, results)
        self.costs.append(results.reports.costs)

    def _aggregate(
        self, aggregation: Aggregation, targets: CallTargets, dispatched: Dispatched, spool: Spool | None
    ) -> dict[Destination, Aggregate]:
        if not self._algorithm.has_own_round():
            raise _TimedError
        return aggregation.take_plain_means(dispatched)
