"""Splitting the head off a graph whose body is frozen, so that the body runs once for many epochs of the head."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from raysim.training.compiled.graph import FeatureMap, Graph, Input
from raysim.training.compiled.layers.activations import Activate
from raysim.training.compiled.layers.concatenation import Concatenation
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.compiled.layers.elementwise import Add, Relu
from raysim.training.compiled.layers.norms import Norm
from raysim.training.compiled.layers.pooling import Pooling

# While they are frozen, these give an example the same values in every batch, in training as in evaluation.
_FIXED_LAYERS = (Input, Convolution, Norm, Pooling, Relu, Activate, Add, Concatenation)


class SeparateHead(NamedTuple):
    """A graph's last layer as a graph of its own, whose input is the values of `features`."""

    graph: Graph
    features: FeatureMap


def split_off_head(graph: Graph, trained_names: frozenset[str]) -> SeparateHead | None:
    """Return the head, if it is a linear layer, nothing else trains, and the body's outputs stay the same."""
    *body, head = graph.layers
    if type(head) is not Convolution or len(head.inputs) != 1 or len(body) < 2:
        return None
    if not all(type(layer) in _FIXED_LAYERS for layer in body):
        return None
    body_names = {name for layer in body for name in (*layer.parameter_names, *layer.statistic_names)}
    if body_names & trained_names.union(head.parameter_names):
        return None
    (features,) = head.inputs
    reader = Input((), features, np.arange(features.size, dtype=np.int32).tobytes())
    return SeparateHead(replace(graph, layers=(reader, head), input_shape=(features.size,)), features)
