"""FedCM (Xu et al. 2021): every local step leans towards the last round's mean direction u.

client   direction = α·g + (1 − α)·u
server   u ← Σ pᵢ·Δᵢ/(η·Kᵢ), from zero; it is sent beside x
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import raysim

State = tuple[Tensor, raysim.Moments]
"""The server's u, and its optimizer's state."""


class FedCM(raysim.Algorithm):
    class Settings(raysim.Settings):
        alpha: Annotated[float, raysim.Range(0.05, 1)] = Field(default=0.1, gt=0, le=1)
        """The share of the client's own gradient in a step."""

    traits = raysim.Algorithm.traits.but(
        client_optimizers=("sgd",),
        implies={"client.momentum": 0},
        features=(raysim.Effect.DERIVED,),
        search_ranges={"client.lr": (3e-3, 3)},
    )
    draws_globally = False
    fixed_work = True

    def init_server(self, weights: raysim.Weights) -> State:
        return torch.zeros_like(weights.parameters), raysim.Moments()

    def broadcast(self, state: State) -> Tensor:
        direction, _ = state
        return direction

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        alpha = self.settings.alpha
        # η·(α·g + (1 − α)·u) = α·η·(g + shift)
        shift = (1 - alpha) / alpha * client.message if alpha < 1 else None
        trained = client.train(lr=alpha * client.lr, shift=shift)
        factor = client.mean_weight / (client.lr * trained.steps)
        return raysim.ClientUpdate(trained, derived=lambda delta: {"direction": factor * delta})

    def update_server(self, round: raysim.Round, state: State) -> raysim.ServerUpdate:
        _, moments = state
        parameters, moments = self.server_step(round, moments)
        return raysim.ServerUpdate(parameters, (round.sums["direction"] / round.weight, moments))
