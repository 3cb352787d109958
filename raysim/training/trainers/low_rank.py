"""The `low_rank` path: many small clients step together through one copy of a network's dense layers.

`low_rank_group` has the arithmetic. This module says what the path takes, and hands out its results as lazy deltas.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from raysim.core.deltas import Delta, DeltaSum, norm
from raysim.core.weights import Moments
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.purity.hooks import is_altered
from raysim.training.requests import Request, Trained
from raysim.training.trainers.base import GroupSize, TrainingFacts, Unsupported
from raysim.training.trainers.dense_networks import is_dense
from raysim.training.trainers.linear_terms import select_row
from raysim.training.trainers.low_rank_group import LowRankGroup
from raysim.training.trainers.suitability import FastTrainer

# The settings of `LocalOptimizer` under which a step is linear in the gradients, as `linear_terms` needs.
_OPTIMIZER_SETTINGS = frozenset({"lr", "weight_decay", "mu", "anchor", "shift"})
# A client's correction grows with the square of the examples that it sees in a round.
_MOST_EXAMPLES_SEEN = 256


class LowRankTrainer(FastTrainer):
    """Trains a group of clients on a dense network, without making any one client's weights."""

    path = "low_rank"
    group_sizes: ClassVar = {"cpu": GroupSize(3072, 128), "cuda": GroupSize(65_536, 1024)}
    steps_together = True

    def __init__(self, model_cache: ModelCache) -> None:
        self._runner = model_cache.fastest

    @classmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        if not is_dense(module, len(facts.data.input_shape)) or is_altered(module):
            return Unsupported("is for an nn.Sequential of linear layers, activations and dropout")
        config = facts.config
        is_stale = config.asynchrony.kind and config.asynchrony.slots(facts.clients) > config.cohort_size(facts.clients)
        if is_stale and facts.device == "cpu" and not (cls.mixes_versions or cls.is_named(facts)):
            return Unsupported("would gain nothing where few of a step's clients share a version of the model")
        return cls.reject_if_impure(model, facts) or [model]

    @staticmethod
    def accepts(request: Request) -> bool:
        if not (request.optimizer and request.optimizer.uses_only(_OPTIMIZER_SETTINGS) and request.is_standard):
            return False
        return request.steps * min(request.batch_size, len(request.data)) <= _MOST_EXAMPLES_SEEN

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        with self._runner.model.masked(requests[0].mask):
            group = LowRankGroup(self._runner, requests)
            losses = group.train()
        for client, request in enumerate(requests):
            delta = _FactoredDelta(group, client)
            steps = group.step_counts[client]
            yield Trained.unread(delta.parameters, request.start, delta, steps, losses[client], Moments())


@dataclass(frozen=True)
class _FactoredDelta(Delta):
    """One client's delta. Those that consist of gradients alone are summed in one product, and none is ever made."""

    group: LowRankGroup
    client: int
    """Its position in the group."""

    def parameters(self) -> Tensor:
        movement = self.group.compute_movement(self.client)
        return torch.sub(select_row(self.group.terms.starts, self.client), movement, out=movement)

    def dense(self) -> Tensor:
        terms = self.group.terms
        movement = self.group.compute_movement(self.client)
        return movement if terms.starts is terms.base else movement.add_(terms.base - terms.starts[self.client])

    def norm(self) -> float:
        return self.group.delta_norms[self.client] if self.group.has_only_gradients else norm(self.dense())

    def add_to(self, total: DeltaSum, weight: float) -> None:
        if not self.group.has_only_gradients:
            super().add_to(total, weight)
            return
        weights = total.postponed.setdefault(self.group, _FactoredSum(self.group, {})).weights
        weights[self.client] = weights.get(self.client, 0) + weight


class _FactoredSum(NamedTuple):
    """A weighted sum of a group's deltas, which is worked out only when it is needed."""

    group: LowRankGroup
    weights: dict[int, float]
    """By the client's position in the group."""

    def add_to(self, total: Tensor) -> None:
        total += self.group.sum_gradient_steps(self.weights)
