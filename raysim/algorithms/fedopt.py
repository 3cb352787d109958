"""FedOpt (Reddi et al. 2021): a client optimizer times a server optimizer.

SGD, Proximal (Li et al. 2020) and Adam train locally and send Δ = x − y. GD sends its gradient.
Nova (Wang et al. 2020) trains like Proximal and normalises each update:

    G = τ · Σ pᵢ·Δᵢ/aᵢ      τ = Σ pᵢ·aᵢ if μ = 0, else Σ pᵢ·Kᵢ
"""

from dataclasses import replace
from typing import Any

from raysim.algorithms.base import Algorithm, ClientUpdate, Round, ServerUpdate, Weighing
from raysim.config.methods import FEDOPT
from raysim.training.client import Client


class FedOpt(Algorithm):
    traits = FEDOPT

    def train_client(self, client: Client, state: Any) -> ClientUpdate:
        if self.setup.config.client.optimizer == "gd":
            return ClientUpdate(client.gradient())
        # A subclass may go on to use the trained weights.
        trained = client.train_for_delta() if type(self) is FedOpt else client.train()
        scale, sums = self._weigh(client, trained.steps)
        return ClientUpdate(trained, scale=scale, sums=sums)

    def weighing(self) -> Weighing | None:
        kind = type(self)
        is_unchanged = (kind.train_client, kind.init_client) == (FedOpt.train_client, FedOpt.init_client)
        return self._weigh if is_unchanged else None

    def _weigh(self, client: Client, steps: int) -> tuple[float, dict[str, float]]:
        settings = self.setup.config.client
        if settings.optimizer != "nova":
            return 1.0, {}
        work = gradient_weight(steps, settings.momentum, client.lr * settings.mu)
        # With η·μ = 2 the steps cancel in pairs; the infinite update then shows as divergence.
        return 1 / work if work else float("inf"), {"steps": client.mean_weight * (steps if settings.mu else work)}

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
