"""FedMD (Li and Wang 2019): models stay private, and clients agree on their logits for public examples.

first phase    the cohort sends its logits for the round's public examples;   the server returns their plain mean
second phase   each client fits that mean by squared error, and then trains on its own data

The authors first train each model on the public labels. Give such a run as `model.init`.
"""

from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

import raysim


class FedMD(raysim.Algorithm):
    class Settings(raysim.Settings):
        public_examples: raysim.Count = 1000
        """How many public examples a round draws."""
        digest_epochs: int = Field(default=1, ge=0, le=10**6)
        """A client's passes over them."""
        digest_loss: Literal["absolute", "squared"] = "squared"
        """The error by which it fits the mean logits. The authors' is `absolute`."""

    traits = raysim.Traits(
        ignores=("server.weighting",),
        global_model=False,
        sends_delta=False,
        needs_classes=True,
        needs_public_data=True,
        features=(raysim.Effect.GATHERS,),
    )
    draws_globally = False

    def check_model(self, module: nn.Module) -> None:
        if self.settings.public_examples > self.setup.public:
            raysim.notify(f"data.public has only {self.setup.public:,} examples, so each round takes all of them.")

    def init_client(self, weights: raysim.Weights) -> raysim.Weights:
        return weights

    def personal_model(self, weights: raysim.Weights, private_model: raysim.Weights) -> raysim.Weights:
        return private_model

    def run_round(self, server: raysim.Server, state: None) -> raysim.ServerUpdate:
        logits = server.gather(self.predict_public)
        consensus = torch.stack(list(logits.values())).mean(dim=0)
        server.train(self.train_client, consensus)
        return raysim.ServerUpdate(server.weights)

    def predict_public(self, client: raysim.Client, private_model: raysim.Weights) -> Tensor:
        return client.logits(private_model, client.public(self.settings.public_examples))

    def train_client(self, client: raysim.Client, private_model: raysim.Weights) -> raysim.ClientUpdate:
        error = functional.l1_loss if self.settings.digest_loss == "absolute" else functional.mse_loss

        def disagreement(outputs: Any, batch: raysim.Batch) -> Tensor:
            return error(raysim.logits_of(outputs), client.message[batch.indices])

        epochs = self.settings.digest_epochs
        if epochs:
            public = client.public(self.settings.public_examples)
            private_model = client.train(private_model, data=public, epochs=epochs, output_loss=disagreement).weights
        trained = client.train(private_model)
        return raysim.ClientUpdate(trained, trained.weights)
