"""Ditto (Li, Hu, Beirami and Smith 2021): FedAvg, plus a personal model on every client.

The personal model v minimises the client's own loss plus (λ/2)·‖v − x‖², where x is the server's
model. It never leaves the client.

    raysim run examples/ditto.yaml
"""

from dataclasses import dataclass
from typing import Annotated

import raysim


@dataclass
class Personal:
    """What a client keeps from round to round."""

    weights: raysim.Weights


class Ditto(raysim.Algorithm):
    class Settings(raysim.Settings):
        pull: Annotated[raysim.NonNegative, raysim.Range(1e-3, 3)] = 0.1
        """λ: 0 trains each client alone, and a large value gives the server's model."""

    def init_client(self, weights: raysim.Weights) -> Personal:
        return Personal(weights)

    def train_client(self, client: raysim.Client, state: Personal) -> raysim.ClientUpdate:
        shared = client.train()
        personal = client.train(state.weights, mu=self.settings.pull, anchor=client.weights.parameters)
        return raysim.ClientUpdate(shared, Personal(personal.weights), metrics={"personal_loss": personal.loss})

    def personal_model(self, weights: raysim.Weights, state: Personal) -> raysim.Weights:
        return state.weights
