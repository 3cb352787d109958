"""Random networks whose input is ids."""

import random

import torch
from torch import nn

from tests.training.compiled.families.views import Block
from tests.training.compiled.networks import CLASSES, VOCABULARY, Ids


def mean_of_real_tokens(m, ids):
    is_real = (ids != 0).unsqueeze(-1)
    tokens = m.words(ids) * 2 + m.positions(torch.arange(ids.size(1)))
    return (m.layer(tokens).relu() * is_real).sum(1) / (is_real.sum(1).to(tokens.dtype) + 1)


def maximum_over_time(m, ids):
    return m.layer(m.words(ids).transpose(1, 2)).relu().max(dim=2)[0]


def by_column(m, ids):
    return m.words(ids[:, 0]) * m.others(ids[:, 1:].T).sum(0) + m.words(ids[:, -1])


def up_to_length(m, ids):
    is_late = torch.arange(ids.shape[1]) >= ids.ne(0).sum(1, keepdim=True)
    return m.words(ids).masked_fill(is_late[..., None], 0).mean(1)


def make_bodies(rng, width):
    def words():
        return nn.Embedding(VOCABULARY, width, padding_idx=rng.choice([None, 0, -1]))

    return [
        lambda: Block(
            mean_of_real_tokens, words=words(), positions=nn.Embedding(9, width), layer=nn.Linear(width, width)
        ),
        lambda: Block(maximum_over_time, words=words(), layer=nn.Conv1d(width, width, 2)),
        lambda: Block(by_column, words=words(), others=words()),
        lambda: Block(up_to_length, words=words()),
        lambda: nn.EmbeddingBag(VOCABULARY, width, mode="sum", padding_idx=rng.choice([None, 0])),
        lambda: nn.EmbeddingBag(VOCABULARY, width, mode="mean", padding_idx=1),
    ]


SEEDS = range(18)


def random_network(seed, dtype=torch.float64):
    """And the shape of its inputs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    width = rng.choice([3, 16, 37])
    bodies = make_bodies(rng, width)
    network = nn.Sequential(bodies[(seed + seed // len(bodies)) % len(bodies)](), nn.Linear(width, CLASSES))
    next(network.parameters()).requires_grad_(seed % 5 < 4)
    return network.to(dtype), Ids((rng.randint(2, 9),))
