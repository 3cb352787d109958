"""What travels between the coordinator and a group of clients."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.core.trees import map_tensors, to_device
from raysim.core.weights import Weights
from raysim.data.clients.layout import Span
from raysim.engine.work.totals import Totals
from raysim.runs import codec
from raysim.systems.schedule import Cost


@dataclass(frozen=True)
class Version:
    weights: Weights | None
    """None where the clients have a model of their own."""
    message: Any = None
    """The method's."""


@dataclass(frozen=True)
class Broadcast:
    round: int
    versions: dict[int, Version]
    diagnose: bool = False
    sums_in_tree: bool = False
    messages: dict[str, Any] = field(default_factory=dict)
    """By stage."""
    notes: dict[str, dict[int, Any]] = field(default_factory=dict)
    """By stage, for clients that waited."""
    briefings: dict[str, Any] = field(default_factory=dict)
    """Likewise."""
    asked: int = 0
    largest: int = 0


class Member(NamedTuple):
    """One client of a group."""

    id: int
    span: Span
    stored: Mapping[str, np.ndarray]
    """Its state, its reply and its stages' state, where it has any, as bytes."""
    discount: float = 1.0
    earlier_visits: int = 0
    """In this round."""

    def open(self, kind: str, template: Any, device: torch.device) -> Any:
        if kind not in self.stored:
            # A copy, since an initial state may be the very tensors that the server sent.
            return None if template is None else map_tensors(lambda tensor: tensor.to(device, copy=True), template)
        return to_device(codec.decode(self.stored[kind].tobytes(), template), device)


@dataclass(frozen=True)
class Answer:
    """What a client returns in a round's first phase."""

    value: Any
    examples: int
    """The examples that it processed for that."""


@dataclass(frozen=True)
class Single:
    """One client's update, for an aggregator that does not add."""

    client: int
    weight: float
    delta: Tensor
    statistics: Tensor


@dataclass
class GroupResult:
    totals: Totals
    stored: dict[str, dict[int, np.ndarray]] = field(default_factory=dict)
    """By kind and client."""
    singles: list[Single] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)
    costs: dict[int, Cost] = field(default_factory=dict)
    """By client, where the simulated clock measures its visits."""
    notes: dict[str, dict[int, Any]] = field(default_factory=dict)
    stage_sums: dict[str, dict[str, Any]] = field(default_factory=dict)
    left_out: int = 0
    """Clients whose update or loss was not finite."""
    notices: set[str] = field(default_factory=set)
    has_uploads: bool = False
