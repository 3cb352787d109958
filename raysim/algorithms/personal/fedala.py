"""FedALA (Zhang et al. 2023): each client learns how much of x to take into its own top layers v.

w = v + (x − v)⊙W on the top layers, and x below them
client   on a sample, W ← clamp(W − lr·g(w)⊙(x − v), 0, 1);   then y trains from w;   it sends x − y, and v ← y

W starts at 1. A client's first round fits nothing, its second fits until the loss settles, and later ones make one
pass. A client is scored by the w that its next round would start from.
"""

import statistics
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import raysim

MOST_PASSES = 50
# The first fit ends once the losses of so many passes, not counting the first, have a deviation below SETTLED.
WINDOW = 10
SETTLED = 0.1
State = tuple[Tensor, Tensor, int]
"""A client's v, its W, and the number of rounds that it has trained in."""


class FedALA(raysim.Algorithm):
    class Settings(raysim.Settings):
        layers: raysim.Count = 1
        """How many of the last layers with parameters are mixed."""
        share: float = Field(default=0.8, gt=0, le=1)
        """The share of a client's examples that the mix is fitted on."""
        lr: Annotated[raysim.NonNegative, raysim.Range(0.3, 300)] = 1.0
        """The learning rate of that fit."""
        refresh: bool = True
        """Every client fits its mix to the newest model to be scored. False is quicker, and keeps its last mix."""

    traits = raysim.Algorithm.traits.but(features=(raysim.Effect.READS_DATA,))
    draws_globally = False

    def check_model(self, module: nn.Module) -> None:
        self._top = self.part(f"head:{self.settings.layers}")

    def init_client(self, weights: raysim.Weights) -> State:
        top = self._top.pick(weights.parameters)
        return top, torch.ones_like(top), 0

    def personalize(self, client: raysim.Client, state: State) -> raysim.Weights:
        local_top, mix, _ = state
        if self.settings.refresh:
            mix = self._fit_mix(client, state)
        return self._mix_models(client.weights, local_top, mix)

    def train_client(self, client: raysim.Client, state: State) -> raysim.ClientUpdate:
        local_top, _, rounds = state
        mix = self._fit_mix(client, state)
        trained = client.train(self._mix_models(client.weights, local_top, mix))
        return raysim.ClientUpdate(trained, (self._top.pick(trained.weights.parameters), mix, rounds + 1))

    def _mix_models(self, shared: raysim.Weights, local_top: Tensor, mix: Tensor) -> raysim.Weights:
        """Return w."""
        top = local_top.lerp(self._top.pick(shared.parameters), mix)
        return shared.with_parameters(self._top.place(shared.parameters, top))

    def _fit_mix(self, client: raysim.Client, state: State) -> Tensor:
        """Return W after this round's fit."""
        local_top, mix, rounds = state
        if not (rounds and self.settings.lr):
            return mix
        generator = client.generator("sample")
        rows = torch.randperm(client.examples, generator=generator, device=generator.device)
        sample = rows[: max(1, round(self.settings.share * client.examples))]
        shared = client.weights
        shared_top = self._top.pick(shared.parameters)
        difference = shared_top - local_top
        batches = [client.subset(rows) for rows in sample.split(client.batch_size)]
        losses = []
        for _ in range(MOST_PASSES if rounds == 1 else 1):
            for batch in batches:
                mixed = shared.with_parameters(self._top.place(shared.parameters, local_top.lerp(shared_top, mix)))
                gradient = client.gradient(mixed, data=batch)
                mix = mix.sub(self._top.pick(gradient.delta) * difference, alpha=self.settings.lr).clamp_(0, 1)
            losses.append(gradient.loss)
            if len(losses) > WINDOW and statistics.pstdev(losses[-WINDOW:]) < SETTLED:
                break
        return mix
