"""HeteroFL (Diao et al. 2021): a client of width r trains the first ⌈r·C⌉ channels of each hidden layer.

client   trains its slice, with hidden outputs divided by r;   client i has the width at i mod len(widths)
server   each coordinate becomes the plain mean over the clients that hold it, or stays

A client's logits are 0 for the classes that it lacks, and it does not hold their rows of the head. Gradients are
clipped to the norm 1, unless `client.clip` is set.

BatchNorm's statistics are not sent. A pass over the training data sets them before each evaluation.
"""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, field_validator
from torch import Tensor, nn

import raysim
from raysim.algorithms.unequal._slices import Slice, cut_slice


class HeteroFL(raysim.Algorithm):
    class Settings(raysim.Settings):
        widths: list[Annotated[float, Field(gt=0, le=1)]] = Field(default=[1, 0.5, 0.25])
        """The shares of the channels that clients hold, dealt out in turn. One must be 1."""
        mask: bool = True
        """Mask the classes that a client lacks, in its loss and in the server's mean."""

        @field_validator("widths")
        @classmethod
        def _require_full_width(cls, widths: list[float]) -> list[float]:
            if 1 not in widths:
                raise ValueError("should include 1, or part of the model would never train")
            return widths

    traits = raysim.Traits(
        implies={"server.optimizer": "sgd", "server.lr": 1, "server.weighting": "uniform"},
        defaults={"client.clip": 1},
        search_ranges={"client.lr": (0.01, 3)},
        features=(raysim.Effect.DERIVED,),
    )
    recalibrates = True
    draws_globally = False
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        data = self.setup.data
        head = self.part("head").names
        self._slices = [cut_slice(module, data.input_shape, head, width) for width in self.settings.widths]
        head_rows = {len(parameter) for name, parameter in module.named_parameters() if name in head}
        self._masks_classes = self.settings.mask and data.has_classes and head_rows == {data.num_classes}

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        size = self._get_slice(client).nbytes
        return size, size

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        model_slice = self._get_slice(client.id)
        factors = model_slice.build_factors(client.weights.parameters)
        has_class = client.class_counts > 0 if self._masks_classes else None
        trained = _train_slice(client, model_slice, factors, has_class)
        is_held = factors > 0
        if has_class is not None:
            self._drop_absent_classes(is_held, has_class)
        return raysim.ClientUpdate(
            replace(trained, delta=trained.delta * is_held),
            weight=1,
            derived=lambda delta: {"total": delta.where(is_held, 0), "holders": is_held.to(factors.dtype)},
            bytes_up=model_slice.nbytes,
            bytes_down=model_slice.nbytes,
        )

    def update_server(self, round: raysim.Round, state: None) -> raysim.ServerUpdate:
        return raysim.ServerUpdate(round.weights.parameters - round.sums["total"] / round.sums["holders"].clamp(min=1))

    def _get_slice(self, client: int) -> Slice:
        return self._slices[client % len(self._slices)]

    def _drop_absent_classes(self, is_held: Tensor, has_class: Tensor) -> None:
        """Clear those classes' rows of the head's weight and bias, in place."""
        head = self.part("head")
        slots = [slot for slot in head.slots if slot.vector == "parameters"]
        for slot, values in zip(slots, is_held.split([slot.size for slot in slots]), strict=True):
            if slot.name in head.names:
                values.view(len(has_class), -1).logical_and_(has_class[:, None])


def _train_slice(
    client: raysim.Client, model_slice: Slice, factors: Tensor, has_class: Tensor | None
) -> raysim.Trained:
    """Train the whole network as if it were the slice. `has_class` masks the logits, unless it is None."""

    def masked_loss(outputs: Any, batch: raysim.Batch) -> Tensor:
        if has_class is not None:
            outputs = raysim.logits_of(outputs).where(has_class, 0)
        return client.mean_loss(outputs, batch)

    def loss_with_narrow_norms(module: nn.Module, batch: raysim.Batch) -> Tensor:
        with model_slice.narrow_norms(module):
            return masked_loss(batch.through(module), batch)

    def direction(step: raysim.LocalStep) -> Tensor:
        return factors * step.gradient(factors * step.parameters)

    if model_slice.norm_channels:
        return client.train(direction=direction, loss=loss_with_narrow_norms)
    return client.train(
        direction=direction if model_slice.width < 1 else None,
        output_loss=None if has_class is None else masked_loss,
    )
