"""IFCA (Ghosh et al. 2020): the server keeps several models, and each client trains the one that fits it best.

client   j = argmin Fᵢ(xⱼ) on its training data;   y trains from xⱼ;   it sends j and xⱼ − y
server   each xⱼ takes a step on the mean Δ of those who chose it, or stays

Evaluation chooses in the same way. There is no single global model. From `model.init` or a module, all the models take
that body, and each draws a new head.
"""

from dataclasses import replace
from typing import Annotated

from torch import Tensor, nn

import raysim

Cluster = tuple[raysim.Weights, raysim.Moments]
"""One of the server's models, and its optimizer's state."""
INDEX_BYTES = 8


class IFCA(raysim.Algorithm):
    class Settings(raysim.Settings):
        clusters: Annotated[raysim.Count, raysim.Range(2, 8)] = 2
        """How many models the server keeps."""

    traits = raysim.Algorithm.traits.but(global_model=False, sends_delta=False, features=(raysim.Effect.READS_DATA,))
    draws_globally = False
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        if self.settings.clusters > max(2, self.setup.clients):
            raise raysim.ConfigError(
                f"algorithm.clusters: {self.settings.clusters:,} is above the population of {self.setup.clients:,} "
                "clients, so some models could never train."
            )

    def init_server(self, weights: raysim.Weights) -> list[Cluster]:
        is_pretrained = self.setup.config.model.has_starting_weights()
        redrawn = self.part("head" if is_pretrained else "all")

        def draw_model(j: int) -> raysim.Weights:
            return redrawn.put(weights, redrawn.take(self.fresh_weights(j)))

        others = [draw_model(j) for j in range(1, self.settings.clusters)]
        first = weights
        if is_pretrained and others:  # every client would prefer the one trained head to all the new ones
            first = draw_model(0)
        if any(other.parameters.equal(first.parameters) for other in others):
            raise raysim.ConfigError(
                "model.name: ifca's models must start apart, and this one is the same under any seed."
            )
        return [(model, raysim.Moments()) for model in (first, *others)]

    def broadcast(self, clusters: list[Cluster]) -> list[raysim.Weights]:
        return [model for model, _ in clusters]

    def personalize(self, client: raysim.Client, state: None) -> raysim.Weights:
        models: list[raysim.Weights] = client.message
        return min(models, key=client.loss)

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        start = self.personalize(client, state)
        j = next(index for index, model in enumerate(client.message) if model is start)
        trained = client.train(start)
        weight = client.mean_weight
        sums: dict[str, Tensor | float] = {
            f"delta{j}": weight * (start.parameters - trained.weights.parameters),
            f"statistics{j}": weight * trained.weights.statistics.double(),
            f"counters{j}": weight * trained.weights.counters.double(),
            f"weight{j}": weight,
            f"size{j}": 1,
        }
        return raysim.ClientUpdate(trained, sums=sums, bytes_up=start.nbytes + INDEX_BYTES)

    def update_server(self, round: raysim.Round, clusters: list[Cluster]) -> raysim.ServerUpdate:
        stepped = [self._step_cluster(round, j, cluster) for j, cluster in enumerate(clusters)]
        sizes = {f"cluster_{j}_clients": round.sums.get(f"size{j}", 0) for j in range(len(clusters))}
        return raysim.ServerUpdate(round.weights, stepped, metrics=sizes)

    def _step_cluster(self, round: raysim.Round, j: int, cluster: Cluster) -> Cluster:
        weight = round.sums.get(f"weight{j}")
        if not weight:
            return cluster
        model, moments = cluster
        mean_delta = round.sums[f"delta{j}"] / weight
        statistics = round.sums[f"statistics{j}"] / weight
        counters = round.sums[f"counters{j}"] / weight
        parameters, moments = self.server_step(replace(round, weights=model, mean_delta=mean_delta), moments)
        return raysim.Weights(parameters, statistics.to(model.statistics), counters.round().long()), moments
