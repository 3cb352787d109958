"""MOON (Li, He and Song 2021): features are drawn to the server's, and pushed from the client's last ones.

a = cos(h, h under x)/T      b = cos(h, h under the client's last y)/T      loss = CE + μ·mean softplus(b − a)

h is the head's input; the authors' projection head is left out. A first visit has CE alone.
"""

from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

import raysim

Last = tuple[raysim.Weights, bool]
"""The client's last model, and whether it has trained."""


class MOON(raysim.Algorithm):
    class Settings(raysim.Settings):
        mu: Annotated[raysim.NonNegative, raysim.Range(1e-3, 10)] = 1.0
        """The weight of the contrastive term."""
        temperature: Annotated[raysim.Positive, raysim.Range(0.1, 1)] = 0.5
        """Its temperature."""

    def check_model(self, module: nn.Module) -> None:
        if self.setup.data.is_text:
            raise raysim.ConfigError(
                "algorithm.name: moon compares one vector of features an example, so it takes no language model."
            )

    def init_client(self, weights: raysim.Weights) -> Last:
        return weights, False

    def train_client(self, client: raysim.Client, state: Last) -> raysim.ClientUpdate:
        last, has_trained = state
        teachers = (
            [client.module(model) for model in (client.weights, last)] if has_trained and self.settings.mu else []
        )

        def loss(module: nn.Module, batch: raysim.Batch) -> Tensor:
            with torch.no_grad():
                others = [raysim.features(teacher, batch.copied_inputs())[1] for teacher in teachers]
            outputs, own = raysim.features(module, batch.inputs)
            a, b = (functional.cosine_similarity(own.flatten(1), other.flatten(1)) for other in others)
            term: Tensor = self.settings.mu * functional.softplus((b - a) / self.settings.temperature).mean()
            return client.mean_loss(outputs, batch) + term

        trained = client.train(loss=loss if teachers else None)
        return raysim.ClientUpdate(trained, (trained.weights, True))
