"""Running a group's clients on a worker: the method's function, then the stages, then the group's sums."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from raysim.algorithms.checks import check_client_update, check_settings_followed, list_destinations, observe_effects
from raysim.algorithms.messages import ClientUpdate
from raysim.config.effects import Effect
from raysim.core.deltas import DenseDelta, all_finite
from raysim.core.errors import ConfigError, error_context
from raysim.core.timing import Cost
from raysim.core.trees import nbytes, tree_leaves
from raysim.data.clients.blocks import Examples
from raysim.engine.parts import METHOD
from raysim.engine.statelessness import AttributeWatch
from raysim.engine.work.clients import ClientKey
from raysim.engine.work.messages import ClientCall, GroupMember, ModelVersion
from raysim.engine.work.results import ENGINE, GroupOutput, SingleUpdate, add_sums
from raysim.engine.work.traffic import Traffic
from raysim.engine.work.worker import Worker
from raysim.runs import codec
from raysim.training.client import Client
from raysim.training.kept_optimizers import KeptOptimizers
from raysim.training.requests import Trained
from raysim.updates.update import Context, Update, call_hook


class GroupRunner:
    """Runs those of a group's clients that start from one version of the model. They add to `output` and `uploads`."""

    def __init__(
        self, worker: Worker, call: ClientCall, version: ModelVersion, output: GroupOutput, uploads: dict[int, Any]
    ) -> None:
        self._worker = worker
        self._algorithm = worker.algorithm
        self._parts = worker.parts
        self._model = worker.models[call.model]
        self._call = call
        self._function = call.function.bind(worker.algorithm)
        self._method_name = type(worker.algorithm).__name__
        self._function_name = f"{self._method_name}.{call.function.name}"
        self._version = version
        self._weights = worker.weights_of(version, call.model)
        self._sent = worker.parts.sent(self._weights)
        self._traffic = Traffic.of(worker.parts, self._sent, version, call.stage_messages, call.asked)
        self._output = output
        self._results = output.results
        self._reports = output.results.reports
        self._uploads = uploads
        self._attributes = AttributeWatch([worker.algorithm, *worker.parts.stages.values()])
        # Seeding the global generators takes as long as a small client's training, so it is done only where needed.
        self._seeds_each_client = (
            call.gather_number is not None
            or worker.algorithm.draws_globally
            or any(stage.draws_globally for stage in worker.parts.stages.values())
            or self._model.trainers.may_draw
            or worker.config.client.loss is not None
            or worker.config.client.has_optimizer_class
        )

    @staticmethod
    def run_clients(runners: list["GroupRunner"], members: list[GroupMember], data: list[Examples]) -> None:
        """Run each member on its data, by its runner. A trainer may pause one client to step several together."""
        first = runners[0]
        shared = [(runner._weights, runner._version.message) for runner in dict.fromkeys(runners)]
        shared_tensors = [leaf for leaf in tree_leaves(shared) if isinstance(leaf, Tensor)]
        edit_counts = [tensor._version for tensor in shared_tensors]
        first._worker.seed_globals("globals", first._call.round)
        run_client = GroupRunner._train_client if first._call.gather_number is None else GroupRunner._gather_from_client
        programs = (partial(run_client, *arguments) for arguments in zip(runners, members, data, strict=True))
        first._model.trainers.run_clients(programs, first._seeds_each_client)
        if edit_counts != [tensor._version for tensor in shared_tensors]:
            raise ConfigError(
                f"{first._function_name}, or a stage, changed client.weights or client.message in place. Other clients "
                "share them."
            )

    def _train_client(self, member: GroupMember, data: Examples) -> None:
        """Run one client's part of `Server.train`."""
        round_number = self._call.round
        key = (round_number, member.id, member.earlier_visits) if member.earlier_visits else (round_number, member.id)
        with error_context(f"in round {round_number}, on client {member.id}"):
            client, contexts = self._build_client(member, data, key)
            template = self._algorithm.init_client(self._weights)
            state = member.load("state", template, self._worker.device)

            with self._keeping_optimizers(member, client):
                update = check_client_update(self._function(client, state), self._function_name)

            effects = observe_effects(self._algorithm, client, update)
            self._parts.compatibility.check(self._method_name, effects)
            check_settings_followed(self._algorithm, client, update)
            self._check_stages_saw_training(client)
            new_state = state if update.state is None else update.state
            self._store_state("state", member, new_state, template, f"{self._method_name}'s client state")
            self._add_extras(client, update)
            self._count_traffic(client, update)
            if update.trained is None:
                self._results.clients_without_delta.append(member.id)
            else:
                for context in contexts.values():
                    context.effects = effects
                self._send_delta(member, client, update, update.trained, contexts)
            self._attributes.check_unchanged()

    def _gather_from_client(self, member: GroupMember, data: Examples) -> None:
        """Run one client's part of `Server.gather`."""
        call = self._call
        key = (
            (call.round, member.id, "ask", call.gather_number) if call.gather_number else (call.round, member.id, "ask")
        )
        with error_context(f"in round {call.round}, asking client {member.id}"):
            client, _ = self._build_client(member, data, key)
            template = self._algorithm.init_client(self._weights)
            state = member.load("state", template, self._worker.device)
            state_name = f"{self._method_name}'s client state"
            state_before = codec.encode(state, template, state_name)

            answer = self._function(client, state)

            if codec.encode(state, template, state_name) != state_before:
                raise ConfigError(f"{self._function_name} changes the client's state, which only training keeps.")
            self._attributes.check_unchanged()
        self._uploads[member.id] = answer
        bytes_down = self._traffic.count_gather_download(client.reply, member.id in call.model_holders)
        cost = Cost(bytes_down, client.passes.examples, nbytes(answer))
        self._reports.bytes_down += cost.bytes_down
        self._reports.bytes_up += cost.bytes_up
        if self._algorithm.traffic(client.id, client.examples):  # which is charged with the training, and covers both
            cost = Cost(0, cost.examples, 0)
        self._reports.costs[member.id] = cost

    def _build_client(self, member: GroupMember, data: Examples, key: ClientKey) -> tuple[Client, dict[str, Context]]:
        if self._seeds_each_client:
            self._worker.seed_globals("globals", *key)
        call = self._call
        contexts = self._model.clients.make_contexts(key, self._sent, call.stage_messages)
        for name, context in contexts.items():
            context.notes = call.stage_notes.get(name, {})
            context.briefing = call.stage_briefings.get(name)
            context.discount = member.discount
            context.kept_values = self._traffic.kept_values[name]
            if self._parts.may_know_cohort(name):
                context.asked = call.asked
                context.largest = call.largest
            else:
                context.asked = self._parts.schedule.federation.cohort
        client = self._model.clients.build(
            data,
            key,
            self._weights,
            contexts=contexts,
            message=self._version.message,
            reply=member.load("reply", None, self._worker.device),
            sent_in=self._version.sent_in,
        )
        return client, contexts

    @contextmanager
    def _keeping_optimizers(self, member: GroupMember, client: Client) -> Iterator[None]:
        """Under `client.keep_state`, give the client the optimizers that this function left, and store the new ones."""
        if not self._worker.config.client.keep_state:
            yield
            return
        states = member.load("optimizer", {}, self._worker.device)
        name = f"{self._call.model}.{self._call.function.name}"
        client.kept_optimizers = KeptOptimizers(states.get(name, []))
        yield
        states[name] = client.kept_optimizers.states
        self._store_state("optimizer", member, states, None, "client.optimizer: its state")

    def _check_stages_saw_training(self, client: Client) -> None:
        if not client.has_own_loop:
            return
        for name, stage in self._parts.stages.items():
            if stage.overrides("on_request"):
                raise ConfigError(
                    f"{name}: {type(stage).__name__} acts on calls of client.train, and would miss the loop that "
                    f"{self._method_name} trains in."
                )

    def _store_state(self, kind: str, member: GroupMember, state: Any, template: Any, name: str) -> None:
        if state is not None:
            content = np.frombuffer(codec.encode(state, template, name), np.uint8)
            self._output.new_states.setdefault(kind, {})[member.id] = content

    def _add_extras(self, client: Client, update: ClientUpdate) -> None:
        """Take all of an update that does not go through the stages."""
        self._reports.add_metrics(METHOD, update.metrics)
        add_sums(self._results.sums, update.sums)
        if update.upload is not None:
            self._uploads[client.id] = update.upload

    def _count_traffic(self, client: Client, update: ClientUpdate) -> None:
        traffic = self._traffic
        bytes_down = traffic.count_download(update, client.reply, client.id in self._call.model_holders)
        bytes_up = traffic.count_upload(update, client.id)
        self._reports.bytes_down += bytes_down + traffic.overhead_down
        self._reports.bytes_up += bytes_up + traffic.overhead_up
        if self._worker.costs:
            self._report_cost(client, bytes_down, bytes_up)

    def _report_cost(self, client: Client, bytes_down: int, bytes_up: int) -> None:
        """Tell the simulated clock what the client's work has cost, or hold it to the forecast that the clock used."""
        costs = self._worker.costs
        assert costs is not None
        traffic = self._traffic
        bytes_down, bytes_up = self._algorithm.traffic(client.id, client.examples) or (bytes_down, bytes_up)
        cost = Cost(bytes_down, client.passes.examples, bytes_up)
        if not costs.is_exact:
            self._reports.costs[client.id] = cost.plus_bytes(traffic.overhead_down, traffic.overhead_up)
            return
        forecast = costs.forecast(
            self._algorithm,
            self._worker.workload,
            self._version.sent_in,
            client.id,
            client.examples,
            traffic.default_download,
        )
        if cost != forecast:
            raise ConfigError(
                f"{self._method_name} sets fixed_work, but in round {client.round} client {client.id} had {cost}, and "
                f"the simulated clock counted {forecast}. Remove fixed_work, so that the clock measures each client."
            )

    def _send_delta(
        self,
        member: GroupMember,
        client: Client,
        returned: ClientUpdate,
        trained: Trained,
        contexts: dict[str, Context],
    ) -> None:
        """Pass a client's delta through the stages, and add it to the sum of each destination."""
        # The method may have edited the trained weights or the delta. What it has changed is what is sent.
        delta, buffers = trained.reconciled(self._weights).as_sent()
        statistics = buffers.statistics
        counters = buffers.counters
        sends = self._parts.sends
        if sends:
            delta = DenseDelta(sends.pick(delta.dense()))
            statistics = sends.pick(statistics, "statistics")
            counters = sends.pick(counters, "counters")
        if self._results.diversity:
            self._results.diversity.include(delta.dense())

        update = Update(delta.scaled(returned.scale), statistics, returned.weight_for(client), (member.id,))
        if contexts:
            update = self._run_stages(member, update, contexts)
        if returned.derived:
            add_sums(self._results.sums, returned.derived(update.delta.dense()))

        is_added = self._add_update(update, counters, client, returned)
        self._report_loss(client, returned, trained.loss, is_added)

    def _run_stages(self, member: GroupMember, update: Update, contexts: dict[str, Context]) -> Update:
        template = self._parts.init_client(self._sent)
        states = member.load("stage", template, self._worker.device)
        for index, (name, stage) in enumerate(self._parts.stages.items()):
            context = contexts[name]
            update, state = call_hook(stage, "on_client", update, states.get(name), context)
            if update.statistics is None:
                update = replace(update, statistics=self._sent.statistics)
            if state is not None:
                states[name] = state
            self._check_stage_effects(index, type(stage).__name__, update, context)
            if context.kept_values is not None and not stage.overrides("nbytes"):
                _check_still_sparse(type(stage).__name__, update, context.kept_values)
            self._collect_from_context(name, member.id, context)
        self._store_state("stage", member, states or None, template, "a client's state")
        return update

    def _check_stage_effects(self, index: int, stage_name: str, update: Update, context: Context) -> None:
        effects = []
        if context.sums or context.note is not None:
            effects.append(Effect.NOTES)
        if update.weight != 1:
            effects.append(Effect.UNEQUAL_WEIGHTS)
        self._parts.compatibility.check(stage_name, effects, index)

    def _collect_from_context(self, name: str, client: int, context: Context) -> None:
        """Take what a stage has put into its context."""
        self._reports.add_metrics(name, context.metrics)
        self._reports.notices |= context.notices
        if context.sums:
            add_sums(self._results.stage_sums.setdefault(name, {}), context.sums)
        if context.note is not None:
            self._results.stage_notes.setdefault(name, {})[client] = context.note

    def _add_update(self, update: Update, counters: Tensor, client: Client, returned: ClientUpdate) -> bool:
        """Add an update to its destinations' sums. Return False if a robust rule must not see it."""
        factors = list_destinations(returned)
        if not self._parts.aggregator.adds:
            delta = update.delta.dense()
            statistics = self._sent.statistics if update.statistics is None else update.statistics
            if not self._is_valid(delta, statistics):
                return False
            update = update.with_delta(delta)
            weights = {destination: update.weight * factor for destination, factor in factors.items()}
            self._output.single_updates.append(SingleUpdate(client.id, weights, delta, statistics))
        buffer_weight = returned.buffer_weight_for(client)
        for destination, factor in factors.items():
            update_sum = self._results.sum_at(destination, self._sent)
            update_sum.add_update(update, update.weight * factor, counters, buffer_weight * factor)
        return True

    def _is_valid(self, delta: Tensor, statistics: Tensor) -> bool:
        """Return whether an update is finite, and has no negative variance."""
        must_be_finite = self._sent.statistics.isfinite()  # a buffer may hold infinities on purpose
        if not (all_finite(delta) and all_finite(statistics[must_be_finite])):
            return False
        variances = self._parts.variances
        return variances is None or not (statistics.cpu()[variances] < 0).any()

    def _report_loss(self, client: Client, returned: ClientUpdate, loss: float, is_added: bool) -> None:
        """Record the training loss. One that is not finite ends the run, unless something can cope with the update."""
        self._reports.losses[client.id] = loss
        # A robust rule, a method that reads single uploads, and clipping can each ignore a client that has gone wrong.
        is_tolerated = not self._parts.aggregator.adds or returned.upload is not None or self._parts.is_private
        ignores_loss = is_tolerated and not math.isfinite(loss)
        if ignores_loss or not is_added:
            self._reports.non_finite += 1
        if not ignores_loss and client.id not in self._parts.hostile:
            self._reports.add_metrics(ENGINE, {"local_loss": loss}, client.size)


def _check_still_sparse(stage_name: str, update: Update, kept_values: int) -> None:
    """Refuse a stage that sends more values than the bytes are counted for."""
    if not isinstance(update.delta, DenseDelta) or not all_finite(update.delta.vector):
        return
    count = int(update.delta.vector.count_nonzero())
    if count > kept_values:
        raise ConfigError(
            f"stages: {stage_name} sends {count:,} values, where the stages before it have kept {kept_values:,}. "
            "Give it a position below raysim.Position.COMPRESSION, or an nbytes of its own."
        )
