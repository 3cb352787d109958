"""Networks of depthwise and grouped convolutions from the libraries, and the norms that they spend their time in."""

import pytest
import torch
from torch import nn
from torchvision import models
from torchvision.models.regnet import BlockParams

from raysim.training.compiled.graph import UnsupportedError
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.tracing import trace_graph
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.plain import PlainTrainer
from tests.training.compiled.networks import CLASSES, equipped, examples
from tests.training.compiled.test_against_autograd import one_thread, outcome  # noqa: F401
from tests.training.compiled.test_transformers import assert_as_under_autograd, timm_model

LIBRARY_MODELS = {
    "MobileNetV2": lambda: models.mobilenet_v2(num_classes=CLASSES, width_mult=0.35),
    "MobileNetV3": lambda: models.mobilenet_v3_small(num_classes=CLASSES, width_mult=0.5),
    "EfficientNet": lambda: models.efficientnet_b0(num_classes=CLASSES),
    "ShuffleNet": lambda: models.shufflenet_v2_x0_5(num_classes=CLASSES),
    "RegNet": lambda: models.RegNet(BlockParams([1, 2], [48, 72], [24, 24], [1, 1], [2, 2], 0.25), CLASSES),
    "timm's MobileNetV3": lambda: timm_model("mobilenetv3_small_050"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_a_librarys_model_trains_and_evaluates_as_under_autograd(name):
    torch.manual_seed(0)
    module = LIBRARY_MODELS[name]()
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            # Batches of two or three would magnify the rounding, and a bias of zero puts values on a ReLU's kink.
            norm.eps = 0.5
            norm.bias.data.normal_(std=0.3)
    assert_as_under_autograd(module, (3, 16, 16))


def build_block(norm):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 24, 1), norm(24), nn.SiLU(), nn.Conv2d(24, 24, 3, padding=1, groups=24), norm(24)]
    return nn.Sequential(*layers, nn.ReLU6(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(96, CLASSES))


@pytest.mark.parametrize(
    ("norm", "layers", "recomputes"),
    [
        (nn.BatchNorm2d, ["DepthwiseBlock"], True),
        (lambda width: nn.GroupNorm(2, width), ["Norm", "DepthwiseConvolution", "Norm"], False),
    ],
    ids=["batch", "group"],
)
def test_fused_layers_over_many_bands_tiles_and_examples(norm, layers, recomputes):
    shape = (3, 9, 13)
    model_cache, weights = equipped(lambda: build_block(norm).double(), shape)
    assert [type(layer).__name__ for layer in model_cache.graph.layers[2:-2]] == layers
    plan = model_cache.network.plan(Mode(37, model_cache.network.all_names))
    assert any(call.kernel == "normalize_again" for call in plan.whole.calls) == recomputes
    request = Request(examples(shape, 37), 0, 2, 37, False, weights, weights, LocalOptimizer(0.1))
    found, expected = (outcome(kind(model_cache), request) for kind in (CompiledTrainer, PlainTrainer))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, lambda width: nn.GroupNorm(2, width)], ids=["batch", "group"])
def test_in_float32_a_norm_keeps_its_digits_under_a_mean_far_above_the_spread(norm):
    def gradient(dtype, kind):
        module = build_block(norm)
        module[0].bias.data += 300
        model_cache, weights = equipped(lambda: module.to(dtype), (3, 16, 16))
        request = Request(examples((3, 16, 16), 16), 0, 1, 16, False, weights, weights, None)
        return next(kind(model_cache).run([request])).delta[-96 * CLASSES :]

    exact = gradient(torch.float64, PlainTrainer)
    # Plain sums of squares would leave an error of about 300² / 2²⁴ in the variance.
    assert (gradient(torch.float32, CompiledTrainer) - exact).norm() < 1e-4 * exact.norm()


def test_an_instance_norm_with_running_statistics_is_refused():
    with pytest.raises(UnsupportedError, match="instance norm with running statistics"):
        trace_graph(build_block(lambda width: nn.InstanceNorm2d(width, track_running_stats=True)), (3, 4, 4))
