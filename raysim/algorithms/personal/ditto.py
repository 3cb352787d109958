"""Ditto (Li et al. 2021): FedAvg, and a personal model v that is held near the server's.

client   y trains as under FedAvg;   then v trains along g(v) + pull·(v − x), with the x that it received
"""

from typing import Annotated

from pydantic import Field

import raysim


class Ditto(raysim.Algorithm):
    class Settings(raysim.Settings):
        pull: Annotated[raysim.NonNegative, raysim.Range(1e-3, 3)] = 0.1
        """How strongly the personal model is held to the server's."""
        personal_epochs: int = Field(default=1, ge=1, le=10**6)
        """The personal model's epochs a round. Under `client.steps`, multiples of those."""

    draws_globally = False
    fixed_work = True

    def init_client(self, weights: raysim.Weights) -> raysim.Weights:
        return weights

    def personal_model(self, weights: raysim.Weights, personal: raysim.Weights) -> raysim.Weights:
        return personal

    def train_client(self, client: raysim.Client, personal: raysim.Weights) -> raysim.ClientUpdate:
        shared = client.train()
        epochs = self.settings.personal_epochs
        steps = self.setup.config.client.steps
        if steps:
            trained = client.train(personal, mu=self.settings.pull, steps=epochs * steps)
        else:
            trained = client.train(personal, mu=self.settings.pull, epochs=epochs)
        return raysim.ClientUpdate(shared, trained.weights)
