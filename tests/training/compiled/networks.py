"""Pieces of the random networks in `families/`, and a worker's runner for a network."""

import copy

import numpy as np
import torch
from torch import nn

from raysim.core.environment import CPU
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.data.description import Description
from raysim.models.freezing import get_frozen_tensors
from raysim.tasks.supervised import Classification
from raysim.training.compiled.tracing import trace_graph
from raysim.training.flat_model import FlatModel
from raysim.training.model_cache import ModelCache

CLASSES = 5
VOCABULARY = 7
WIDTHS = (1, 3, 6, 16, 20, 32, 48, 70)


class Residual(nn.Module):
    def __init__(self, branch, style):
        super().__init__()
        self.branch, self.style = branch, style

    def forward(self, x):
        if self.style == "in place":
            y = self.branch(x)
            y += x
            return y.relu_()
        return torch.relu(x + self.branch(x)) if self.style == "relu" else self.branch(self.branch(x.relu())) + x + x


class Joined(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, self.training)


class Ids(tuple):
    """The shape of an input that is ids, each below VOCABULARY."""


def equipped(build, shape, task=None):
    """A model_cache with the model's graph, and its weights."""
    kind = "tokens" if isinstance(shape, Ids) else None
    module, data = build(), Description(shape, CLASSES, None, 1.0, [0.0], [1.0], kind=kind)
    weights = FlatModel(copy.deepcopy(module)).read()
    dtype, graph = weights.parameters.dtype, trace_graph(copy.deepcopy(module), shape, takes_ids=data.takes_ids)
    return ModelCache(
        lambda: copy.deepcopy(module),
        get_frozen_tensors(module),
        task or Classification(),
        data,
        CPU,
        dtype,
        None,
        graph,
    ), weights


def examples(shape, count, seed=0):
    rng = np.random.default_rng(seed)
    size = (count, *shape)
    inputs = rng.integers(0, VOCABULARY, size) if isinstance(shape, Ids) else rng.standard_normal(size, np.float32)
    return Examples([Block(inputs.astype(np.float32), rng.integers(0, CLASSES, count))])
