"""What the random transformers do not show: which layers they become, their masks, and libraries' models."""

import functools
import math

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional

from raysim.training.compiled import bernoulli, library
from raysim.training.compiled.graph import UnsupportedError
from raysim.training.compiled.layers.attention import Attention
from raysim.training.compiled.layers.products import Scores
from raysim.training.compiled.tracing import trace_graph
from raysim.training.evaluation import evaluate
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.support import ROOT
from tests.training.compiled.families import transformers
from tests.training.compiled.networks import CLASSES, Function, equipped, examples
from tests.training.compiled.test_against_autograd import one_thread, outcome  # noqa: F401
from tests.training.equal_runs import UNEQUAL, assert_equal_runs


def assert_as_under_autograd(module, shape, data=None):
    """And return the graph."""
    model_cache, weights = equipped(module.double, shape)
    data = data or examples(shape, 5)
    request = Request(data, 0, 2, 3, False, weights, weights, LocalOptimizer(0.01))
    found, expected = (outcome(kind(model_cache), request) for kind in (CompiledTrainer, PlainTrainer))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
    losses = []
    for runner in (model_cache.evaluator, model_cache.plain):
        runner.load(weights)
        losses.append(evaluate(runner, data, 4)["loss"])
    torch.testing.assert_close(*losses, rtol=1e-9, atol=1e-9, equal_nan=True)
    return model_cache.graph


def around(middle, length=4, width=8):
    return nn.Sequential(nn.Linear(4, width), middle, nn.Flatten(), nn.Linear(length * width, CLASSES))


@pytest.mark.parametrize("seed", range(7))
def test_attention_that_is_written_out_becomes_one_layer(seed):
    kinds = [type(layer) for layer in trace_graph(*transformers.random_network(seed)).layers]
    assert kinds.count(Attention) == 1 and Scores not in kinds


def test_the_last_block_computes_only_the_class_token():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
    module = around(nn.Sequential(encoder, Function(lambda x, _: x[:, 0])), length=1)
    layers = assert_as_under_autograd(module, (6, 4)).layers
    assert [layer.output.pixels for layer in layers if isinstance(layer, Attention)] == [6, 1]
    assert [layer.output.pixels for layer in layers if layer.output.channels == 12] == [6, 6, 1, 1]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_clears_its_padding_in_evaluation_as_pytorchs_nested_tensors_do():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, CLASSES)
            layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8))

        def forward(self, x):
            return self.head(self.encoder(self.embed(x), src_key_padding_mask=x[:, :, 0] == 0).mean(1))

    data = examples((6, 4), 5)
    for inputs, length in zip(data.views[0].inputs, (6, 2, 4, 1, 3), strict=True):
        inputs[length:] = 0
    assert_as_under_autograd(Text(), (6, 4), data)


def test_a_query_that_sees_no_key_gives_nan_where_attention_is_written_out():
    def attend(x, _):
        return (x @ x.transpose(1, 2)).masked_fill(torch.ones(4, 4).tril() == 1, -math.inf).softmax(-1) @ x

    model_cache, weights = equipped(lambda: around(Function(attend)), (4, 4))
    request = Request(examples((4, 4), 2), 0, 1, 2, False, weights, weights, LocalOptimizer(0.1))
    assert math.isnan(next(CompiledTrainer(model_cache).run([request])).loss)


def _draw_two_masks_first(x):
    first, second = (torch.rand(len(x), 1, 1) < 0.5 for _ in range(2))
    return x * second * first


@pytest.mark.parametrize(
    "drop",
    [
        lambda x: x * torch.bernoulli(torch.full((len(x), 1, 1), 0.6, dtype=x.dtype)) / 0.6,
        lambda x: x.mul_((torch.rand(len(x)) <= 0.8).view(-1, 1, 1).type_as(x)),
        lambda x: x * (torch.rand_like(x[:, :, :1]) >= 0.5),
        torchvision.ops.StochasticDepth(0.5, "batch"),
        torchvision.ops.StochasticDepth(0.4, "row"),
    ],
)
def test_other_ways_to_drop_give_the_masks_of_the_plain_path(drop):
    assert_as_under_autograd(around(Function(lambda x, training: drop(x) if training else x)), (4, 4))


@pytest.mark.parametrize("row_length", [4, 3])
def test_a_view_whose_examples_lie_in_turns_gets_the_masks_of_the_plain_path(row_length):
    def drop(x, training):
        rows = x.transpose(0, 1).reshape(-1, row_length)
        return functional.dropout(rows, 0.5, training).view(4, -1, 12).transpose(0, 1)

    assert_as_under_autograd(around(Function(drop), width=12), (4, 4))


@pytest.mark.parametrize("view", [lambda x: x.flip(1), lambda x: x.view(-1, 3, 16), lambda x: x.roll(5, 2)])
def test_a_view_that_mixes_channels_and_pixels_gets_the_masks_of_the_plain_path(view):
    middle = nn.Sequential(Function(lambda x, _: view(x)), nn.Dropout())
    assert_as_under_autograd(around(middle, width=12), (4, 4))


class Multiplying(nn.Module):
    def __init__(self, multiply, *shape):
        super().__init__()
        self.multiply, self.matrix = multiply, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.multiply(x, self.matrix)


