"""Random networks of depthwise and grouped convolutions, with the norms and activations that go with them."""

import random

import torch
from torch import nn

from tests.training.compiled.networks import CLASSES, Joined, Residual

SEEDS = 15
# The number of groups, and the input and output channels of each.
GROUPINGS = [(3, 1, 1), (32, 1, 1), (20, 1, 2), (40, 1, 1), (9, 4, 4), (3, 24, 8), (2, 16, 32), (24, 1, 1), (2, 19, 5)]


def _norm(rng, channels, rank):
    groups = rng.choice([count for count in range(1, channels + 1) if channels % count == 0])
    batch_norm = (nn.BatchNorm1d, nn.BatchNorm2d)[rank - 1](channels, 0.1)
    norm = rng.choice([batch_norm, batch_norm, nn.GroupNorm(groups, channels, 0.1)])
    norm.weight.data.uniform_(0.5, 4)
    norm.bias.data.normal_(std=0.3)
    return nn.Sequential(norm, rng.choice([nn.ReLU6, nn.ReLU, nn.SiLU, nn.Hardswish, nn.Identity])())


def _stage(rng, channels, lengths, grouping):
    """A pointwise convolution, and a grouped one whose window fits the map."""
    rank = len(lengths)
    convolution = (nn.Conv1d, nn.Conv2d)[rank - 1]
    groups, group_inputs, group_outputs = grouping
    inputs, outputs = groups * group_inputs, groups * group_outputs
    sizes = [rng.choice([1, 2, 3, 3, 5]) for _ in lengths]
    dilations = [rng.choice([1, 1, 2]) if size % 2 else 1 for size in sizes]
    paddings = [dilation * (size // 2) + (rng.random() < 0.1) for size, dilation in zip(sizes, dilations, strict=True)]
    strides = [rng.choice([1, 1, 2, 3]) for _ in lengths]
    grouped = convolution(inputs, outputs, sizes, strides, paddings, dilations, groups, bias=rng.random() < 0.4)
    keeps_shape = convolution(outputs, outputs, 3, padding=1, groups=groups)
    after = [
        nn.ReLU(),
        _norm(rng, outputs, rank),
        Residual(keeps_shape, rng.choice(["relu", "twice"])),
        nn.Sequential(_norm(rng, outputs, rank), keeps_shape, _norm(rng, outputs, rank)),
        Joined(keeps_shape, nn.Identity()),
    ]
    return nn.Sequential(convolution(channels, inputs, 1), _norm(rng, inputs, rank), grouped, rng.choice(after))


def _inverted_residual(rng, width):
    """At the last seed's size, its depthwise convolution and both its norms run in several bands of channels."""
    depthwise = nn.Conv2d(width, width, 3, rng.choice([1, 2]), 1, groups=width, bias=rng.random() < 0.5)
    middle = [nn.BatchNorm2d(width, 0.1), rng.choice([nn.ReLU6, nn.SiLU])(), depthwise, nn.BatchNorm2d(width, 0.1)]
    branches = [nn.Sequential(*middle, nn.Hardswish(), nn.AdaptiveAvgPool2d(2)), nn.AdaptiveAvgPool2d(2)]
    joined = Joined(*rng.sample(branches, 2))
    return nn.Sequential(nn.Conv2d(3, width, 1), joined, nn.Flatten(), nn.Linear(8 * width, CLASSES))


def random_network(seed, dtype=torch.float64):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    if seed % 5 == 4:
        return _inverted_residual(rng, 40).to(dtype), (3, min(seed, 12), 10)
    shape = (3, 11) if seed % 4 == 3 else (3, rng.choice([1, 4, 9]), rng.choice([2, 4, 10]))
    layers = [(nn.InstanceNorm1d, nn.InstanceNorm2d)[len(shape) - 2](3, 0.1, affine=seed % 4 == 0)] * (seed % 2 == 0)
    values = torch.randn(2, *shape)
    for grouping in (GROUPINGS[seed % len(GROUPINGS)], rng.choice(GROUPINGS)):
        layers.append(_stage(rng, values.shape[1], values.shape[2:], grouping))
        values = layers[-1](values)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(values[0].numel(), CLASSES))
    for parameter in list(network.parameters())[:-1]:
        parameter.requires_grad_(seed % 5 > 0 or rng.random() < 0.5)
    return network.to(dtype), shape
