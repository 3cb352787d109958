"""From the sums of one call of `Server.train` to its aggregates: the aggregation rule, the stages, and the schedule."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raysim.algorithms.messages import SERVER, Aggregate, Destination
from raysim.config.effects import Effect
from raysim.core.deltas import DenseDelta
from raysim.core.errors import ConfigError
from raysim.engine.parts import AGGREGATION, SELECTION, without_none
from raysim.engine.server.client_calls import CallTargets
from raysim.engine.server.dispatch import Dispatched
from raysim.engine.server.round_state import RoundState, RunServices, repetition_key
from raysim.engine.server.spool import Spool
from raysim.engine.server.sum_memory import SumMemory
from raysim.engine.work.results import ENGINE, CallResults, UpdateSum
from raysim.systems.schedule import Outlook, Plan
from raysim.updates.aggregators.rows import Updates
from raysim.updates.public_data import PublicData
from raysim.updates.update import ActsOnUpdates, Context, Update, call_hook


class CallCounts(NamedTuple):
    """Where a call stands in its round."""

    asked: int
    """How many clients it has asked, whether or not they report."""
    earlier_calls: int
    earlier_releases: int
    """The most earlier calls that one of its clients was in."""


class Aggregation:
    """The server's half of one call. Each destination's sum takes the same way."""

    def __init__(
        self,
        services: RunServices,
        current: RoundState,
        plan: Plan,
        targets: CallTargets,
        counts: CallCounts,
        public_data: PublicData,
    ) -> None:
        self._services = services
        self._parts = services.experiment.parts
        self._current = current
        self._plan = plan
        self._targets = targets
        self._counts = counts
        self._public_data = public_data
        self.sent = self._parts.sent(targets.weights)
        """The part of the call's model that travels, which every delta is shaped like."""

    def brief_waiting_clients(self, results: CallResults) -> dict[str, Any]:
        """Return what each stage tells the clients that waited, from the results of the others."""
        briefings = {}
        with self._services.running_hook(self._current.number, "brief", *repetition_key(self._counts.earlier_calls)):
            for name, stage in self._parts.stages.items():
                context = self._make_context(name, results, SERVER)
                briefings[name] = stage.brief(context)
                self._current.report(name, context.metrics)
        return without_none(briefings)

    def run(self, dispatched: Dispatched, spool: Spool | None, outlook: Outlook) -> dict[Destination, Aggregate]:
        """Return each destination's aggregate. There is always one for the server, even if nothing was sent there."""
        results = dispatched.results
        aggregates = {}
        selected: set[int] = set()
        # One destination is finished before the next begins, since all of them together may not fit in memory.
        for destination in _sort_destinations(results):
            update_sum = results.update_sums[destination]
            # The server's sum is left out only if all deltas went elsewhere. Otherwise even an empty one needs noise.
            is_active = destination != SERVER or bool(update_sum.clients) or len(results.update_sums) == 1
            update = update_sum.into_mean()
            with self._running_hook("aggregate", destination):
                update = self._apply_rule(update, results, spool, destination)
            selected.update(update.clients)
            if destination == SERVER:
                self._report_server_aggregate(update, results)
            with self._running_hook("stages", destination):
                if is_active:
                    update = self._apply_stages(update, results, destination)
                if destination == SERVER:
                    update = self._close_schedule(update, results, outlook)
            aggregates[destination] = self._complete(update, update_sum, dispatched.sum_memory)
        if self._parts.hostile and self._parts.aggregator.selects:
            self._current.report(ENGINE, {"adversaries_selected": len(self._parts.hostile & selected)})
        return aggregates

    def take_plain_means(self, dispatched: Dispatched) -> dict[Destination, Aggregate]:
        """Return the weighted means as they are, for a round that is run only to time it."""
        aggregates = {}
        for destination in _sort_destinations(dispatched.results):
            update_sum = dispatched.results.update_sums[destination]
            aggregates[destination] = self._complete(update_sum.into_mean(), update_sum, dispatched.sum_memory)
        return aggregates

    def _running_hook(self, purpose: str, destination: Destination) -> AbstractContextManager[None]:
        return self._services.running_hook(self._current.number, purpose, *self._make_call_key(destination))

    def _make_call_key(self, destination: Destination) -> tuple[Any, ...]:
        """Return what tells the draws of this call and this destination from the round's others."""
        repetition = repetition_key(self._counts.earlier_calls)
        return repetition if destination == SERVER else (*repetition, "to", destination)

    def _apply_stages(self, update: Update, results: CallResults, destination: Destination) -> Update:
        for name, stage in reversed(self._parts.stages.items()):
            update = self._call_part(name, stage, "on_server", update, self._make_context(name, results, destination))
        return update

    def _apply_rule(self, mean: Update, results: CallResults, spool: Spool | None, destination: Destination) -> Update:
        if not mean.clients:
            return mean
        rule = self._parts.aggregator
        context = self._make_context(AGGREGATION, results, destination)
        if rule.needs_public_data:
            context.public_data = self._public_data
        if spool is None:
            return self._call_part(AGGREGATION, rule, "combine", Updates.summed(mean), context)
        as_sent = spool.updates(mean, destination)
        prepared = rule.prepared(as_sent, context)  # after any clipping, bucketing and mixing, whose mean is another
        updates = as_sent if prepared is as_sent else prepared.with_mean()
        return self._call_part(AGGREGATION, rule, "combine", updates, context)

    def _call_part(self, name: str, part: ActsOnUpdates, hook: str, argument: Any, context: Context) -> Update:
        update, state = call_hook(part, hook, argument, self._current.part_states.get(name), context)
        self._current.set_part_state(name, state)
        self._current.report(name, context.metrics)
        return update

    def _make_context(self, name: str, results: CallResults, destination: Destination) -> Context:
        parts = self._parts
        seed = self._services.experiment.config.seed
        return Context(
            round=self._current.number,
            client=None,
            weights=self.sent,
            seed_key=(seed, name, self._current.number, *self._make_call_key(destination)),
            notes=results.stage_notes.get(name, {}),
            sums=results.stage_sums.get(name, {}),
            asked=self._counts.asked if parts.may_know_cohort(name) else parts.schedule.federation.cohort,
            notices=self._current.notices,
            is_cut_off=self._plan.is_cut_off,
            earlier_releases=self._counts.earlier_releases,
            planned_releases=parts.train_calls,
            is_partial=self._targets.has_client_subset or len(results.update_sums) > 1,
        )

    def _report_server_aggregate(self, update: Update, results: CallResults) -> None:
        """Record what the rule has made of the updates, before any stage changes that."""
        current = self._current
        if results.diversity:
            current.report(ENGINE, results.diversity.metrics(_vector_of(update), current.previous_aggregate))
        if (
            self._services.experiment.config.diagnostics.every
            and self._targets.model == self._services.experiment.trained_model_name
        ):
            current.aggregate = update.delta.dense()

    def _close_schedule(self, update: Update, results: CallResults, outlook: Outlook) -> Update:
        """Let the schedule hear the clients' losses, and change the server's aggregate and its statistics."""
        schedule = self._parts.schedule
        losses = results.reports.losses if self._parts.compatibility.allows(Effect.READS_LOSSES) else {}
        vector = _vector_of(update)
        delta, state = schedule.checked_close(outlook, vector, losses, self._current.part_states.get(SELECTION))
        self._current.set_part_state(SELECTION, state)
        if len(results.update_sums) > 1 and delta is not vector:
            raise ConfigError(
                f"selection.kind: {schedule.name}.close changes one aggregate, and the method has several."
            )
        statistics = update.statistics
        if self._plan.statistics_share != 1 and statistics is not None:
            old = self.sent.statistics
            statistics = old.lerp(statistics, self._plan.statistics_share).where(old.isfinite(), old)
        return replace(update.with_delta(delta), statistics=statistics)

    def _complete(self, update: Update, update_sum: UpdateSum, sum_memory: SumMemory) -> Aggregate:
        """Return an aggregate of the whole model, from one of the part that was sent."""
        weights = self._targets.weights
        sends = self._parts.sends
        delta = _vector_of(update)
        if sends:
            delta = sends.place(torch.zeros_like(weights.parameters), delta)
        statistics, counters = self._complete_buffers(update, update_sum)
        kept_delta = sum_memory.keep_result(delta, update_sum.delta)
        return Aggregate(kept_delta, update.weight, list(update.clients), statistics, counters)

    def _complete_buffers(self, update: Update, update_sum: UpdateSum) -> tuple[Tensor | None, Tensor | None]:
        """Return an aggregate's statistics and counters, if it is to have any."""
        weights = self._targets.weights
        sends = self._parts.sends
        # Under privacy, the clients' buffers would reach the model without noise.
        if update.statistics is None or not update_sum.clients or self._parts.is_private:
            return None, None
        if not sends:
            return update.statistics, update_sum.counters
        statistics = sends.place(weights.statistics, update.statistics, "statistics")
        return statistics, sends.place(weights.counters, update_sum.counters, "counters")


def _sort_destinations(results: CallResults) -> list[Destination]:
    """Return the destinations with the numbers first, each kind in its order."""
    return sorted(results.update_sums, key=lambda destination: (isinstance(destination, str), destination))


def _vector_of(update: Update) -> Tensor:
    """Return an aggregate's delta as a vector, without a copy where it is one."""
    return update.delta.vector if isinstance(update.delta, DenseDelta) else update.delta.dense()
