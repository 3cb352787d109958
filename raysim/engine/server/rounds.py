"""One round: the schedule plans it, the method runs it, and its results are committed."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from raysim.algorithms.checks import check_server_update
from raysim.algorithms.messages import GLOBAL_MODEL, ServerUpdate
from raysim.config.effects import Effect
from raysim.core.deltas import all_finite
from raysim.core.errors import ConfigError, RaysimError
from raysim.core.trees import tree_leaves
from raysim.core.weights import Weights
from raysim.engine.faults import diverged
from raysim.engine.parts import METHOD, SELECTION
from raysim.engine.server.dispatch import EarlyJobs
from raysim.engine.server.foresight import ForeseenRound, foresee_next_round
from raysim.engine.server.outlook import build_outlook
from raysim.engine.server.round_server import RoundServer
from raysim.engine.server.round_state import RoundState, RunServices
from raysim.engine.server.timing import time_visits
from raysim.engine.statelessness import AttributeWatch
from raysim.engine.work.messages import ModelVersion
from raysim.engine.work.results import ENGINE, ClientReports
from raysim.runs.checkpoints import Checkpoint
from raysim.runs.metrics_log import Row
from raysim.systems.schedule import Outlook, Plan

# The relative error that a weighted mean of equal float32 values may have.
_ROUNDING = 2e-6


class _BegunRound(NamedTuple):
    """A round that has its plan."""

    before: Checkpoint
    current: RoundState
    outlook: Outlook
    plan: Plan
    early_jobs: EarlyJobs
    attributes: AttributeWatch


class RoundRunner:
    """Leads from one checkpoint to the next. It changes nothing that lasts until the method has returned."""

    def __init__(self, services: RunServices) -> None:
        self._services = services
        self._algorithm = services.experiment.algorithm
        self._parts = services.experiment.parts
        self._schedule = services.experiment.parts.schedule
        # A buffer may hold infinities on purpose, as an attention mask does.
        self._finite_statistics = services.experiment.model.weights.statistics.isfinite()
        self._foreseen: ForeseenRound | None = None
        self._begun: _BegunRound | None = None

    def run_round(self, before: Checkpoint, is_diagnosed: Callable[[int], bool]) -> tuple[Checkpoint, RoundState]:
        """Return the checkpoint after the next round, and that round's metrics and notices."""
        self._services.journal.discard_staged_clients()  # which an earlier attempt at this round may have left
        begun = self._begun if self._begun and self._begun.before is before else self._begin(before, is_diagnosed)
        self._begun = None
        _, current, outlook, plan, early_jobs, attributes = begun
        server = RoundServer(self._services, current, plan, outlook, early_jobs=early_jobs)
        update = self._run_method(server, current, plan, before)
        weights = self._make_new_weights(server, current, update)

        if self._runs_out_of_time(server, current, plan):  # the server's step never ends, so it is discarded
            weights = current.weights
            update = ServerUpdate(weights)
        attributes.check_unchanged()
        for client, reply in update.replies.items():
            server.client_values.write_reply(client, reply)
        self._services.journal.commit_clients()

        self._report_clients(current, plan, outlook, server.reports)
        current.report(METHOD, update.metrics)
        kept_versions = [
            (number, current.versions[number].weights, current.versions[number].message) for number in plan.keep
        ]
        state = before.state if update.state is None else update.state
        return Checkpoint(
            current.number, weights, state, current.aggregate, current.part_states, kept_versions
        ), current

    def start_next_round(self, before: Checkpoint, is_diagnosed: Callable[[int], bool]) -> None:
        """Give the workers the first jobs of the round after `before`, so that they need not wait for a checkpoint."""
        services = self._services
        if not services.pool.runs_ahead or services.is_foreseeable or self._algorithm.has_own_round():
            return
        with suppress(RaysimError):  # the round itself will meet it again, after the checkpoint
            begun = self._begin(before, is_diagnosed)
            server = RoundServer(services, begun.current, begun.plan, begun.outlook)
            self._begun = begun._replace(early_jobs=server.start_first_clients())

    def _begin(self, before: Checkpoint, is_diagnosed: Callable[[int], bool]) -> _BegunRound:
        attributes = AttributeWatch([self._algorithm, *self._parts.list_all()])
        with self._services.running_hook(before.round + 1, "broadcast"):
            current = self._make_round_state(before, is_diagnosed(before.round + 1))
            foreseen = self._foreseen if self._foreseen and self._foreseen.holds_for(current) else None
            outlook = build_outlook(
                self._services, current, partial(time_visits, self._services, current, before.state)
            )
            plan = self._plan_round(current, outlook, foreseen)
            self._retain_versions(current, plan)
            self._foreseen = foresee_next_round(self._services, current, plan, is_diagnosed(current.number + 1))
        return _BegunRound(before, current, outlook, plan, foreseen.jobs if foreseen else {}, attributes)

    def _make_round_state(self, before: Checkpoint, diagnose: bool) -> RoundState:
        weights = self._algorithm.before_round(before.weights)
        # Clients with a model of their own never get the run's.
        is_sent = self._services.experiment.trained_model_name == GLOBAL_MODEL
        newest = (before.round, weights if is_sent else None, self._algorithm.broadcast(before.state))
        travels = is_sent and self._algorithm.traits.global_model
        versions = {
            number: ModelVersion(version_weights, message, sent_in=number + 1, travels=travels)
            for number, version_weights, message in (*before.versions, newest)
        }
        part_states = copy.deepcopy(before.parts)
        return RoundState(
            number=before.round + 1,
            weights=weights,
            versions=versions,
            stage_messages=self._parts.broadcast(part_states),
            part_states=part_states,
            diagnose=diagnose,
            previous_aggregate=before.aggregate,
        )

    def _plan_round(self, current: RoundState, outlook: Outlook, foreseen: ForeseenRound | None) -> Plan:
        if foreseen:
            plan = foreseen.plan
            state = foreseen.new_schedule_state
        else:
            plan, state = self._schedule.checked_plan(outlook, current.part_states.get(SELECTION))
        current.set_part_state(SELECTION, state)
        current.report(SELECTION, plan.metrics)
        return plan

    def _retain_versions(self, current: RoundState, plan: Plan) -> None:
        """Have the workers keep the versions that several rounds start from. The newest have the most clients."""
        numbers = sorted({*plan.keep, *current.versions.keys() - {current.newest_version}}, reverse=True)
        versions = [current.versions[number].weights for number in numbers]
        self._services.pool.retain([weights for weights in versions if weights is not None])

    def _run_method(self, server: RoundServer, current: RoundState, plan: Plan, before: Checkpoint) -> ServerUpdate:
        # Under noise at the server, even a round that nobody joins must look like any other.
        needs_empty_round = self._parts.compatibility.has(Effect.SECRET_COHORT) and not plan.is_cut_off
        if self._algorithm.has_own_round() and not (plan.visits or needs_empty_round):
            server.train(self._algorithm.train_client)  # which calls nobody, but lets the other parts see the round
            return ServerUpdate(current.weights)
        update = server.run(before.state)
        return check_server_update(update, self._hook_name, current.weights, self._services.clients.clients)

    def _make_new_weights(self, server: RoundServer, current: RoundState, update: ServerUpdate) -> Weights:
        """Return the method's new model with its buffers, once that is known to be sound."""
        old = current.weights
        weights = update.model
        if isinstance(weights, Tensor):
            if server.has_partial_buffers and update.statistics is None:
                raise ConfigError(
                    f"{self._hook_name} returns bare parameters, which would get the running statistics of the last "
                    "call's clients alone. Return whole weights, or ServerUpdate(..., statistics=...)."
                )
            weights = server.weights_with_new_buffers.with_parameters(weights)
        if update.statistics is not None:
            weights = replace(weights, statistics=update.statistics)
        elif server.has_uploads and isinstance(update.model, Tensor) and not weights.statistics.equal(old.statistics):
            current.notices.add(
                f"{type(self._algorithm).__name__} reads single uploads, but the model's running statistics are still "
                "a plain mean, which one client can spoil. Return them as ServerUpdate(..., statistics=...), or use "
                "aggregation.rule."
            )
        if not (all_finite(weights.parameters) and all_finite(weights.statistics[self._finite_statistics])):
            raise diverged(current.number, "a weight")
        return self._restore_unsent_part(weights, old)

    def _restore_unsent_part(self, weights: Weights, old: Weights) -> Weights:
        """Return the weights with the unsent part exactly as it was, since a mean of copies may have rounded it."""
        if not self._parts.sends:
            return weights
        unsent = ~self._parts.sends
        old_values = unsent.take(old)
        for new_vector, old_vector in zip(tree_leaves(unsent.take(weights)), tree_leaves(old_values), strict=True):
            if not torch.allclose(new_vector, old_vector, rtol=_ROUNDING, atol=0):
                raise ConfigError(
                    f"{self._hook_name} changed the model outside `sends`, which no client would receive."
                )
        return unsent.put(weights, old_values)

    def _runs_out_of_time(self, server: RoundServer, current: RoundState, plan: Plan) -> bool:
        """Charge the server's work to the simulated clock, and return whether the time ran out during that work."""
        ended, state = self._schedule.charge_server(
            plan, server.count_server_examples(), current.part_states.get(SELECTION)
        )
        current.set_part_state(SELECTION, state)
        current.report(SELECTION, ended.metrics)
        return ended.is_cut_off and not plan.is_cut_off

    def _report_clients(self, current: RoundState, plan: Plan, outlook: Outlook, reports: ClientReports) -> None:
        cohort = sorted(visit.client for visit in plan.visits)
        row: Row = {"round": current.number, "cohort": cohort, "bytes_up": 0, "bytes_down": 0}
        if self._algorithm.traits.federated:
            wasted_downloads = sum(outlook.cost(client).bytes_down for client in plan.list_idle_downloads())
            row["bytes_up"] = reports.bytes_up
            row["bytes_down"] = reports.bytes_down + wasted_downloads
        if plan.timeline:
            row["timeline"] = [list(span) for span in plan.timeline]
        if reports.non_finite or not self._parts.aggregator.adds:
            row["non_finite_clients"] = reports.non_finite
        if reports.non_finite:
            current.notices.add(
                "Some updates are not finite, or have a negative variance. The metric non_finite_clients counts them."
            )
        if self._parts.hostile:
            row["adversaries"] = sum(client in self._parts.hostile for client in cohort)
        current.metrics |= reports.mean_metrics()
        current.report(ENGINE, row)
        current.notices |= reports.notices

    @property
    def _hook_name(self) -> str:
        """The hook that returns a round's update, for messages."""
        hook = "run_round" if self._algorithm.has_own_round() else "update_server"
        return f"{type(self._algorithm).__name__}.{hook}"
