"""The dry run: the method's round 0 with one made-up client and no training, to learn what it will ask for.

Its record chooses the trainer, forecasts costs for the simulated clock, and shows effects that must be refused.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from raysim.algorithms.base import Algorithm
from raysim.algorithms.checks import check_client_update, list_destinations, observe_effects
from raysim.algorithms.messages import CLIENT_MODEL, GLOBAL_MODEL, Aggregate, ClientUpdate, Round
from raysim.algorithms.server import Default, Result, Server, StartingWeights
from raysim.config.effects import Effect
from raysim.core.environment import CPU, seed_globals
from raysim.core.errors import shorten_message
from raysim.core.trees import map_tensors
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.engine.costs import Costs
from raysim.engine.experiment import Experiment
from raysim.engine.launch.dry_client import DryClient, make_up_result
from raysim.engine.statelessness import AttributeWatch, is_users_part
from raysim.engine.work.clients import ClientBuilder
from raysim.engine.work.messages import ModelVersion
from raysim.engine.work.traffic import Traffic
from raysim.training.client import Client
from raysim.training.compute_cost import ComputeCost
from raysim.training.requests import Request, Trained
from raysim.training.workload import Workload, find_most_epochs

# A loop that waits for the loss to fall would never end on made-up results.
_MOST_REQUESTS_A_CALL = 16
_MOST_CALLS = 64
# The second try is numbered 2, since a method may take round 1 for a client's first.
_ROUND_NUMBERS = (0, 2)


@dataclass
class DryRun:
    """What the dry run has shown."""

    requests: list[Request] = field(default_factory=list)
    """What the client has asked a trainer for."""
    failure: str | None = None
    """The exception that ended it early. Unless the made-up results caused it, round 1 will raise it again."""
    uses_module: bool = False
    """Whether the client has asked for a module."""
    has_read_inputs: bool = False
    """Whether the client has gone through its data by itself."""
    holds_copies: bool = False
    """Whether a client that waits for its group holds vectors of the model's size."""
    has_destinations: bool = False
    """Whether deltas go elsewhere than to the server, so that a group may have a sum for each of its clients."""
    uses_server_worker: bool = False
    """Whether the server computes on a worker."""
    train_calls: int = 0
    """The most calls of `Server.train` that one client was in, in a round."""
    costs: Costs | None = None


def run_dry(
    experiment: Experiment, client_size: int | None = None, rounds: int = 1, most_requests: int = _MOST_REQUESTS_A_CALL
) -> DryRun:
    """Try the method on a client that is by default as large as the largest, so that its requests are the hardest.

    In a second of `rounds`, the client has the state that the first left, and may ask for more.
    """
    server = _DryServer(experiment, client_size or experiment.largest_client, most_requests)
    attributes = AttributeWatch([])
    try:
        seed_globals(0, CPU)
        state = server.begin()
        attributes = AttributeWatch([server.algorithm])
        for round_number in _ROUND_NUMBERS[:rounds]:
            server.try_round(round_number, state)
    except Exception as error:
        server.record.failure = shorten_message(f"{type(error).__name__}: {error}")
    attributes.check_unchanged()
    experiment.parts.compatibility.check(type(experiment.algorithm).__name__, server.effects)
    return server.finish()


class _EndOfRoundError(Exception):
    """Ends a round whose rest could tell nothing more about its clients."""


class _TooLongError(Exception):
    """Ends a dry run that goes on and on."""


