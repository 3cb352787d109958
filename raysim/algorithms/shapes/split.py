"""Split learning (Gupta and Raskar 2018; Thapa et al. 2022): clients hold a model's front, and the server its back.

On each batch a client sends the front's output with the labels, and gets its gradient. That is one step of the whole
model, so the modes differ only in what each client starts from, and in what is kept:

    mode       front                                   back
    relay      handed from client to client            trained in turn
    parallel   all start from x;  Σ pᵢ·(their fronts)   a copy for each client;  Σ pᵢ·(the copies)
    shared     all start from x;  Σ pᵢ·(their fronts)   trained in turn
"""

import math
from itertools import accumulate
from typing import Any, Literal

from torch import nn

import raysim

_NO_UPDATE = "under split learning the server sees activations and labels, and {} acts only on updates of the weights."
_INDEX_BYTES = 8
_NUMBER_BYTES = 4


class Split(raysim.Algorithm):
    class Settings(raysim.Settings):
        cut: str | int | None = None
        """The name of the front's last layer. By default the first with parameters after which one tensor crosses."""
        mode: Literal["parallel", "relay", "shared"] = "parallel"
        """SplitFed v1, the original split learning, or SplitFed v2."""
        shuffle: bool = False
        """Under `relay` and `shared`, clients go in a new random order each round, and not by their numbers."""

    traits = raysim.Traits(
        ignores=("client.clip", "client.keep_state"),
        refuses={
            raysim.Effect.COMPRESSES: _NO_UPDATE,
            raysim.Effect.ALTERS_UPDATES: _NO_UPDATE,
            raysim.Effect.READS_SINGLE_UPDATES: _NO_UPDATE,
            raysim.Effect.ASYNCHRONY: "a client waits for the server at every step, which {} does not simulate.",
        },
    )
    draws_globally = False
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        if self.settings.shuffle and self.settings.mode == "parallel":
            raise raysim.ConfigError("algorithm.shuffle: it would be ignored, since parallel clients take no turns.")
        layer = None if self.settings.cut is None else str(self.settings.cut)  # an nn.Sequential numbers its layers
        self._cut = raysim.find_cut(module, self.setup.data, layer, "algorithm.cut")
        self._front = raysim.Part(self._cut.front, self.part("all").slots)
        self._front_bytes = self._front.take(raysim.weights_of(module)).nbytes
        raysim.notify(
            f"The clients hold the model up to the layer {self._cut.layer!r}: {self._front_bytes:,} bytes, and "
            f"{self._cut.share:.0%} of its multiplications. An example's activations take {self._cut.crossing_bytes:,}."
        )

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        trained = client.train()
        epochs, further_steps = divmod(trained.steps, math.ceil(client.examples / client.batch_size))
        cost = self._count_cost(epochs * client.examples + further_steps * client.batch_size)
        return raysim.ClientUpdate(trained, bytes_down=cost.bytes_down, bytes_up=cost.bytes_up)

    def run_round(self, server: raysim.Server, state: Any) -> raysim.ServerUpdate:
        if self.settings.mode == "parallel":
            return raysim.ServerUpdate(server.train(self.train_client).means["server"].applied_to(server.weights))
        handed_on = server.weights
        fronts: raysim.Aggregate | None = None
        for client in self._put_in_order(server.round, server.cohort):
            update = server.train(self.train_client, start=handed_on, clients=[client]).means["server"]
            handed_on = update.applied_to(handed_on)
            if self.settings.mode == "shared":
                fronts = raysim.Aggregate.weighted_mean([fronts, update]) if fronts else update
                handed_on = self._front.put(handed_on, self._front.take(server.weights))
        if fronts:
            handed_on = self._front.put(handed_on, self._front.take(fronts.applied_to(server.weights)))
        return raysim.ServerUpdate(handed_on)

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        """`time_round` adds what depends on the steps."""
        return self._front_bytes, self._front_bytes

    def time_round(self, timing: raysim.RoundTiming) -> dict[int, float]:
        server_seconds = (self.setup.config.devices.server_seconds_per_example or 0) * (1 - self._cut.share)
        seconds = {}
        for client in self._put_in_order(timing.round, sorted(timing.costs)):
            examples = int(sum(cost.examples for cost in timing.costs[client]))
            seconds[client] = timing.seconds(client, self._count_cost(examples)) + examples * server_seconds
        if self.settings.mode == "parallel":
            return seconds
        return dict(zip(seconds, accumulate(seconds.values()), strict=True))

    def _put_in_order(self, round_number: int, clients: list[int]) -> list[int]:
        if not self.settings.shuffle:
            return clients
        # A client's place must not depend on who else has dropped out.
        return sorted(clients, key=lambda client: self.rng("order", round_number, client).random())

    def _count_cost(self, examples: int) -> raysim.Cost:
        """Return what it costs a client to step through so many examples."""
        bytes_down = self._front_bytes + examples * self._cut.crossing_bytes
        return raysim.Cost(bytes_down, examples * self._cut.share, bytes_down + examples * self._count_label_bytes())

    def _count_label_bytes(self) -> int:
        data = self.setup.data
        if data.has_classes:
            return _INDEX_BYTES
        if data.is_text:
            return _INDEX_BYTES * data.input_shape[0]
        if data.target_kind == "mask":
            return _INDEX_BYTES * math.prod(data.input_shape[1:])
        return _NUMBER_BYTES * data.num_classes
