"""Convolutions, norms, poolings, dropout, residual sums and concatenations."""

import random

import torch
from torch import nn
from torch.nn import functional

from tests.training.compiled.networks import CLASSES, WIDTHS, Function, Joined, Residual

SEEDS = range(72)


def _norm(rng, channels):
    groups = rng.choice([n for n in range(1, channels + 1) if channels % n == 0])
    affine = rng.random() < 0.8
    batch = nn.BatchNorm2d(channels, 0.1, rng.choice([0.1, 0.3]), affine)
    return rng.choice([batch, nn.GroupNorm(groups, channels, 0.1, affine)])


def _same(rng, inputs, outputs):
    return nn.Conv2d(inputs, outputs, rng.choice([1, 2, 3, 3, 5]), padding="same", bias=rng.random() < 0.7)


def _layer(rng, channels):
    def pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    width, ceil = rng.choice(WIDTHS), rng.random() < 0.5
    style = rng.choice(["in place", "relu", "twice"])
    return rng.choice(
        [
            lambda: nn.Conv2d(channels, width, pair(1, 2, 3, 4), pair(1, 1, 2, 3), pair(0, 1, 2), pair(1, 1, 2)),
            lambda: nn.Sequential(_same(rng, channels, width), nn.ReLU(ceil)),
            lambda: nn.Sequential(_same(rng, channels, width), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=ceil)),
            lambda: nn.Conv2d(channels, width, 3, padding=rng.choice([0, 1, 2])),
            lambda: _norm(rng, channels),
            lambda: nn.ReLU(),
            lambda: nn.MaxPool2d(pair(2, 3), pair(1, 2), pair(0, 1), pair(1, 1, 2), ceil_mode=ceil),
            lambda: nn.AvgPool2d(pair(2, 3), pair(1, 2), pair(0, 1), ceil, rng.random() < 0.5),
            lambda: rng.choice([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(pair(2, 3, 5, None)),
            lambda: rng.choice([nn.Dropout, nn.Dropout2d])(0.3),
            lambda: Function(lambda x, training: functional.dropout(x, 0.2, training)),
            lambda: Residual(nn.Sequential(_same(rng, channels, channels), _norm(rng, channels)), style),
            lambda: Residual(_same(rng, channels, channels), style),
            lambda: Joined(*(_same(rng, channels, rng.choice(WIDTHS)) for _ in range(2))),
            lambda: Joined(nn.Identity(), nn.Sequential(_same(rng, channels, 16), nn.ReLU()), nn.Identity()),
        ]
    )()


def random_network(seed, dtype=torch.float64):
    """And the shape of its inputs."""
    rng, layers = random.Random(seed), []
    torch.manual_seed(seed)
    shape = (rng.choice([1, 3, 9, 16]), rng.randint(1, 13), rng.randint(2, 13))
    values, count = torch.randn(2, *shape), rng.randint(1, 7)
    while len(layers) < count:
        layer = _layer(rng, values.shape[1])
        try:
            made = layer(values.clone())
        except (RuntimeError, ValueError):  # a window that is larger than the map
            continue
        # A window may lie wholly in the padding.
        if made.isfinite().all() and made.shape[1] < 150 and (made != made[:1]).any():
            values, layers = made, [*layers, layer]
    if rng.random() < 0.3:
        layers.append(Function(lambda x, _: x.mean((2, 3))))
        values = values[:, :, 0, 0]
    head = [Function(lambda x, _: x.reshape(x.size(0), -1)), nn.Linear(values[0].numel(), width := rng.choice(WIDTHS))]
    head += rng.sample([nn.BatchNorm1d(width, 0.1), nn.LayerNorm(width, 0.1), nn.ReLU(), nn.Dropout(0.4)], 2)
    network = nn.Sequential(*layers, *head, nn.Linear(width, CLASSES), *[nn.LogSoftmax(1)] * (seed % 4 == 0))
    for parameter in network.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    for parameter in list(network.parameters())[:-1]:
        parameter.requires_grad_(seed % 5 > 0 or rng.random() < 0.5)
    return network.to(dtype), shape
