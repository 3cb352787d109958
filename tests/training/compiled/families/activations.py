"""Random networks with every activation, alone and after norms."""

import random

import torch
from torch import nn
from torch.nn import functional

from tests.training.compiled.networks import CLASSES, Function, Residual

FUNCTIONS = {
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(0.25, 3),
    "clamp above": lambda x: x.clamp_max(0.5),
    "clamp below": lambda x: torch.clip(x, min=0),
    "elu": nn.ELU(0.7, inplace=True),
    "erf": torch.erf,
    "exp": lambda x: x.clamp(max=50).exp_(),
    "gelu": nn.GELU(),
    "gelu by tanh": nn.GELU("tanh"),
    "hardsigmoid": nn.Hardsigmoid(inplace=True),
    "hardswish": nn.Hardswish(inplace=True),
    "hardtanh": nn.Hardtanh(-0.5, 1),
    "leaky_relu": nn.LeakyReLU(0.2, inplace=True),
    "leaky_relu_": lambda x: functional.leaky_relu_(x, 0.1),
    "mish": nn.Mish(),
    "pow": lambda x: x**3,
    "reciprocal": lambda x: x.abs().clamp_min(0.5).reciprocal(),
    "relu6": nn.ReLU6(inplace=True),
    "relu6 as a function": functional.relu6,
    "rsqrt": lambda x: torch.rsqrt(x.square().clamp(min=0.5)),
    "selu": nn.SELU(),
    "sigmoid": nn.Sigmoid(),
    "sigmoid_": lambda x: x.sigmoid_(),
    "silu": nn.SiLU(inplace=True),
    "softplus": nn.Softplus(2, 5),
    "sqrt": lambda x: x.clamp(min=0.5).sqrt(),
    "tanh": nn.Tanh(),
}
SEEDS = 9


def random_network(seed, dtype=torch.float64):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = rng.choice([6, 16, 20])
    shape = (3, rng.randint(1, 6), rng.randint(2, 6))
    layers = [nn.Conv2d(3, width, 1)]
    for function in list(FUNCTIONS.values())[seed % SEEDS :: SEEDS]:
        activation = function if isinstance(function, nn.Module) else Function(lambda x, _, call=function: call(x))
        norm = rng.choice([nn.BatchNorm2d(width, 0.1), nn.GroupNorm(2, width, 0.1)])
        norm.bias.data.normal_(std=0.3)
        branch = nn.Sequential(nn.Conv2d(width, width, 1), norm)
        layers += [activation, rng.choice([branch, branch, Residual(branch, "twice")]), activation]
        layers += [nn.Conv2d(width, width, 1), nn.GroupNorm(1, width, 0.1), nn.Conv2d(width, width, 1)]
    if seed % 3 == 0:
        layers += [nn.ReLU(), nn.Conv2d(width, 2 * width, 1), nn.GLU(1), nn.PReLU(width if seed % 2 else 1)]
    head = nn.Linear(width * shape[1] * shape[2], CLASSES)
    return nn.Sequential(*layers, nn.Flatten(), head).to(dtype), shape
