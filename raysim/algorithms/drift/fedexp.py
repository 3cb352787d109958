"""FedExP (Jhunjhunwala et al. 2023): the server steps further where the clients' updates disagree.

server   η = max(1, Σ pᵢ·‖Δᵢ‖² / (2·(‖G‖² + ε)));   x ← x − η·G

x oscillates, so the model that is scored is the mean of the last two. x itself gives `last_iterate_test_accuracy`.
"""

from collections.abc import Iterator
from typing import Annotated

from torch import Tensor

import raysim


class FedExP(raysim.Algorithm):
    class Settings(raysim.Settings):
        eps: Annotated[raysim.Positive, raysim.Range(1e-4, 3)] = 1e-3
        """Bounds the server's learning rate where the mean update is small."""

    traits = raysim.Traits(
        implies={"server.optimizer": "sgd", "server.lr": 1},
        features=(raysim.Effect.DERIVED,),
    )
    draws_globally = False
    fixed_work = True

    def init_server(self, weights: raysim.Weights) -> Tensor:
        return weights.parameters

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        return raysim.ClientUpdate(
            client.train(), derived=lambda delta: {"square": client.mean_weight * delta.square().sum().item()}
        )

    def update_server(self, round: raysim.Round, previous: Tensor) -> raysim.ServerUpdate:
        parameters = round.weights.parameters
        mean_square = round.sums["square"] / round.weight
        square_of_mean = round.mean_delta.square().sum().item()
        lr = max(1.0, mean_square / (2 * (square_of_mean + self.settings.eps)))
        stepped = parameters.sub(round.mean_delta, alpha=lr)
        return raysim.ServerUpdate(stepped, state=parameters, metrics={"server_rate": lr})

    def evaluated_models(self, weights: raysim.Weights, previous: Tensor) -> Iterator[raysim.Candidate]:
        yield raysim.Candidate(weights.with_parameters((weights.parameters + previous) / 2))
        yield raysim.Candidate(weights, "last_iterate")
