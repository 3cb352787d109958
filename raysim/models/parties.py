"""The network of a vertical partition: one for each party's inputs, and a head on all their embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from raysim.core.errors import ConfigError
from raysim.data.description import Description
from raysim.models.freezing import get_input_dtype, run_on_sample


@dataclass(frozen=True)
class PartyAlone:
    """For `Algorithm.models` under a vertical partition: one party's network, with a head of its own."""

    name: Any
    """The party's network, as `model.name` gives it."""
    party: int

    def __call__(self) -> nn.Module:
        raise ConfigError("raysim.PartyAlone needs partition.kind=vertical.")


class JoinedNetwork(nn.Module):
    """head([f₁(party 1's inputs), f₂(party 2's inputs), ...])"""

    def __init__(
        self, networks: Sequence[nn.Module], runs: Sequence[list[list[int]]], width: int, outputs: int
    ) -> None:
        super().__init__()
        self.parties = nn.ModuleList(networks)
        output_layer = nn.Linear(len(networks) * width, outputs, dtype=get_input_dtype(networks[0]))
        self.head = nn.Sequential(nn.ReLU(), output_layer)
        self.runs = tuple(tuple((start, stop) for start, stop in party_runs) for party_runs in runs)

    def forward(self, inputs: Tensor) -> Tensor:
        embeddings = []
        for network, runs in zip(self.parties, self.runs, strict=True):
            pieces = [inputs[..., start:stop] for start, stop in runs]
            embeddings.append(network(torch.cat(pieces, dim=-1)))
        logits: Tensor = self.head(torch.cat(embeddings, dim=1))
        return logits


def describe_party(data: Description, party: int) -> Description:
    """Return the data as one party's network sees it: its own inputs, with its embedding for outputs."""
    assert data.parties
    width = sum(stop - start for start, stop in data.parties.runs[party])
    return replace(data, input_shape=(*data.input_shape[:-1], width), num_classes=data.parties.embedding, parties=None)


def build_joined_network(builders: dict[int, Callable[[], nn.Module]], data: Description) -> JoinedNetwork:
    """Build the network of the parties that have a builder."""
    assert data.parties
    width = data.parties.embedding
    networks = [build() for build in builders.values()]
    for party, network in zip(builders, networks, strict=True):
        embedding = run_on_sample(network, describe_party(data, party))
        if not (isinstance(embedding, Tensor) and embedding.shape[1:] == (width,)):
            raise ConfigError(
                f"model.name: a party's network must return one tensor of algorithm.embedding={width} values an "
                "example. Give a class or a function that takes input_shape, and num_classes for that number."
            )
    return JoinedNetwork(networks, [data.parties.runs[party] for party in builders], width, data.num_classes)
