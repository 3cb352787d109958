"""Views that cost nothing, buffers that change between rounds, and models whose input is ids."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import raysim
from raysim.core.weights import Weights
from raysim.training.compiled.tracing import trace_graph
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer, OutputLoss
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.training.compiled.families.views import Block, three_parts, tokens
from tests.training.compiled.networks import CLASSES, VOCABULARY, Ids, equipped, examples
from tests.training.equal_runs import assert_equal_runs


def test_tokens_and_whole_blocks_of_their_features_are_read_where_they_lie():
    head = Block(lambda m, x: m.layer(tokens(x).mean(1)), layer=nn.Linear(16, CLASSES))
    network = nn.Sequential(nn.Conv2d(3, 20, 2, 2), Block(three_parts, layer=nn.Linear(20, 48)), head)
    kinds = [type(layer).__name__ for layer in trace_graph(network, (3, 8, 8)).layers]
    assert kinds.count("ChannelRange") == 3 and "Rearrangement" not in kinds


def test_buffers_are_read_from_the_weights_that_a_client_starts_from():
    buffers = {"scale": (torch.ones(4), True), "hidden": (torch.zeros(4, dtype=torch.bool), True)}
    network = Block(lambda m, x: m.layer((x * m.scale).masked_fill(m.hidden, 0)), buffers, layer=nn.Linear(4, CLASSES))
    model_cache, weights = equipped(network.double, (4,))
    changed = Weights(weights.parameters, torch.tensor([1.0, 2, 3, 4]).double(), torch.tensor([0, 1, 0, 0]))
    request = Request(examples((4,), 6), 0, 2, 3, False, weights, weights, LocalOptimizer(0.1))
    compiled = CompiledTrainer(model_cache)
    before = next(compiled.run([request])).delta
    request = replace(request, base=changed, start=changed)
    after = next(compiled.run([request])).delta
    torch.testing.assert_close(after, next(PlainTrainer(model_cache).run([request])).delta, rtol=0, atol=1e-9)
    assert not torch.allclose(before, after)


@pytest.mark.parametrize(("column", "unknown_id"), [(0, VOCABULARY), (1, VOCABULARY + 5), (1, -1)])
def test_an_id_that_its_embedding_lacks_never_reaches_a_kernel(column, unknown_id):
    tables = {"small": nn.Embedding(VOCABULARY, CLASSES), "large": nn.Embedding(VOCABULARY + 5, CLASSES)}
    network = Block(lambda m, ids: m.small(ids[:, 0]) + m.large(ids[:, 1]), **tables)
    model_cache, weights = equipped(lambda: network, Ids((2,)))
    request = Request(examples(Ids((2,)), 4), 0, 1, 4, False, weights, weights, LocalOptimizer(0.1))
    request.data.views[0].inputs[0, 1] = VOCABULARY + 4
    next(CompiledTrainer(model_cache).run([request]))
    request.data.views[0].inputs[2, column] = unknown_id
    with pytest.raises(IndexError, match=f"no row {unknown_id}"):
        next(CompiledTrainer(model_cache).run([request]))


def test_ids_in_a_buffer_are_read_and_checked_whenever_weights_are_loaded():
    members = {"table": nn.Parameter(torch.randn(3, CLASSES)), "buffers": {"rows": (torch.tensor([2, 0, 2, 1]), True)}}
    network = Block(lambda m, x: (x[:, :, None] * m.table[m.rows]).sum(1), **members)
    model_cache, weights = equipped(network.double, (4,))

    def train(kind, rows):
        start = Weights(weights.parameters, weights.statistics, torch.tensor(rows))
        request = Request(examples((4,), 6), 0, 2, 3, False, start, start, LocalOptimizer(0.1))
        return next(kind(model_cache).run([request])).delta

    torch.testing.assert_close(
        *(train(kind, [1, 1, 0, 2]) for kind in (CompiledTrainer, PlainTrainer)), rtol=0, atol=1e-9
    )
    with pytest.raises(IndexError, match="no row 3"):
        train(CompiledTrainer, [0, 3, 0, 0])


def test_a_last_log_softmax_over_the_channels_of_a_map():
    network = nn.Sequential(nn.Conv2d(2, 3, 1), nn.LogSoftmax(dim=-3))
    model_cache, weights = equipped(network.double, (2, 3, 4))
    loss = OutputLoss(lambda outputs, batch: -outputs[:, 1].square().mean())
    request = Request(examples((2, 3, 4), 6), 0, 2, 3, False, weights, weights, LocalOptimizer(0.1), loss=loss)
    found, expected = (next(kind(model_cache).run([request])).delta for kind in (CompiledTrainer, PlainTrainer))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


class Tagger(nn.Module):
    def __init__(self, input_shape, num_classes, vocabulary):
        super().__init__()
        self.words = nn.Embedding(vocabulary, 6, padding_idx=0)
        self.positions = nn.Parameter(torch.randn(1, 9, 6))
        self.head = nn.Linear(6, num_classes)
        self.double()

    def forward(self, ids):
        return self.head((self.words(ids) + self.positions[:, : ids.shape[1]]).tanh())


class Classifier(Tagger):
    def forward(self, ids):
        return self.head((self.words(ids) * self.positions[:, : ids.shape[1]]).mean(1))


class EachToken(raysim.Task):
    def loss(self, outputs, targets):
        return -outputs.log_softmax(-1)[torch.arange(len(targets)), :, targets].mean(1)


@pytest.mark.parametrize(
    "overrides",
    [
        {"model": Classifier},
        pytest.param({"model": Classifier, "algorithm": "moon"}, marks=pytest.mark.slow),
        pytest.param({"model": Tagger, "task": EachToken}, marks=pytest.mark.slow),
    ],
    ids=["classes", "a loss on the features", "logits for each token"],
)
def test_a_model_of_ids_gets_the_path_and_ends_where_the_plain_one_does(train, tmp_path, overrides):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "ids.npz", x=rng.integers(0, 11, (40, 5)), y=np.arange(40) % 3)
    config = {"data": {"source": tmp_path / "ids.npz", "kind": "tokens"}, "partition.clients": 2, "rounds": 2}
    config |= {"server.cohort": 2, "client.batch_size": 7}
    fast, plain = (train(config, overrides | {"resources.path": path}) for path in ("auto", "plain"))
    assert fast.settings["resources"]["path"] == "compiled"
    assert_equal_runs(fast, plain)


class Sentences(nn.Module):
    """PyTorch's encoder with a padding mask, the Annotated Transformer's positions, and BERT's token types."""

    def __init__(self):
        super().__init__()
        self.words, self.types = nn.Embedding(11, 8, padding_idx=0), nn.Embedding(2, 8)
        self.register_buffer("positions", torch.linspace(0, 1, 72).view(1, 9, 8))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        x = self.words(ids) + self.types(torch.zeros_like(ids)) + self.positions[:, :5].requires_grad_(False)
        return self.head(self.encoder(x, src_key_padding_mask=ids == 0)[:, 0])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_with_a_padding_mask_gets_its_ids_and_the_path(train):
    ids = torch.randint(1, 11, (40, 5), generator=torch.Generator().manual_seed(0))
    ids[::2, 3:] = 0
    data = torch.utils.data.TensorDataset(ids, torch.arange(40) % 3)
    config = {"data.source": data, "partition.clients": 2, "rounds": 2, "algorithm": "fedntd", "model": Sentences}
    fast, plain = (train(config, {"resources.path": path}) for path in ("auto", "plain"))
    assert fast.settings["resources"]["path"] == "compiled"
    torch.testing.assert_close(fast.model().state_dict(), plain.model().state_dict())
