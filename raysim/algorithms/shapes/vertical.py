"""Vertical training (Vepakomma et al. 2018): each party holds some columns of every row, and the server the labels.

party k   sends eₖ = fₖ(its columns), gets ∂loss/∂eₖ, and steps
server    loss = task(head(ReLU([e₁, ..., e_P]))), and steps

Each batch is so one step of the joined network, which is the run's model. Nothing is averaged, and all optimizers keep
their state. To show what a party gains, its network is also trained alone, with a head of its own.
"""

import math
from collections.abc import Iterator
from typing import Any

import raysim

State = dict[str, tuple[raysim.Weights | None, raysim.Moments]]
"""By a model's name, its weights and its optimizer's state. Those of the joined network are the run's."""

_JOINED = "global"
_NO_UPDATE = "under vertical training the parties send embeddings, and {} acts only on updates of the weights."
_ALL_PARTIES = "every step needs all the parties, so vertical training cannot work with {}."


class Vertical(raysim.Algorithm):
    class Settings(raysim.Settings):
        embedding: raysim.Count = 64
        """The outputs of each party's network."""
        baselines: bool = True
        """Also train each party alone, for the report. That counts towards neither the bytes nor the simulated time."""

    traits = raysim.Traits(
        ignores=(
            *("client.clip", "data.augment", "server.weighting", "evaluation.finetune", "model.lora"),
            *("partition.rotation", "partition.feature_noise", "partition.label_noise", "partition.seed"),
            *("devices.availability", "devices.dropout", "devices.server_seconds_per_example"),
            "diagnostics.distance",
            "heterogeneity.fraction",
        ),
        implies={"client.keep_state": True, "model.init": "random", "model.trainable": "all"},
        requires={"partition.kind": "vertical", "server.cohort": 1.0, "diagnostics.every": 0},
        defaults={"evaluation.every": 1},
        refuses={
            raysim.Effect.COMPRESSES: _NO_UPDATE,
            raysim.Effect.ALTERS_UPDATES: _NO_UPDATE,
            raysim.Effect.READS_SINGLE_UPDATES: _NO_UPDATE,
            raysim.Effect.CHOSEN_COHORT: _ALL_PARTIES,
            raysim.Effect.OVER_SELECTION: _ALL_PARTIES,
            raysim.Effect.DEADLINE: _ALL_PARTIES,
            raysim.Effect.ASYNCHRONY: _ALL_PARTIES,
        },
    )
    fixed_work = True

    def models(self) -> dict[str, Any]:
        name = self.setup.config.model.name
        parties = range(self._party_count if self.settings.baselines else 0)
        return {_JOINED: name} | {f"party_{party}_alone": raysim.PartyAlone(name, party) for party in parties}

    def init_server(self, weights: raysim.Weights) -> State:
        return dict.fromkeys(self.models(), (None, raysim.Moments()))

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        """Train the joined network. The one client has all the rows, and stands for all the parties and the server."""
        trained = client.train(moments=client.message)
        epochs, further_steps = divmod(trained.steps, math.ceil(client.examples / client.batch_size))
        examples = epochs * client.examples + further_steps * client.batch_size
        traffic = self._party_count * self._count_embedding_bytes(examples)
        return raysim.ClientUpdate(
            trained, upload=(trained.weights, trained.moments), bytes_up=traffic, bytes_down=traffic
        )

    def train_alone(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        trained = client.train(moments=client.message)
        return raysim.ClientUpdate(upload=(trained.weights, trained.moments), bytes_up=0, bytes_down=0)

    def run_round(self, server: raysim.Server, state: State) -> raysim.ServerUpdate:
        _, moments = state[_JOINED]
        joined, moments = server.train(self.train_client, moments).uploads[0]
        new_state: State = {_JOINED: (None, moments)}
        for name, (weights, moments) in state.items():
            if name != _JOINED:
                new_state[name] = server.train(self.train_alone, moments, start=weights, model=name).uploads[0]
        return raysim.ServerUpdate(joined, new_state)

    def evaluated_models(self, weights: raysim.Weights, state: State) -> Iterator[raysim.Candidate]:
        yield raysim.Candidate(weights)
        for name, (alone, _) in state.items():
            if name != _JOINED:
                yield raysim.Candidate(alone or self.initial_weights(name), prefix=name, model=name)

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        """`time_round` counts it for each party."""
        return 0, 0

    def time_round(self, timing: raysim.RoundTiming) -> dict[int, float]:
        """Each step lasts as long as its slowest party. Party k has the device of client k."""
        examples = int(timing.costs[0][0].examples)
        traffic = self._count_embedding_bytes(examples)
        cost = raysim.Cost(traffic, examples, traffic)
        return {0: max(timing.seconds(party, cost) for party in range(self._party_count))}

    @property
    def _party_count(self) -> int:
        assert self.setup.data.parties
        return len(self.setup.data.parties)

    def _count_embedding_bytes(self, examples: int) -> int:
        return int(examples * self.settings.embedding * self.initial_weights().parameters.itemsize)
