"""What a method's `run_round` can ask of the engine.

Each call is a job that depends only on its arguments, the round and the clients' states, so it can be repeated on any
worker. Nothing is stored until `run_round` has returned. The `function` of a call is a method of the same `Algorithm`,
which runs on the worker's copy of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from raysim.algorithms.messages import GLOBAL_MODEL, ClientUpdate, Round
from raysim.core.notices import notify
from raysim.core.weights import Moments, Weights
from raysim.training.batches import Batch
from raysim.training.client import Client
from raysim.training.requests import Trained
from raysim.training.worker_model import WorkerModel

Result = TypeVar("Result")
StartingWeights = Weights | Mapping[int, Weights] | None


class Default(Enum):
    """The default of an argument for which None is a value."""

    BROADCAST = "what Algorithm.broadcast returned"


class Server(ABC):
    """The server in one round."""

    round: int
    """The round's number, from 1."""
    weights: Weights
    """The run's model at the start of the round. Read it; never change it in place."""

    @property
    @abstractmethod
    def cohort(self) -> list[int]:
        """The clients that were selected and will report. Reading it is refused under noise at the server."""

    @abstractmethod
    def train(
        self,
        function: Callable[[Client, Any], ClientUpdate],
        message: Any = Default.BROADCAST,
        *,
        start: StartingWeights = None,
        clients: Iterable[int] | None = None,
        model: str | None = None,
    ) -> Round:
        """Run `function(client, state)` on the cohort, and pass the updates through the stages to aggregation.

        `message` becomes `client.message`. `start` becomes `client.weights`, which deltas are measured from: one model,
        or one for each client. `clients` narrows the cohort. `model` names another of `Algorithm.models` to train.
        A client's new state is seen by the round's later calls.
        """

    @abstractmethod
    def gather(
        self,
        function: Callable[[Client, Any], Result],
        message: Any = Default.BROADCAST,
        *,
        start: StartingWeights = None,
        clients: Iterable[int] | None = None,
        model: str | None = None,
    ) -> dict[int, Result]:
        """Return each client's answer to `function(client, state)`, which must leave the state as it is.

        The arguments are those of `train`, but `clients` may be any of the population. The answers pass no stage, so
        this is refused under privacy.
        """

    @abstractmethod
    def reply(self, client: int, value: Any) -> None:
        """Keep a value for a client, as `Client.reply` from now on. It goes to disk, so it need not stay in memory."""

    @abstractmethod
    def read_reply(self, client: int) -> Any:
        """Return the value that was kept for a client when this round began, or None."""

    @abstractmethod
    def read_state(self, client: int) -> Any:
        """Return a client's present state. This costs no bytes, and is refused under privacy."""

    def notify(self, message: str) -> None:
        """Tell the user something once, and keep it in the run's notices."""
        notify(message)

    @abstractmethod
    def gather_pooled(self, function: Callable[[Client], Result]) -> list[Result]:
        """Deal all the clients' examples at random into equal shares, and return `function(share)` for each.

        A share is a `Client` with the run's model. This costs no bytes or simulated time, and is refused under privacy.
        """

    @abstractmethod
    def on_worker(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(worker, *arguments)`, run on a worker's device. `worker` is a `ServerWorker`."""


class ServerWorker(ABC):
    """The server on a worker, with the run's models and the public data. The simulated clock counts its passes."""

    device: torch.device
    public: Client | None
    """`data.public` as a client with the run's model, or None without public data."""

    @abstractmethod
    def train(
        self,
        start: Weights,
        batches: Iterable[Batch],
        loss: Callable[[nn.Module, Batch], Tensor],
        *,
        lr: float,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        moments: Moments | None = None,
        model: str = GLOBAL_MODEL,
        forward_only: bool = False,
    ) -> Trained:
        """Take a step of SGD on `loss(module, batch)` for each batch. `forward_only` is as in `Client.train`."""

    @abstractmethod
    def module(self, weights: Weights, model: str = GLOBAL_MODEL) -> nn.Module:
        """Return a new module in eval mode that holds a copy of `weights`."""

    @abstractmethod
    def rng(self, purpose: str) -> np.random.Generator:
        """Return a generator that depends on the seed, the round, the call and `purpose`."""

    @abstractmethod
    def worker_model(self, forward_only: bool, model: str = GLOBAL_MODEL) -> WorkerModel:
        """For raysim: return the worker's own copy of a model, which `train` steps."""
