"""A trial visit, in round 0 and with no training, to learn what the method asks of a trainer."""

import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raysim.algorithms.base import Algorithm
from raysim.core.environment import CPU, seed_globals
from raysim.core.errors import brief
from raysim.core.trees import leaves, map_tensors
from raysim.core.weights import Moments, Weights
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.engine.costs import Costs
from raysim.engine.experiment import Experiment
from raysim.engine.work.visits import bytes_up_of, features_of
from raysim.training.batches import Batch
from raysim.training.client import Client
from raysim.training.directions import Slope
from raysim.training.requests import Request, Trained
from raysim.training.workload import Workload, most_epochs
from raysim.updates.update import Context

# A loop that waits for the loss to fall would never end.
_MOST_REQUESTS = 16
_MADE_UP_STEP = 1e-3


class _EnoughError(Exception):
    pass


@dataclass
class Rehearsal:
    requests: list[Request] = field(default_factory=list)
    failure: str | None = None
    keeps_on_self: bool = False
    has_borrowed: bool = False
    has_read_inputs: bool = False
    holds_copies: bool = False
    """A client that waits for its group holds vectors of the model's size."""
    costs: Costs | None = None


def rehearse(experiment: Experiment, twice: bool = False) -> Rehearsal:
    """The client is as large as the largest, and takes the most steps, so that its requests are the hardest.

    `twice` adds a visit with the state that the first left, in which a method may ask for more.
    """
    rehearsal, parts, blueprint = Rehearsal(), experiment.parts, experiment.client_model or experiment.model
    weights, workload = map_tensors(Tensor.clone, blueprint.weights), Workload.of(experiment.config)
    workload = replace(
        workload,
        client=workload.client.model_copy(update={"epochs": most_epochs(workload)}),
        heterogeneity=type(workload.heterogeneity)(),
    )
    sent = parts.sent(weights)
    states, terrain = parts.init_server(sent), _Level(weights)

    def submit(request: Request) -> Trained:
        if request.slopes and experiment.config.is_timed:
            next(request.slopes(request, request.start.parameters.clone(), terrain, workshop.preprocessor))
        for name, stage in parts.stages.items():
            request = stage.on_request(request, Context(0, 0, sent, (0,), stage.broadcast(states.get(name))))
        rehearsal.requests.append(request)
        if len(rehearsal.requests) == _MOST_REQUESTS:
            raise _EnoughError
        return _made_up(request)

    workshop = blueprint.workshop(experiment.setup, CPU)
    if public := experiment.public:
        workshop.public = partial(_copies, experiment, public.examples)
    client = _TrialClient(workload, workshop, submit, _copies(experiment, experiment.largest_client), (0, 0), weights)
    made, algorithm, held = None, experiment.algorithm, None
    try:
        seed_globals(0, CPU)
        # A copy, so that nothing which this visit leaves on `self` reaches the run.
        algorithm = copy.deepcopy(algorithm, {id(algorithm.setup): algorithm.setup})
        server_state = algorithm.init_server(
            map_tensors(Tensor.clone, experiment.model.weights) if experiment.client_model else weights
        )
        client.message = algorithm.broadcast(server_state)
        state, held = map_tensors(Tensor.clone, algorithm.init_client(weights)), _held_by(algorithm)
        if algorithm.asks_clients():
            client.message = algorithm.reply_to_all({0: algorithm.ask_client(client, state)}, server_state)
        made = algorithm.train_client(client, state)
        if twice:
            client.round = 2
            algorithm.train_client(client, state if made.state is None else made.state)
    except Exception as error:  # if it is no effect of the made-up results, round 1 reports it with its client
        rehearsal.failure = brief(f"{type(error).__name__}: {error}")
    if made is not None:
        parts.check(features_of(made, client, algorithm))
        travels = algorithm.traits.global_model and not experiment.client_model
        up = bytes_up_of(made, parts.update_bytes(sent) * travels, parts)
        rehearsal.costs = Costs(client.effort, max(1, terrain.calls), up)
    rehearsal.keeps_on_self = held is not None and _marks(held) != _marks(_held_by(algorithm))
    is_bare = all(_is_bare(request) for request in rehearsal.requests) and len(rehearsal.requests) < 2
    rehearsal.has_borrowed, rehearsal.has_read_inputs = client.has_borrowed, client.has_read_inputs
    rehearsal.holds_copies = bool(experiment.client_bytes) or client.has_borrowed or not is_bare
    return rehearsal


def _copies(experiment: Experiment, count: int) -> Examples:
    arrays = (experiment.sample.inputs[:1], experiment.sample.labels[:1])
    return Examples([Block(*(np.broadcast_to(one, (count, *one.shape[1:])) for one in arrays))])


@dataclass
class _Level:
    """Counts the gradients that a step takes."""

    weights: Weights
    calls: int = 0

    def slope(self, parameters: Tensor, batch: Batch, number: int) -> Slope:
        self.calls += 1
        return Slope(torch.full_like(parameters, _MADE_UP_STEP), torch.ones(()), len(batch), set())

    def read_buffers(self) -> list[Tensor]:
        return [self.weights.statistics, self.weights.counters]

    def load_buffers(self, weights: Weights) -> None:
        pass


class _TrialClient(Client):
    has_read_inputs = False

    def loss(self, at: Weights | None = None) -> float:
        self._in_order(self._data)
        return 1.0

    def logits(self, at: Weights | None = None, data: Examples | None = None) -> Tensor:
        self._in_order(data or self._data)
        first = super().logits(at, Examples([self._data.take(np.zeros(1, int))]))
        self.effort.others -= 1
        return first.expand(len(data or self._data), *first.shape[1:]).clone()

    def batches(self, augment: bool = False) -> Any:
        self.has_read_inputs = True
        return islice(super().batches(augment), 1)

    def shuffled(self, batch_size: int) -> Any:
        self.has_read_inputs = True
        return super().shuffled(batch_size)

    def module(self, weights: Weights, *, forward_only: bool = False) -> Any:
        return super().module(weights)


def _made_up(request: Request) -> Trained:
    trained = request.start.with_parameters(request.start.parameters - _MADE_UP_STEP)
    solver, moments = request.solver, Moments()
    if solver and (solver.momentum or solver.adam):
        ones = torch.ones_like(trained.parameters)
        moments = Moments(request.steps, ones, ones if solver.adam else None)
    return Trained(trained, request.base.parameters - trained.parameters, request.steps if solver else 0, 1.0, moments)


def _is_bare(request: Request) -> bool:
    solver, base = request.solver, request.base
    return request.start is base and (solver is None or (solver.shift is None and solver.anchor is base.parameters))


def _held_by(algorithm: Algorithm) -> list[tuple[Any, int]]:
    own = {name: value for name, value in vars(algorithm).items() if name != "setup"}
    return [(leaf, leaf._version if isinstance(leaf, Tensor) else 0) for leaf in leaves(own)]


def _marks(held: list[tuple[Any, int]]) -> list[tuple[int, int]]:
    return [(id(leaf), version) for leaf, version in held]
