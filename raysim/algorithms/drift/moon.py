"""MOON (Li, He and Song 2021): features are drawn to the server's, and pushed from the client's last ones.

a = cos(h, h under x)/T      b = cos(h, h under the client's last y)/T      loss = CE + μ·mean softplus(b − a)

h is the head's input; the authors' projection head is left out. In a client's first round, the loss is CE alone.
"""

from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

import raysim

_LEAST_LENGTH = 1e-8
State = tuple[raysim.Weights, bool]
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
                "algorithm.name: moon compares one vector of features an example, so it takes no task on tokens."
            )

    def init_client(self, weights: raysim.Weights) -> State:
        return weights, False

    def train_client(self, client: raysim.Client, state: State) -> raysim.ClientUpdate:
        last_weights, has_trained = state
        # The dry run is a first visit. Seeing this module, it chooses the path that suits the later ones.
        server_model = client.module(client.weights) if self.settings.mu else None
        if server_model is None or not has_trained:
            trained = client.train()
            return raysim.ClientUpdate(trained, (trained.weights, True))
        last_model = client.module(last_weights)
        temperature = self.settings.temperature

        def compute_push(batch: raysim.Batch) -> Tensor:
            """Return the vector whose product with h/‖h‖ is b − a."""
            push = _compute_unit_features(last_model, batch)
            return push.sub_(_compute_unit_features(server_model, batch)).div_(temperature)

        def loss(module: nn.Module, batch: raysim.Batch) -> Tensor:
            push = batch.per_example(compute_push)
            outputs, features = raysim.features(module, batch.inputs)
            features = features.flatten(1)
            gaps = (features * push).sum(dim=1) / _measure_lengths(features)
            total = functional.softplus(gaps).sum()
            return client.mean_loss(outputs, batch).add(total, alpha=self.settings.mu / len(batch))

        trained = client.train(loss=loss)
        return raysim.ClientUpdate(trained, (trained.weights, True))


def _compute_unit_features(module: nn.Module, batch: raysim.Batch) -> Tensor:
    """Return a row of features for each example, scaled to a length of 1."""
    _, features = raysim.features(module, batch.inputs_for(module))
    features = features.flatten(1)
    return features / _measure_lengths(features)[:, None]


def _measure_lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return lengths.clamp(min=_LEAST_LENGTH)
