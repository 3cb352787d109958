"""FedMD (Li and Wang 2019): models stay private, and clients agree on their logits for public examples.

first phase    the cohort sends its logits for the round's public examples;   the server returns their plain mean
second phase   each client fits that mean by squared error, and then trains on its own data

The authors first train each model on the public labels. Give such a run as `model.init`.
"""

from collections.abc import Mapping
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
        ignores=("server.weighting",), global_model=False, sends_delta=False, needs_classes=True, needs_public_data=True
    )

    def check_model(self, module: nn.Module) -> None:
        if self.settings.public_examples > self.setup.public:
            raysim.notify(f"data.public has only {self.setup.public:,} examples, so each round takes all of them.")

    def init_client(self, weights: raysim.Weights) -> raysim.Weights:
        return weights

    def personal_model(self, weights: raysim.Weights, own: raysim.Weights) -> raysim.Weights:
        return own

    def ask_client(self, client: raysim.Client, own: raysim.Weights) -> Tensor:
        return client.logits(own, client.public(self.settings.public_examples))

    def reply_to_all(self, answers: Mapping[int, Tensor], state: None) -> Tensor:
        return torch.stack(list(answers.values())).mean(dim=0)

    def train_client(self, client: raysim.Client, own: raysim.Weights) -> raysim.ClientUpdate:
        error = functional.l1_loss if self.settings.digest_loss == "absolute" else functional.mse_loss

        def disagreement(outputs: Any, batch: raysim.Batch) -> Tensor:
            return error(raysim.logits_of(outputs), client.message[batch.indices])

        if epochs := self.settings.digest_epochs:
            public = client.public(self.settings.public_examples)
            own = client.train(own, data=public, epochs=epochs, output_loss=disagreement).weights
        trained = client.train(own)
        return raysim.ClientUpdate(trained, trained.weights)

    def update_server(self, round: raysim.Round, state: None) -> raysim.ServerUpdate:
        return raysim.ServerUpdate(round.weights)
