"""Agnostic federated learning (Mohri et al. 2019): the clients' weights w climb towards the worst mixture.

server   pᵢ = wᵢ / Σ wⱼ over the N of the cohort;   wᵢ gains γ·(m/N)·Fᵢ(x) there;   w is projected onto the simplex

w starts at 1/m. The model that is scored is the running mean of x. x itself gives `last_iterate_test_accuracy`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

import raysim

NEARLY_ZERO = 1e-20  # so that a cohort with no weight at all counts equally
LOSS_BYTES = 8
State = tuple[Tensor, raysim.Weights, raysim.Moments]
"""The clients' weights w, the running mean of x, and the server optimizer's state."""


class AFL(raysim.Algorithm):
    class Settings(raysim.Settings):
        weight_lr: Annotated[raysim.NonNegative, raysim.Range(1e-5, 0.1)] = 0.01
        """The learning rate γ of the clients' weights."""

    traits = raysim.Algorithm.traits.but(
        implies={"server.weighting": "uniform"},
        features=(raysim.Effect.UPLOAD, raysim.Effect.READS_DATA),
    )
    draws_globally = False
    fixed_work = True

    def init_server(self, weights: raysim.Weights) -> State:
        mixture = torch.full((self.setup.clients,), 1 / self.setup.clients, dtype=torch.float64)
        return mixture, weights, raysim.Moments()

    def broadcast(self, state: State) -> Tensor:
        mixture, _, _ = state
        return mixture

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        return self.setup.model_bytes, self.setup.model_bytes + LOSS_BYTES

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        loss = client.loss()
        weight = max(client.message[client.id].item(), NEARLY_ZERO)
        # A real server would apply the weights itself, and not send them.
        return raysim.ClientUpdate(client.train(), weight=weight, upload=loss, bytes_down=client.weights.nbytes)

    def update_server(self, round: raysim.Round, state: State) -> raysim.ServerUpdate:
        assert round.statistics is not None
        mixture, mean, moments = state
        parameters, moments = self.server_step(round, moments)
        cohort = torch.tensor(list(round.uploads))
        losses = mixture.new_tensor(list(round.uploads.values()))
        lr = self.settings.weight_lr * len(mixture) / len(cohort)
        mixture = project_onto_simplex(mixture.index_add(0, cohort, losses, alpha=lr))
        mean = _update_running_mean(mean, parameters, round.statistics, round.number)
        metrics = {"largest_weight": mixture.max().item()}
        return raysim.ServerUpdate(parameters, (mixture, mean, moments), metrics=metrics, statistics=round.statistics)

    def evaluated_models(self, weights: raysim.Weights, state: State) -> Iterator[raysim.Candidate]:
        _, mean, _ = state
        yield raysim.Candidate(replace(mean, counters=weights.counters))
        yield raysim.Candidate(weights, "last_iterate")


def _update_running_mean(mean: raysim.Weights, parameters: Tensor, statistics: Tensor, count: int) -> raysim.Weights:
    """Return the mean of `count` models. The newest statistics would not fit it, so they are averaged too."""
    mean_statistics = mean.statistics.lerp(statistics, 1 / count)
    return replace(
        mean,
        parameters=mean.parameters.lerp(parameters, 1 / count),
        statistics=mean_statistics.where(mean_statistics.isfinite(), statistics),  # a mask may hold infinities
    )


def project_onto_simplex(point: Tensor) -> Tensor:
    """Return the nearest vector, in Euclidean distance, whose values are not negative and sum to 1."""
    levels = (point.sort(descending=True).values.cumsum(0) - 1) / torch.arange(1, len(point) + 1)
    return (point - levels.max()).clamp(min=0)
