"""The `Server` that a method's `run_round` calls."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from raysim.algorithms.messages import GLOBAL_MODEL, SERVER, Aggregate, ClientUpdate, Destination, Round
from raysim.algorithms.server import Default, Result, Server, StartingWeights
from raysim.config.effects import Effect
from raysim.core.errors import ConfigError
from raysim.core.trees import tree_leaves
from raysim.core.weights import Weights
from raysim.engine.faults import diverged
from raysim.engine.server.aggregation import Aggregation, CallCounts
from raysim.engine.server.client_calls import CallArguments, CallTargets, choose_targets
from raysim.engine.server.client_values import ClientValues
from raysim.engine.server.dispatch import ClientStates, Dispatched, Dispatcher, EarlyJobs
from raysim.engine.server.public_data import PublicDataOnWorkers
from raysim.engine.server.round_state import RoundState, RunServices, repetition_key
from raysim.engine.server.spool import Spool
from raysim.engine.server.worker_calls import RemoteUploads, WorkerCalls
from raysim.engine.work.messages import AlgorithmFunction, ClientCall
from raysim.engine.work.results import ENGINE, CallResults, ClientReports
from raysim.systems.schedule import Outlook, Plan
from raysim.training.client import Client


class RoundServer(Server):
    """Carries out a round's calls, and adds up what they cost."""

    def __init__(
        self,
        services: RunServices,
        current: RoundState,
        plan: Plan,
        outlook: Outlook | None,
        states: ClientStates | None = None,
        early_jobs: EarlyJobs | None = None,
    ) -> None:
        """The schedule hears of the round through `outlook`. `states` replaces the run's own store of client states.

        `early_jobs` are those that `start_stale_clients` has started for this round.
        """
        self.round = current.number
        self.weights = current.weights
        self.reports = ClientReports()
        """What the clients have reported, over all the calls."""
        self.weights_with_new_buffers = current.weights
        """The round's model with the buffers of the latest aggregate, which a method's bare parameters get."""
        self.has_partial_buffers = False
        """Whether those buffers leave out clients that an earlier call has trained."""
        self.has_uploads = False

        self._services = services
        self._algorithm = services.experiment.algorithm
        self._parts = services.experiment.parts
        self._current = current
        self._plan = plan
        self._outlook = outlook
        self._compatibility = self._parts.compatibility
        declaration = plan.declare(self._parts.schedule.name, current.newest_version)
        if declaration.effects or declaration.refuses:
            self._compatibility = self._compatibility.including(declaration)
        states = states or services.journal
        self._dispatcher = Dispatcher(services, states, current.newest_version, early_jobs or {})
        self.client_values = ClientValues(services, states, current.number, current.weights)
        self._workers = WorkerCalls(services, current.number, current.weights)
        self._public_data = PublicDataOnWorkers(services, current.number)
        self._train_calls = 0
        self._gather_calls = 0
        self._visit_counts: Counter[int] = Counter()
        self._calls_by_client: Counter[int] = Counter()
        self._buffer_sources: set[int] = set()
        self._model_holders: set[int] = set()
        self._has_delta = False
        self._has_update = False
        self._failure: Exception | None = None

    def run(self, state: Any) -> Any:
        """Run the method's round, and return what it returns."""
        edits_before = _count_edits(self.weights)
        try:
            with self._services.running_hook(self.round, "round"):
                update = self._algorithm.run_round(self, state)
        except Exception:
            if self._failure is None:
                raise
        # A call that failed must end the attempt as itself, even if the method has caught the exception.
        if self._failure is not None:
            raise self._failure
        if self._algorithm.has_own_round() and _count_edits(self.weights) != edits_before:
            raise ConfigError(
                f"{type(self._algorithm).__name__}.run_round changes server.weights in place, which the round may need "
                "again. Make new weights, as with_parameters does."
            )
        if self.round == 1 and self._visit_counts and not self._has_delta:
            self._check([Effect.NO_DELTA])
        return update

    def start_stale_clients(self, busy_clients: set[int]) -> EarlyJobs:
        """Start a plain round's clients with old versions, while the round before it is training `busy_clients`."""
        return self._start_early(busy_clients, has_newest_version=False)

    def start_first_clients(self) -> EarlyJobs:
        """Start as many of a plain round's clients as the workers have room for. The round before it has ended."""
        return self._start_early(set(), has_newest_version=True)

    def _start_early(self, busy_clients: set[int], has_newest_version: bool) -> EarlyJobs:
        experiment = self._services.experiment
        targets = choose_targets(experiment, self._current, list(self._plan.visits), CallArguments(), False)
        call = self._describe_call(self._algorithm.train_client, targets)
        like = self._parts.sent(targets.weights)
        return self._dispatcher.start_groups_early(call, targets.visits, like, busy_clients, has_newest_version)

    def count_server_examples(self) -> int:
        """Return the examples that the simulated clock charges the server for."""
        declared = self._algorithm.server_passes() * self._count_cohort_examples() if self._has_update else 0
        return max(self._workers.examples, declared) + self._public_data.examples

    @property
    def cohort(self) -> list[int]:
        with self._noting_failure():
            self._check([Effect.SEES_COHORT])
        return sorted({visit.client for visit in self._plan.visits})

    def train(
        self,
        function: Callable[[Client, Any], ClientUpdate],
        message: Any = Default.BROADCAST,
        *,
        start: StartingWeights = None,
        clients: Iterable[int] | None = None,
        model: str | None = None,
    ) -> Round:
        with self._noting_failure():
            targets = self._choose_targets(CallArguments(message, start, clients, model), is_gather=False)
            call = self._describe_call(function, targets)
            counts = CallCounts(call.asked, self._train_calls, self._count_earlier_releases(targets))
            aggregation = Aggregation(self._services, self._current, self._plan, targets, counts, self._public_data)
            with nullcontext() if self._parts.aggregator.adds else self._services.journal.open_scratch_file() as file:
                spool = Spool(file, aggregation.sent.parameters) if file else None
                dispatched = self._dispatcher.train(
                    call,
                    targets.visits,
                    self._visit_counts,
                    aggregation.sent,
                    spool,
                    aggregation.brief_waiting_clients,
                )
                self._note_call(targets, dispatched.results)
                aggregates = self._aggregate(aggregation, targets, dispatched, spool)
            results = self._make_round(targets, dispatched, aggregates)
            self._note_training(targets, dispatched, results)
            self._services.seed_globals(self.round, "server", *repetition_key(self._train_calls))
            self._train_calls += 1
            return results

    def gather(
        self,
        function: Callable[[Client, Any], Result],
        message: Any = Default.BROADCAST,
        *,
        start: StartingWeights = None,
        clients: Iterable[int] | None = None,
        model: str | None = None,
    ) -> dict[int, Result]:
        with self._noting_failure():
            targets = self._choose_targets(CallArguments(message, start, clients, model), is_gather=True)
            call = replace(self._describe_call(function, targets), gather_number=self._gather_calls, diagnose=False)
            dispatched = self._dispatcher.gather(call, targets.visits)
            self._note_call(targets, dispatched.results)
            answers = RemoteUploads(self._services.pool, dispatched.upload_refs).fetched
            self._services.seed_globals(self.round, "reply", *repetition_key(self._gather_calls))
            self._gather_calls += 1
            return answers

    def reply(self, client: int, value: Any) -> None:
        with self._noting_failure():
            self.client_values.write_reply(client, value)

    def notify(self, message: str) -> None:
        self._current.notices.add(message)

    def read_reply(self, client: int) -> Any:
        with self._noting_failure():
            return self.client_values.read_reply(client)

    def read_state(self, client: int) -> Any:
        with self._noting_failure():
            return self.client_values.read_state(client)

    def gather_pooled(self, function: Callable[[Client], Result]) -> list[Result]:
        with self._noting_failure():
            return self._workers.gather_pooled(function)

    def on_worker(self, function: Callable[..., Result], *arguments: Any) -> Result:
        with self._noting_failure():
            return self._workers.on_worker(function, arguments, self._count_cohort_examples())

    def _choose_targets(self, arguments: CallArguments, is_gather: bool) -> CallTargets:
        """Work out who is called, and refuse a call that another part cannot work with."""
        experiment = self._services.experiment
        if is_gather:
            self._check([Effect.GATHERS])
        elif self._train_calls:
            self._check([Effect.CUSTOM_CALLS])
        may_leave_cohort = is_gather and not experiment.config.is_timed
        targets = choose_targets(experiment, self._current, list(self._plan.visits), arguments, may_leave_cohort)
        self._check(targets.effects)
        assumes_plain_call = experiment.costs and experiment.costs.is_exact and not self._algorithm.times_own_round()
        if assumes_plain_call and (is_gather or self._train_calls or targets.effects):
            raise ConfigError(
                f"{type(self._algorithm).__name__} sets fixed_work, but round {self.round} is more than one plain call "
                "of server.train. Remove fixed_work, so that the simulated clock measures each call."
            )
        return targets

    def _describe_call(self, function: Callable[..., Any], targets: CallTargets) -> ClientCall:
        asked_clients = [visit.client for visit in targets.visits]
        if not targets.has_client_subset:
            asked_clients += self._plan.lost
        asked = len(asked_clients) if targets.has_client_subset or self._plan.asked is None else self._plan.asked
        return ClientCall(
            round=self.round,
            function=AlgorithmFunction.of(function, self._algorithm),
            model=targets.model,
            versions=targets.versions,
            model_holders=frozenset(self._model_holders if targets.starts_from_broadcast else ()),
            diagnose=self._current.diagnose and targets.model == GLOBAL_MODEL and not targets.has_client_subset,
            stage_messages=self._current.stage_messages,
            asked=asked,
            largest=self._find_largest_size(asked_clients),
        )

    def _find_largest_size(self, clients: list[int]) -> int:
        """Return the most examples of any of these clients, or for text the most tokens. Only stages read it."""
        if not self._parts.stages:
            return 0
        data = self._algorithm.setup.data
        examples = max(self._services.clients.client_sizes(clients), default=0)
        return examples * data.input_shape[0] if data.is_text else examples

    def _note_call(self, targets: CallTargets, results: CallResults) -> None:
        self.reports.add(results.reports)
        if targets.starts_from_broadcast:
            self._model_holders.update(visit.client for visit in targets.visits)

    def _aggregate(
        self, aggregation: Aggregation, targets: CallTargets, dispatched: Dispatched, spool: Spool | None
    ) -> dict[Destination, Aggregate]:
        """Check what the clients have sent, and combine it."""
        results = dispatched.results
        if results.update_sums.keys() - {SERVER}:
            self._check([Effect.DESTINATIONS])
        if dispatched.upload_refs and len({visit.client for visit in targets.visits}) < len(targets.visits):
            raise ConfigError(
                f"selection.kind: it asks a client twice in a round, and {type(self._algorithm).__name__} has room for "
                "one upload a client."
            )
        self._check_training_loss(results.reports)
        assert self._outlook is not None
        return aggregation.run(dispatched, spool, self._outlook)

    def _check_training_loss(self, reports: ClientReports) -> None:
        if self._parts.is_private:  # one client's data must not be able to end the run
            return
        has_honest_client = any(client not in self._parts.hostile for client in reports.losses)
        loss = reports.mean_metrics().get((ENGINE, "local_loss"), math.nan)
        if has_honest_client and not math.isfinite(loss):
            raise diverged(self.round, "the clients' training loss")

    def _make_round(
        self, targets: CallTargets, dispatched: Dispatched, aggregates: dict[Destination, Aggregate]
    ) -> Round:
        """Return a call's results as the method gets them."""
        # Under privacy an aggregate has a weight, but names no clients.
        means = {key: aggregate for key, aggregate in aggregates.items() if aggregate.clients or aggregate.weight}
        at_server = aggregates[SERVER]
        if means and SERVER not in means:
            at_server = Aggregate.weighted_mean(list(means.values()))

        # Where clients have a model of their own, the method's step is still one of the run's model.
        steps_other_model = targets.starts_from_broadcast and targets.model != GLOBAL_MODEL
        weights = self.weights if steps_other_model else targets.weights
        statistics = weights.statistics if steps_other_model else at_server.with_buffers(weights).statistics
        if targets.model == GLOBAL_MODEL and means:
            self._keep_buffers(at_server.with_buffers(weights), targets)

        uploads = RemoteUploads(self._services.pool, dispatched.upload_refs)
        return Round(
            number=self.round,
            cohort=_list_senders(means, dispatched.results.clients_without_delta),
            weights=weights,
            mean_delta=at_server.delta,
            weight=at_server.weight,
            sums=dispatched.results.sums,
            uploads=uploads if self._algorithm.server_trains else uploads.fetched,
            statistics=statistics,
            means=means,
        )

    def _note_training(self, targets: CallTargets, dispatched: Dispatched, results: Round) -> None:
        """Keep what the round's later calls, and its end, need to know of a call of `train`."""
        self.has_uploads |= bool(dispatched.upload_refs)
        self._has_delta |= bool(dispatched.results.reports.losses)
        self._has_update |= not results.is_empty
        self._visit_counts.update(visit.client for visit in targets.visits)
        self._calls_by_client.update({visit.client for visit in targets.visits})

    def _keep_buffers(self, with_buffers: Weights, targets: CallTargets) -> None:
        """Keep a call's aggregate buffers, for a method that returns bare parameters."""
        self.weights_with_new_buffers = with_buffers
        called = {visit.client for visit in targets.visits}
        self.has_partial_buffers = bool(with_buffers.statistics.numel()) and not self._buffer_sources <= called
        self._buffer_sources |= called

    def _count_earlier_releases(self, targets: CallTargets) -> int:
        """Return the most earlier calls that one of this call's clients was in, for the privacy accountant."""
        if self._compatibility.has(Effect.SECRET_COHORT):  # which clients came must decide nothing
            return self._train_calls
        return max((self._calls_by_client[visit.client] for visit in targets.visits), default=0)

    def _count_cohort_examples(self) -> int:
        return sum(self._services.clients.client_sizes(list(self._visit_counts)))

    def _check(self, effects: list[Effect]) -> None:
        self._compatibility.check(type(self._algorithm).__name__, effects)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error
            raise


def _count_edits(weights: Weights) -> list[int]:
    """Return how often each vector has been changed in place, as PyTorch counts it."""
    return [vector._version for vector in tree_leaves(weights)]


def _list_senders(means: dict[Destination, Aggregate], clients_without_delta: list[int]) -> list[int]:
    """Return the clients whose updates count. In a plain call they are the aggregate's, with any repeats."""
    if means.keys() == {SERVER} and not clients_without_delta:
        return means[SERVER].clients
    senders = {client for aggregate in means.values() for client in aggregate.clients}
    return sorted(senders.union(clients_without_delta))
