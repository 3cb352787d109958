"""FedOpt (Reddi et al. 2021): a client optimizer times a server optimizer.

SGD, Proximal (Li et al. 2020) and Adam train locally and send Δ = x − y. GD sends its gradient.
Nova (Wang et al. 2020) trains like Proximal and normalises each update:

    G = τ · Σ pᵢ·Δᵢ/aᵢ      τ = Σ pᵢ·aᵢ if μ = 0, else Σ pᵢ·Kᵢ
"""

from dataclasses import replace
from typing import Any

from raysim.algorithms.base import Algorithm, ClientUpdate, Round, ServerUpdate
from raysim.config.methods import FEDOPT
from raysim.training.client import Client


class FedOpt(Algorithm):
    traits = FEDOPT
    draws_globally = False
    fixed_work = True

    def train_client(self, client: Client, state: Any) -> ClientUpdate:
        settings = self.setup.config.client
        if settings.optimizer == "gd":
            return ClientUpdate(client.gradient())
        trained = client.train()
        if settings.optimizer != "nova":
            return ClientUpdate(trained)
        work = gradient_weight(trained.steps, settings.momentum, client.lr * settings.mu)
        steps = client.mean_weight * (trained.steps if settings.mu else work)
        # With η·μ = 2 the steps cancel in pairs; the infinite update then shows as divergence.
        return ClientUpdate(trained, scale=1 / work if work else float("inf"), sums={"steps": steps})

    def update_server(self, round: Round, state: Any) -> ServerUpdate:
        if self.setup.config.client.optimizer == "nova":
            round = replace(round, mean_delta=round.mean_delta * (round.sums["steps"] / round.weight))
        return super().update_server(round, state)


def gradient_weight(steps: int, momentum: float, pull: float) -> float:
    """Nova's aᵢ: the total weight of the gradients in Δ/η, where `pull` is η·μ."""
    velocity = total = 0.0
    for _ in range(steps):
        velocity = momentum * velocity + 1 - pull * total
        total += velocity
    return total
