"""Interpolations and transposed convolutions."""

import random

import torch
from torch import nn

from tests.training.compiled.networks import CLASSES, WIDTHS, Residual

SEEDS = range(24)


def _upsampling(rng, rank):
    mode = rng.choice(["nearest", "nearest-exact", "area", *(["linear"] if rank == 1 else ["bilinear", "bicubic"])])
    corners = rng.random() < 0.5 if "linear" in mode or "cubic" in mode else None
    if rng.random() < 0.5:
        return nn.Upsample(tuple(rng.randint(1, 14) for _ in range(rank)), mode=mode, align_corners=corners)
    factors = rng.choice([2, 3, 1.7, tuple(rng.choice([0.6, 1.0, 2.0, 2.3]) for _ in range(rank))])
    return nn.Upsample(None, factors, mode, corners, rng.choice([None, True]))


def _transposed(rng, rank, inputs, outputs):
    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    kind = nn.ConvTranspose1d if rank == 1 else nn.ConvTranspose2d
    if rng.random() < 0.25:
        return nn.Sequential(kind(inputs, outputs, 2, 2), Residual(kind(outputs, outputs, 3, padding=1), "twice"))
    stride, dilation = each(1, 2, 2, 3), each(1, 1, 2)
    extra = tuple(rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True))
    return kind(inputs, outputs, each(2, 3, 4), stride, each(0, 1), extra, 1, rng.random() < 0.7, dilation)


def random_network(seed, dtype=torch.float64):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rank, first, second = rng.choice([1, 2, 2]), rng.choice(WIDTHS), rng.choice(WIDTHS)
    shape = (3, *(rng.randint(2, 5) for _ in range(rank)))
    layers = [_transposed(rng, rank, 3, first), nn.ReLU(), _transposed(rng, rank, first, second)][: 1 + 2 * (seed % 2)]
    layers.insert(rng.randint(0, len(layers)), _upsampling(rng, rank))
    body = nn.Sequential(*layers, nn.Flatten())
    return nn.Sequential(body, nn.Linear(body(torch.zeros(1, *shape)).numel(), CLASSES)).to(dtype), shape
