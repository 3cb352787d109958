"""HeteroFL (Diao et al. 2021): a client of width r trains the first ⌈r·C⌉ channels of each hidden layer.

client   trains its slice, with hidden outputs divided by r;   client i has the width at i mod len(widths)
server   each coordinate becomes the plain mean over the clients that hold it, or stays

BatchNorm's statistics are not sent. A pass over the training data sets them before each evaluation.
"""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

import raysim
from raysim.algorithms.unequal._slices import slice_of


class HeteroFL(raysim.Algorithm):
    class Settings(raysim.Settings):
        widths: list[Annotated[float, Field(gt=0, le=1)]] = Field(default=[1, 0.5, 0.25])
        """The shares of the channels that clients hold, dealt out in turn. One must be 1."""

        @field_validator("widths")
        @classmethod
        def _one_is_whole(cls, widths: list[float]) -> list[float]:
            if 1 not in widths:
                raise ValueError("should include 1, or part of the model would never train")
            return widths

    traits = raysim.Traits(
        implies={"server.optimizer": "sgd", "server.lr": 1, "server.weighting": "uniform"}, features=("derived",)
    )
    recalibrates = True
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        shape, head = self.setup.data.input_shape, self.part("head").names
        self._slices = [slice_of(module, shape, head, width) for width in self.settings.widths]

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        return (size := self._slices[client % len(self._slices)].nbytes), size

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        own = self._slices[place := client.id % len(self._slices)]
        factors = own.factors(client.weights.parameters)

        def loss(module: nn.Module, batch: raysim.Batch) -> Tensor:
            with own.narrow_norms(module):
                return client.mean_loss(batch.through(module), batch)

        def direction(step: raysim.LocalStep) -> Tensor:
            return factors * step.gradient(factors * step.parameters)

        trained = (
            client.train(direction=direction, loss=loss if own.norms else None) if own.width < 1 else client.train()
        )
        is_held = factors > 0
        return raysim.ClientUpdate(
            replace(trained, delta=trained.delta * is_held),
            weight=1,
            derived=lambda delta: {"total": delta.where(is_held, 0), f"width{place}": 1},
            bytes_up=own.nbytes,
            bytes_down=own.nbytes,
        )

    def update_server(self, round: raysim.Round, state: None) -> raysim.ServerUpdate:
        x = round.weights.parameters
        holders = torch.zeros_like(x)
        for place, own in enumerate(self._slices):
            holders.add_(own.factors(x) > 0, alpha=round.sums.get(f"width{place}", 0))
        return raysim.ServerUpdate(x - round.sums["total"] / holders.clamp(min=1))
