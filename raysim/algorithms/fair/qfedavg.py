"""q-FedAvg (Li et al. 2020): clients with a higher loss count for more.

Fᵢ = 1e-10 + the training loss at x, before training      L = 1/η
server   x ← x − Σ Fᵢ^q·L·Δᵢ / Σ (q·Fᵢ^(q−1)·L²·‖Δᵢ‖² + L·Fᵢ^q)

The clients' sizes play no part.
"""

import math
from typing import Annotated

import raysim


class QFedAvg(raysim.Algorithm):
    class Settings(raysim.Settings):
        q: Annotated[raysim.NonNegative, raysim.Range(1e-3, 5)] = 0.1
        """How much more a higher loss counts."""

    traits = raysim.Traits(
        implies={"server.optimizer": "sgd", "server.lr": 1, "server.weighting": "uniform"},
        features=(raysim.Effect.SUMS, raysim.Effect.READS_DATA, raysim.Effect.FREE_WEIGHTS),
    )
    draws_globally = False
    fixed_work = True

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        q = self.settings.q
        loss = 1e-10 + client.loss()
        trained = client.train()
        weight = math.pow(loss, q)
        curvature = q * weight / loss * trained.delta.square().sum().item() / client.lr + weight
        return raysim.ClientUpdate(trained, weight=weight, sums={"curvature": curvature})

    def update_server(self, round: raysim.Round, state: None) -> raysim.ServerUpdate:
        lr = round.weight / round.sums["curvature"]
        parameters = round.weights.parameters.sub(round.mean_delta, alpha=lr)
        return raysim.ServerUpdate(parameters, metrics={"server_rate": lr})