@pytest.mark.parametrize(
    "layer",
    [
        Multiplying(lambda x, matrix: x @ matrix, 8, 8),
        Multiplying(lambda x, matrix: matrix @ x, 4, 4),
        Multiplying(lambda x, matrix: x @ matrix.T, 8, 8),
        Multiplying(lambda x, matrix: x[:, 0] @ matrix, 8, 32),
        Multiplying(lambda x, matrix: x @ (matrix @ matrix), 8, 8),
        Multiplying(lambda x, vector: (x @ vector).softmax(1)[..., None] * x, 8),
        Multiplying(lambda x, vector: (vector @ x)[:, None] * x, 4),
        Multiplying(lambda x, matrix: torch.einsum("...i,ij->...j", x, matrix), 8, 8),
        Multiplying(lambda x, vector: torch.einsum("bn,bnd->bd", (x @ vector).softmax(1), x)[:, None] + x, 8),
        Multiplying(
            lambda x, bias: torch.baddbmm(bias, x, x.mT, beta=2, alpha=0.1).add(bias).div(3).softmax(2) @ x, 4, 4
        ),
        Multiplying(lambda x, gates: (x[:, 0] + gates).softmax(1)[:, None] * x, 8),
        Multiplying(lambda x, weight: functional.layer_norm(x, (8,), 1 + weight), 8),
    ],
)
def test_other_products_and_softmaxes_are_as_under_autograd(layer):
    assert_as_under_autograd(around(layer), (4, 4))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * torch.rand(len(x), 1, 1), "draws random numbers"),
        (lambda x: x + (torch.rand(x.shape) < 0.5), "draws random numbers"),
        (lambda x: (torch.rand(3), x)[1], "draws random numbers"),
        (_draw_two_masks_first, "draws random numbers"),
        (lambda x: x * (mask := torch.rand(x.shape) < 0.5) * mask, "one random mask twice"),
        (lambda x: (x[:, 0] @ x[:, 0].T @ x[:, 0])[:, None] + x, "across examples"),
        (
            lambda x: functional.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1),
            "across examples",
        ),
        (lambda x: x.softmax(0), "across examples"),
    ],
)
def test_what_is_no_mask_or_mixes_examples_is_refused(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        trace_graph(around(Function(lambda x, training: function(x) if training else x)), (4, 4))


@pytest.mark.parametrize(("skipped", "rate"), [(0, 0.9), (1, 0.5), (623, 0.0), (624, 1.0)])
def test_the_kernel_draws_as_bernoulli_does_and_leaves_the_generator_as_that_would(skipped, rate):
    kernels = library.load_kernels("double")

    def draw(fill):
        torch.manual_seed(3)
        torch.rand(skipped)
        fill(flags := torch.empty(312 * 20, dtype=torch.uint8))
        return flags, torch.rand(700)

    found = draw(lambda flags: bernoulli.fill_bernoulli(kernels, flags, rate))
    torch.testing.assert_close(found, draw(lambda flags: flags.bernoulli_(rate)), rtol=0, atol=0)


def timm_model(name, num_classes=CLASSES, **settings):
    return pytest.importorskip("timm").create_model(name, num_classes=num_classes, drop_path_rate=0.3, **settings)


LIBRARY_MODELS = {
    "torchvision's ViT": lambda: torchvision.models.VisionTransformer(16, 4, 2, 2, 24, 40, 0.1, 0.2, CLASSES),
    "torchvision's ConvNeXt": lambda: torchvision.models.ConvNeXt(
        [torchvision.models.convnext.CNBlockConfig(*sizes) for sizes in ((8, 20, 1), (20, None, 2))], 0.4, 1, CLASSES
    ),
    "timm's ViT": lambda: timm_model("vit_tiny_patch16_224", img_size=16, patch_size=4, embed_dim=24, depth=2),
    "timm's ConvNeXt": lambda: timm_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 20), patch_size=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_a_librarys_model_trains_and_evaluates_as_under_autograd(name):
    torch.manual_seed(0)
    module = LIBRARY_MODELS[name]()
    for parameter in module.parameters():  # Some begin at zero, which would hide the layers before them.
        parameter.data += 0.05 * torch.randn_like(parameter)
    assert_as_under_autograd(module, (3, 16, 16))


class Tutorial(nn.Module):
    """An encoder with PyTorch's defaults, over the rows of an image, with a causal mask and stochastic depth."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 12), nn.Linear(12, 10)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(12, 3, 20), 2, enable_nested_tensor=False)
        self.register_buffer("positions", torch.arange(96.0).view(8, 1, 12).sin())
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8), persistent=False)

    def forward(self, images):
        x = self.embed(images[:, 0]) * math.sqrt(12)
        x = transformers.drop_path_by_floor(x, self.training).transpose(0, 1) + self.positions
        return self.head(self.encoder(x, self.mask)[-1])


USERS_MODELS = {
    "tutorial": Tutorial,
    "timm": lambda: timm_model(
        "vit_tiny_patch16_224", num_classes=10, img_size=8, in_chans=1, patch_size=4, embed_dim=12, depth=2
    ),
}


def build_users_model(name, dtype, input_shape, num_classes):
    return USERS_MODELS[name]().to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", USERS_MODELS)
def test_a_users_transformer_gets_the_path_and_ends_where_the_plain_path_does(train, name):
    def run(dtype, path):
        return train(UNEQUAL, {"model": functools.partial(build_users_model, name, dtype), "resources.path": path})

    fast = run(torch.float64, "auto")
    assert fast.settings["resources"]["path"] == run(torch.float32, "auto").settings["resources"]["path"] == "compiled"
    assert_equal_runs(fast, run(torch.float64, "plain"))


@pytest.mark.slow
def test_the_benchmarks_vit_gets_the_path(train):
    run = train(UNEQUAL, {"model": f"{ROOT}/benchmarks/vit.py:vit", "rounds": 1})
    assert run.settings["resources"]["path"] == "compiled"
