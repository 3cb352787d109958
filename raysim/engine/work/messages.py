"""What the coordinator sends with a job that calls clients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from raysim.algorithms.base import Algorithm
from raysim.core.errors import ConfigError
from raysim.core.trees import map_tensors, to_device
from raysim.core.weights import Weights
from raysim.data.clients.layout import ExampleSpan
from raysim.runs import codec

StoredValues = Mapping[str, np.ndarray]
"""What is stored for one client, as bytes: its `state`, the server's `reply`, and `stage` and `optimizer` states."""


class AlgorithmFunction(NamedTuple):
    """Names a function of the run's `Algorithm`, so that a worker can call it on its own copy."""

    owner: int
    """The place in the method resolution order of the class that defines it."""
    name: str

    @classmethod
    def of(cls, function: Any, algorithm: Algorithm) -> "AlgorithmFunction":
        if getattr(function, "__self__", None) is algorithm:
            for place, owner in enumerate(type(algorithm).__mro__):
                for name, member in vars(owner).items():
                    if member is function.__func__:
                        return cls(place, name)
        raise ConfigError(
            f"{type(algorithm).__name__}.run_round must hand the server a method of its own, such as "
            f"self.train_client, and gave {function!r:.80}. It runs on a worker, so pass values as its message or its "
            "arguments."
        )

    def bind(self, algorithm: Algorithm) -> Callable[..., Any]:
        method: Callable[..., Any] = vars(type(algorithm).__mro__[self.owner])[self.name].__get__(algorithm)
        return method


@dataclass(frozen=True)
class ModelVersion:
    """What some of a call's clients start from."""

    weights: Weights | None
    """None stands for the model's initial weights, which every worker has."""
    message: Any = None
    """The method's message."""
    sent_in: int = 0
    """The round in which the clients received it, whose learning rate they train with."""
    travels: bool = True
    """Whether the weights and the deltas from them count as traffic."""


@dataclass(frozen=True)
class ClientCall:
    """What all the groups of one call of `Server.train` or `Server.gather` share."""

    round: int
    function: AlgorithmFunction
    model: str
    """The name of the model that the clients get."""
    versions: dict[int, ModelVersion]
    """What the clients start from. The keys are the schedule's versions, or else number the method's own starts."""
    gather_number: int | None = None
    """For a call of `gather`, how many came before it in the round. It is None for a call of `train`."""
    model_holders: frozenset[int] = frozenset()
    """The clients that have received this model in an earlier call of the round."""
    diagnose: bool = False
    """Whether to measure how alike the deltas are."""
    detaches_vectors: bool = False
    """Whether the model-sized sums travel apart from the rest of a group's results."""
    stage_messages: dict[str, Any] = field(default_factory=dict)
    stage_notes: dict[str, dict[int, Any]] = field(default_factory=dict)
    """For clients that have waited: each stage's notes on the others."""
    stage_briefings: dict[str, Any] = field(default_factory=dict)
    """For clients that have waited: what stages have made of those notes."""
    asked: int = 0
    """How many clients were asked, whether or not they report."""
    largest: int = 0
    """The examples of the largest of those; for text, the most tokens that it can have."""


class GroupMember(NamedTuple):
    """One client of a group."""

    id: int
    span: ExampleSpan
    """Where its training examples are."""
    stored: StoredValues
    discount: float = 1.0
    earlier_visits: int = 0
    """How often it has trained already in this round."""

    def load(self, kind: str, template: Any, device: torch.device) -> Any:
        """Return the client's stored value of this kind, or else a copy of `template`."""
        if kind in self.stored:
            value = codec.decode(self.stored[kind].tobytes(), template)
            return value if device.type == "cpu" else to_device(value, device)
        if template is None:
            return None
        # An initial state may hold the very tensors that the server sent.
        return map_tensors(lambda tensor: tensor.to(device, copy=True), template)
