"""SCAFFOLD (Karimireddy et al. 2020): control variates correct the drift of each of the m clients.

client   direction = g − cᵢ + c;   then cᵢ⁺ = cᵢ − c + (x − yᵢ)/Σₖηₖ, or ∇Fᵢ(x) under option 1
server   x ← x − η_s·mean(Δᵢ);   c ← c + (1/m)·Σ(cᵢ⁺ − cᵢ)

With a momentum ρ, each ηₖ counts (1 − ρᵏ)/(1 − ρ) times, so that cᵢ⁺ is still a mean of the client's gradients.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import raysim


@dataclass(frozen=True)
class Control:
    variate: Tensor


class Scaffold(raysim.Algorithm):
    class Settings(raysim.Settings):
        option: Literal[1, 2] = 2
        """The new control variate is the gradient at the server's model (1), or comes from the update (2)."""

    traits = raysim.Traits(
        client_optimizers=("sgd",),
        server_optimizers=("sgd",),
        ignores=("server.weighting",),
        exact_mean=True,
        extras_follow_update=True,
    )
    draws_globally = False
    fixed_work = True

    def __init__(self, settings: Settings, setup: raysim.Setup) -> None:
        super().__init__(settings, setup)
        for name in ("nesterov", "keep_state"):
            if settings.option == 2 and getattr(setup.config.client, name):
                raise raysim.ConfigError(
                    f"client.{name}: scaffold's option 2 reads the round's mean gradient off the update, which this "
                    "would distort. Use algorithm.option=1."
                )

    def init_server(self, weights: raysim.Weights) -> Control:
        return Control(torch.zeros_like(weights.parameters))

    def init_client(self, weights: raysim.Weights) -> Control:
        return Control(torch.zeros_like(weights.parameters))

    def broadcast(self, state: Control) -> Control:
        return state

    def train_client(self, client: raysim.Client, state: Control) -> raysim.ClientUpdate:
        correction = client.message.variate - state.variate
        trained = client.train(shift=correction)
        if self.settings.option == 1:
            variate = client.gradient().delta
        else:
            variate = trained.delta / self._sum_step_sizes(client, trained.steps) - correction
        return raysim.ClientUpdate(trained, Control(variate), weight=1, sums={"change": variate - state.variate})

    def _sum_step_sizes(self, client: raysim.Client, steps: int) -> float:
        """Return how far these steps go along a direction that stays the same."""
        momentum = self.setup.config.client.momentum
        sizes = [
            lr / client.lr * (1 - momentum**step) / (1 - momentum)
            for step, lr in enumerate(client.step_lrs(steps), start=1)
        ]
        return sum(sizes) * client.lr

    def update_server(self, round: raysim.Round, state: Control) -> raysim.ServerUpdate:
        parameters = round.weights.parameters.sub(round.mean_delta, alpha=self.scheduled_server_lr(round.number))
        return raysim.ServerUpdate(parameters, Control(state.variate + round.sums["change"] / self.setup.clients))
