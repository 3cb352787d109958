"""The low-rank path: many small clients step together through one copy of a dense network.

After k steps of bare SGD, a client's weight matrix is W − η·Σⱼ Dⱼᵀ·Aⱼ, where Aⱼ are the layer's inputs
at step j and Dⱼ the gradients at its outputs. So all clients share the product with W, each adds a small
correction from its own history, and the sum of their updates is one more product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raysim.config.schema import Config
from raysim.training import schedule
from raysim.training.client import Client, Equipment
from raysim.training.layers import is_altered
from raysim.training.together import GroupSteps

# The correction grows with the square of the examples that a client sees in a round.
MAX_EXAMPLES = 256

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity)


def suits_steps(config: Config, largest_client: int) -> bool:
    client = config.client
    is_bare = client.optimizer != "adam" and not (client.momentum or client.weight_decay or client.clip or client.mu)
    return is_bare and schedule.most_examples_seen(config, largest_client) <= MAX_EXAMPLES


def _layers(module: nn.Module) -> list[nn.Module]:
    return [layer for child in module for layer in _layers(child)] if type(module) is nn.Sequential else [module]


def is_dense_stack(module: nn.Module, input_rank: int) -> bool:
    layers = _layers(module)
    if type(first := layers[0]) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1):
        layers = layers[1:]
    elif input_rank != 1:
        return False
    own = [parameter for layer in layers for parameter in layer.parameters()]
    return (
        all(type(layer) is nn.Linear or type(layer) in _ELEMENTWISE for layer in layers)
        and not any(getattr(layer, "inplace", False) for layer in layers)
        and list(map(id, own)) == list(map(id, module.parameters()))  # none is tied
        and all(parameter.requires_grad for parameter in own)
        and not is_altered(module)
        and not list(module.buffers())
        and all(parameter.dtype in (torch.float32, torch.float64) for parameter in own)
    )


@dataclass(frozen=True)
class _History:
    """One linear layer's inputs and output gradients, shaped [clients, steps·batch, features]."""

    layer: nn.Linear
    inputs: Tensor
    gradients: Tensor


class GroupTraining:
    """Trains the clients from the server's weights, without making any one client's weights."""

    def __init__(self, equipment: Equipment, clients: Sequence[Client]) -> None:
        equipment.model.load(clients[0].weights)
        self._lr = clients[0].lr
        plan = GroupSteps.of(clients, equipment.preprocessor)
        self.steps, size = plan.steps, int(plan.lengths.max())
        inputs, targets = (values.flatten(1, 2) for values in plan.take(slice(None)))
        inputs, shares = inputs.flatten(2), plan.shares(inputs).flatten(1)
        layers = [layer for layer in _layers(equipment.model.module) if type(layer) is not nn.Flatten]
        self._histories = {
            place: _History(
                layer,
                inputs.new_empty(*shares.shape, layer.in_features) if place else inputs,
                inputs.new_empty(*shares.shape, layer.out_features),
            )
            for place, layer in enumerate(layers)
            if isinstance(layer, nn.Linear)
        }
        # Where the first layer is linear, its inputs are known in advance, and all steps share two products.
        if 0 in self._histories:
            self._ahead = (_shared(layers[0], inputs), _overlaps(layers[0], inputs, inputs))
        losses = torch.empty_like(shares)
        for start in range(0, shares.shape[1], size):
            rows = slice(start, start + size)
            outputs, linear_outputs = self._forward(layers, inputs[:, rows], rows)
            each = equipment.task.loss(outputs.flatten(0, 1), targets[:, rows].flatten(0, 1)).view(len(clients), -1)
            gradients = torch.autograd.grad((each * shares[:, rows]).sum(), linear_outputs)
            losses[:, rows] = each.detach()
            for history, gradient in zip(self._histories.values(), gradients, strict=True):
                history.gradients[:, rows] = gradient
        is_real = shares > 0
        self.losses: list[float] = (losses.double().where(is_real, 0).sum(dim=1) / is_real.sum(dim=1)).tolist()

    def weighted_delta(self, weights: Sequence[float], clients: slice = slice(None)) -> Tensor:
        """Σ weight·(x − y) over the clients, as a flat vector."""
        pieces = []
        for history in self._histories.values():
            factors = history.gradients.new_tensor([self._lr * weight for weight in weights]).view(-1, 1, 1)
            gradients = (history.gradients[clients] * factors).flatten(0, 1)
            pieces.append((gradients.T @ history.inputs[clients].flatten(0, 1)).flatten())
            if history.layer.bias is not None:
                pieces.append(gradients.sum(dim=0))
        return torch.cat(pieces)

    def _forward(self, layers: list[nn.Module], values: Tensor, rows: slice) -> tuple[Tensor, list[Tensor]]:
        linear_outputs = []
        for place, layer in enumerate(layers):
            if not (history := self._histories.get(place)):
                values = layer(values)
                continue
            before = slice(rows.start)
            if place:
                history.inputs[:, rows] = values.detach()
                outputs, overlaps = _shared(layer, values), _overlaps(layer, values, history.inputs.data[:, before])
            else:
                outputs, overlaps = self._ahead[0][:, rows], self._ahead[1][:, rows, before]
            if rows.start:
                outputs = outputs.baddbmm(overlaps, history.gradients[:, before], alpha=-self._lr)
            values = outputs.requires_grad_()
            linear_outputs.append(values)
        return values, linear_outputs


def _shared(layer: Any, values: Tensor) -> Tensor:
    """One product for all clients; a strided input would be multiplied client by client."""
    bias = None if layer.bias is None else layer.bias.detach()
    return nn.functional.linear(values.contiguous(), layer.weight.detach(), bias)


def _overlaps(layer: Any, values: Tensor, earlier: Tensor) -> Tensor:
    """A bias is a weight on an input that is always 1."""
    return (values @ earlier.mT).add_(float(layer.bias is not None))
