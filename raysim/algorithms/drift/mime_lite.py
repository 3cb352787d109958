"""MimeLite (Karimireddy et al. 2020): local steps use the server's momentum u, which stays fixed in the round.

client   direction = (1 − β)·g + β·u;   it also sends ∇Fᵢ(x)
server   u ← β·u + (1 − β)·Σ pᵢ·∇Fᵢ(x); it is sent beside x

Both g and ∇Fᵢ are clipped and have the weight decay, or only the share 1 − β of either would act.
"""

from typing import Annotated

import torch
from torch import Tensor

import raysim

State = tuple[Tensor, raysim.Moments]
"""The server's u, and its optimizer's state."""


class MimeLite(raysim.Algorithm):
    class Settings(raysim.Settings):
        momentum: Annotated[raysim.Share, raysim.Range(0, 0.95, scale="uniform")] = 0.9
        """The server's momentum β."""

    traits = raysim.Algorithm.traits.but(
        client_optimizers=("sgd",),
        implies={"client.momentum": 0},
        features=(raysim.Effect.SUMS, raysim.Effect.OWN_GRADIENTS),
        search_ranges={"client.lr": (3e-3, 3)},
    )
    draws_globally = False
    fixed_work = True

    def init_server(self, weights: raysim.Weights) -> State:
        return torch.zeros_like(weights.parameters), raysim.Moments()

    def broadcast(self, state: State) -> Tensor:
        momentum, _ = state
        return momentum

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        beta = self.settings.momentum
        # η·((1 − β)·g + β·u) = (1 − β)·η·(g + shift)
        shift = beta / (1 - beta) * client.message if beta else None
        trained = client.train(lr=(1 - beta) * client.lr, shift=shift)
        gradient = client.clip_and_decay(client.gradient().delta, client.weights.parameters)
        return raysim.ClientUpdate(trained, sums={"gradient": client.mean_weight * gradient})

    def update_server(self, round: raysim.Round, state: State) -> raysim.ServerUpdate:
        momentum, moments = state
        parameters, moments = self.server_step(round, moments)
        momentum = momentum.lerp(round.sums["gradient"] / round.weight, 1 - self.settings.momentum)
        return raysim.ServerUpdate(parameters, (momentum, moments))
