"""FedDyn (Acar et al. 2021): a dynamic regulariser aligns the clients' optima with the global one.

αᵢ = α·n/(m·nᵢ), for m clients and n examples
client   direction = ∇Fᵢ(y) + αᵢ·(y − x + dᵢ);   then dᵢ ← dᵢ + (yᵢ − x)
server   D ← D + (1/m)·Σ(yᵢ − x);   x ← mean(yᵢ) + D
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import raysim
from raysim.config.methods import FEDDYN, FedDynSettings


@dataclass(frozen=True)
class Drift:
    """A client's dᵢ, or the server's D, which is the mean of all the dᵢ."""

    vector: Tensor


class FedDyn(raysim.Algorithm):
    Settings = FedDynSettings
    traits = FEDDYN
    settings: FedDynSettings
    draws_globally = False
    fixed_work = True

    def init_server(self, weights: raysim.Weights) -> Drift:
        return Drift(torch.zeros_like(weights.parameters))

    def init_client(self, weights: raysim.Weights) -> Drift:
        return Drift(torch.zeros_like(weights.parameters))

    def train_client(self, client: raysim.Client, state: Drift) -> raysim.ClientUpdate:
        alpha = self.settings.alpha * self.setup.examples / (self.setup.clients * client.examples)
        trained = client.train(mu=alpha, shift=alpha * state.vector)
        return raysim.ClientUpdate(trained, Drift(state.vector - trained.delta), weight=1)

    def update_server(self, round: raysim.Round, state: Drift) -> raysim.ServerUpdate:
        drift = state.vector.sub(round.mean_delta, alpha=len(round.cohort) / self.setup.clients)
        return raysim.ServerUpdate(round.weights.parameters - round.mean_delta + drift, Drift(drift))

    def evaluated_models(self, weights: raysim.Weights, state: Drift) -> Iterator[raysim.Candidate]:
        yield raysim.Candidate(weights)
        if self.settings.evaluate_cohort_mean:
            yield raysim.Candidate(weights.with_parameters(weights.parameters - state.vector), "cohort_mean")