class _DryServer(Server):
    """A server whose cohort is client 0, which it runs in this process."""

    def __init__(self, experiment: Experiment, client_size: int, most_requests: int) -> None:
        self.round = 0
        self.weights = map_tensors(Tensor.clone, experiment.model.weights)
        self.algorithm: Algorithm = experiment.algorithm
        self.record = DryRun(uses_server_worker=experiment.algorithm.server_trains)
        self.effects: list[Effect] = []
        self._experiment = experiment
        self._parts = experiment.parts
        self._data = _repeat_first_example(experiment, client_size)
        self._most_requests = most_requests
        self._message: Any = None
        self._client_states: dict[str, Any] = {}
        self._calls = 0
        self._calls_by_client: Counter[int] = Counter()
        self._requests_in_call = 0
        self._plain_call_costs: Costs | None = None

    def begin(self) -> Any:
        """Return the server's initial state."""
        # The method is copied, so that nothing which the dry run leaves on `self` reaches the run.
        self.algorithm = copy.deepcopy(self.algorithm, {id(self.algorithm.setup): self.algorithm.setup})
        state = self.algorithm.init_server(self.weights)
        self._message = self.algorithm.broadcast(state)
        return state

    def try_round(self, round_number: int, state: Any) -> None:
        self.round = round_number
        self._calls = 0
        self._calls_by_client.clear()
        with suppress(_EndOfRoundError):
            self.algorithm.run_round(self, state)

    def finish(self) -> DryRun:
        """Return the record, with what follows from all the calls."""
        experiment = self._experiment
        record = self.record
        record.has_destinations = Effect.DESTINATIONS in self.effects
        has_extra_vectors = not all(_needs_no_extra_vector(request) for request in record.requests)
        record.holds_copies |= bool(experiment.client_bytes) or record.uses_module or has_extra_vectors
        if self._plain_call_costs is None:
            model = experiment.trained_model_name
            traffic = self._count_traffic(self._choose_version(Default.BROADCAST, None, 0, model), model)
            record.costs = Costs(ComputeCost(usual=1), traffic.default_upload, is_exact=False)
            return record
        # A user's stage may change a client's examples, whatever the method promises.
        has_users_stage = any(is_users_part(stage) for stage in self._parts.stages.values())
        is_one_plain_call = self._calls == 1 and Effect.CUSTOM_CALLS not in self.effects
        is_foreseeable = is_one_plain_call or self.algorithm.times_own_round()
        is_exact = self.algorithm.fixed_work and is_foreseeable and not has_users_stage
        record.costs = replace(self._plain_call_costs, is_exact=is_exact)
        return record

    @property
    def cohort(self) -> list[int]:
        self.effects.append(Effect.SEES_COHORT)
        return [0]

    def train(
        self,
        function: Callable[[Client, Any], ClientUpdate],
        message: Any = Default.BROADCAST,
        *,
        start: StartingWeights = None,
        clients: Iterable[int] | None = None,
        model: str | None = None,
    ) -> Round:
        model = model or self._experiment.trained_model_name
        if self._calls_by_client or start is not None or clients is not None:
            self.effects.append(Effect.CUSTOM_CALLS)
        number = self._choose_client(clients)
        if number is None:
            nothing = torch.zeros_like(self._experiment.models[model].weights.parameters)
            return Round(self.round, [], self.weights, nothing, 0, {}, {}, statistics=self.weights.statistics)
        self._calls_by_client[number] += 1
        self.record.train_calls = max(self._calls_by_client.values())
        version = self._choose_version(message, start, number, model)
        client, returned = self._call_client(function, version, number, model)

        update = check_client_update(returned, f"{type(self.algorithm).__name__}.{function.__name__}")
        self.effects += observe_effects(self.algorithm, client, update)
        if update.state is not None:
            self._client_states[model] = update.state
        if self._plain_call_costs is None:
            bytes_up = self._count_traffic(version, model).count_upload(update, number)
            self._plain_call_costs = Costs(client.compute_cost, bytes_up, is_exact=False)
        if not self.algorithm.has_own_round():
            raise _EndOfRoundError
        return self._make_up_round(client, update, model)

    def gather(
        self,
        function: Callable[[Client, Any], Result],
        message: Any = Default.BROADCAST,
        *,
        start: StartingWeights = None,
        clients: Iterable[int] | None = None,
        model: str | None = None,
    ) -> dict[int, Result]:
        self.effects.append(Effect.GATHERS)
        model = model or self._experiment.trained_model_name
        number = self._choose_client(clients)
        if number is None:
            return {}
        _, answer = self._call_client(function, self._choose_version(message, start, number, model), number, model)
        return {number: answer}

    def reply(self, client: int, value: Any) -> None:
        pass

    def read_reply(self, client: int) -> Any:
        return None

    def read_state(self, client: int) -> Any:
        self.effects.append(Effect.GATHERS)
        return self._client_states.get(self._experiment.trained_model_name)

    def gather_pooled(self, function: Callable[[Client], Result]) -> NoReturn:
        self.effects.append(Effect.POOLS_DATA)
        raise _EndOfRoundError

    def on_worker(self, function: Callable[..., Result], *arguments: Any) -> NoReturn:
        self.record.uses_server_worker = True
        raise _EndOfRoundError  # since the server's training cannot be made up, and may take long

    def _choose_client(self, clients: Iterable[int] | None) -> int | None:
        """Return the one client that stands for a call's, or None for a call of nobody."""
        if clients is None:
            return 0
        self.effects.append(Effect.CLIENT_SUBSET)
        return next((int(client) for client in clients), None)

    def _choose_version(self, message: Any, start: StartingWeights, client: int, model: str) -> ModelVersion:
        if message is Default.BROADCAST:
            message = self._message
        if isinstance(start, Mapping):
            return ModelVersion(start[client], message)
        if start is not None:
            return ModelVersion(start, message)
        if model == GLOBAL_MODEL and not self._experiment.has_client_model:
            return ModelVersion(self.weights, message, travels=self.algorithm.traits.global_model)
        weights = map_tensors(Tensor.clone, self.algorithm.initial_weights(model))
        return ModelVersion(weights, message, travels=model != self._experiment.trained_model_name)

    def _call_client(
        self, function: Callable[[Client, Any], Result], version: ModelVersion, number: int, model: str
    ) -> tuple[DryClient, Result]:
        """Run a function on a new client, and note what it has asked for."""
        self._calls += 1
        self._requests_in_call = 0
        if self._calls > _MOST_CALLS:
            raise _TooLongError
        weights = version.weights
        assert weights is not None
        builder = self._make_client_builder(model)
        key = (self.round, number)
        sent = self._parts.sent(weights)
        contexts = builder.make_contexts(key, sent, self._parts.broadcast(self._parts.init_server(sent)))
        client = builder.build(self._data, key, weights, contexts=contexts, message=version.message)
        assert isinstance(client, DryClient)
        if model not in self._client_states:
            self._client_states[model] = map_tensors(Tensor.clone, self.algorithm.init_client(weights))
        try:
            return client, function(client, self._client_states[model])
        finally:
            self.record.uses_module |= client.uses_module
            self.record.has_read_inputs |= client.has_read_inputs

    def _make_client_builder(self, model: str) -> ClientBuilder:
        experiment = self._experiment
        model_cache = experiment.models[model].model_cache(experiment.setup, CPU)
        if experiment.public:
            model_cache.public = partial(_repeat_first_example, experiment, experiment.public.examples)
        submit = partial(self._submit, model == experiment.trained_model_name)
        client_class = partial(DryClient, counts_gradients=experiment.config.is_timed)
        return ClientBuilder(
            _hardest_workload(experiment), model_cache, submit, self._parts.stages, client_class=client_class
        )

    def _submit(self, is_default_model: bool, request: Request) -> Trained:
        """Stand in for the trainers. Other models than the usual one take the plain path, whatever they ask for."""
        if is_default_model:
            self.record.requests.append(request)
        self._requests_in_call += 1
        self.record.holds_copies |= self._requests_in_call > 1
        if self._requests_in_call == self._most_requests:
            raise _TooLongError
        return make_up_result(request)

    def _count_traffic(self, version: ModelVersion, model: str) -> Traffic:
        sent = self._parts.sent(self._experiment.models[model].weights)
        return Traffic.of(self._parts, sent, version, {}, self._parts.schedule.federation.cohort)

    def _make_up_round(self, client: Client, update: ClientUpdate, model: str) -> Round:
        """Return what the server would know if this client were the whole cohort."""
        weights = self.weights if model == CLIENT_MODEL else client.weights
        nothing = Aggregate(torch.zeros_like(client.weights.parameters), 0, [])
        sums = dict(update.sums)
        means = {}
        if update.trained:
            delta = update.trained.reconciled(client.weights).delta
            means = {key: Aggregate(delta, 1, [client.id]) for key in list_destinations(update)}
            sums |= update.derived(delta) if update.derived else {}
        at_server = next(iter(means.values()), nothing)
        uploads = {} if update.upload is None else {client.id: update.upload}
        return Round(
            self.round,
            [client.id],
            weights,
            at_server.delta,
            at_server.weight,
            sums,
            uploads,
            statistics=weights.statistics,
            means=means,
        )


def _hardest_workload(experiment: Experiment) -> Workload:
    """Return the workload under which every client takes the most epochs that any may."""
    workload = Workload.of(experiment.config, experiment.setup.client_code)
    client = workload.client.model_copy(update={"epochs": find_most_epochs(workload)})
    return replace(workload, client=client, heterogeneity=type(workload.heterogeneity)())


def _repeat_first_example(experiment: Experiment, count: int) -> Examples:
    """Return so many copies of one example, which take the memory of one."""
    sample = experiment.sample
    inputs = np.broadcast_to(sample.inputs[:1], (count, *sample.inputs.shape[1:]))
    labels = np.broadcast_to(sample.labels[:1], (count, *sample.labels.shape[1:]))
    return Examples([Block(inputs, labels)])


def _needs_no_extra_vector(request: Request) -> bool:
    """Return whether a request needs no vector of the model's size besides the server's weights."""
    if request.start is not request.base:
        return False
    optimizer = request.optimizer
    return optimizer is None or (optimizer.shift is None and optimizer.anchor is request.base.parameters)
