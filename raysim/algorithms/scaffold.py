"""SCAFFOLD (Karimireddy et al. 2020): control variates correct the drift of each of the m clients.

client   direction = g − cᵢ + c;   then cᵢ⁺ = cᵢ − c + (x − yᵢ)/(Kᵢ·η), or ∇Fᵢ(x) under option 1
server   x ← x − η_s·mean(Δᵢ);   c ← c + (1/m)·Σ(cᵢ⁺ − cᵢ)
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from raysim.algorithms.base import Algorithm, ClientUpdate, Round, ServerUpdate
from raysim.config.methods import SCAFFOLD, ScaffoldSettings
from raysim.core.weights import Weights
from raysim.training.client import Client


@dataclass(frozen=True)
class Control:
    variate: Tensor


class Scaffold(Algorithm):
    Settings = ScaffoldSettings
    traits = SCAFFOLD
    settings: ScaffoldSettings
    fixed_work = True

    def init_server(self, weights: Weights) -> Control:
        return Control(torch.zeros_like(weights.parameters))

    def init_client(self, weights: Weights) -> Control:
        return Control(torch.zeros_like(weights.parameters))

    def broadcast(self, state: Control) -> Control:
        return state

    def train_client(self, client: Client, state: Control) -> ClientUpdate:
        correction = client.message.variate - state.variate
        trained = client.train(shift=correction)
        if self.settings.option == 1:
            variate = client.gradient().delta
        else:
            variate = trained.delta / (trained.steps * client.lr) - correction
        return ClientUpdate(trained, Control(variate), weight=1, sums={"change": variate - state.variate})

    def update_server(self, round: Round, state: Control) -> ServerUpdate:
        parameters = round.weights.parameters.sub(round.mean_delta, alpha=self.setup.config.server.lr)
        return ServerUpdate(parameters, Control(state.variate + round.sums["change"] / self.setup.clients))
