"""Networks as libraries and researchers write them get the compiled path in a default run.

A run takes that path only after a parity check, in which its steps equal autograd's in float64.
"""

import math

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional
from torchvision import models, transforms

pytestmark = pytest.mark.slow


class Mixer(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1))
        self.embed = nn.Linear(3 * 4 * 4, 32)
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(2))
        self.tokens = nn.Sequential(nn.Linear(64, 20), nn.GELU(), nn.Dropout(0.1), nn.Linear(20, 64))
        self.channels = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.head = nn.Linear(32, num_classes)

    def forward(self, x):
        patches = ((x - self.mean) / 0.25).unfold(2, 4, 4).unfold(3, 4, 4)
        x = self.embed(patches.permute(0, 2, 3, 1, 4, 5).contiguous().view(x.size(0), 64, -1))
        x = x + self.tokens(self.norms[0](x).transpose(1, 2)).transpose(1, 2)
        x = x + self.channels(self.norms[1](x))
        return self.head(x.mean(dim=1))


class UNet(nn.Module):
    """Its convolutions have no padding. One skip connection is cropped, and for the other the deeper map is padded."""

    def __init__(self, num_classes):
        super().__init__()
        self.down = nn.ModuleList([nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3), nn.Conv2d(16, 32, 3)])
        self.up = nn.ConvTranspose2d(32, 16, 2, 2)
        self.merge = nn.ModuleList([nn.Conv2d(32, 8, 3), nn.Conv2d(16, num_classes, 3)])

    def forward(self, x):
        first = self.down[0](x).relu()
        second = self.down[1](functional.max_pool2d(first, 2)).relu()
        x = self.up(self.down[2](functional.max_pool2d(second, 2)).relu())
        x = self.merge[0](torch.cat([x, transforms.CenterCrop(x.shape[2:])(second)], dim=1)).relu()
        x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        rows = first.size()[2] - x.size()[2]
        x = functional.pad(x, [rows // 2, rows - rows // 2] * 2)
        return functional.adaptive_avg_pool2d(self.merge[1](torch.cat([first, x], dim=1)), 1).squeeze()


class Gated(nn.Module):
    """Has the gates of CBAM and of ECA."""

    def __init__(self, num_classes):
        super().__init__()
        self.stem = nn.Conv2d(12, 24, 3, padding=1, padding_mode="reflect")
        self.by_channel = nn.Conv1d(1, 1, 3, padding=1, bias=False)
        self.by_pixel = nn.Conv2d(2, 1, 7, padding=3)
        self.prototypes = nn.Parameter(torch.randn(24, num_classes))

    def forward(self, x):
        x = self.stem(torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)).relu()
        pooled = functional.adaptive_avg_pool2d(x, 1).squeeze(-1).transpose(-1, -2)
        x = x * self.by_channel(pooled).transpose(-1, -2).unsqueeze(-1).sigmoid().expand_as(x)
        largest, _ = torch.max(x, dim=1, keepdim=True)
        x = x * torch.sigmoid(self.by_pixel(torch.cat([torch.mean(x, dim=1, keepdim=True), largest], dim=1)))
        return functional.normalize(x.mean([2, 3])) @ functional.normalize(self.prototypes, dim=0) / 0.1


class TextTransformer(nn.Module):
    def __init__(self, num_classes, vocabulary):
        super().__init__()
        self.words = nn.Embedding(vocabulary, 32, padding_idx=0)
        self.register_buffer("positions", torch.sin(torch.arange(50)[:, None] * torch.rand(32))[:, None])
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48), 2, enable_nested_tensor=False)
        self.head = nn.Linear(32, num_classes)

    def forward(self, ids):
        is_padding = ids == 0
        x = self.words(ids.t()) * math.sqrt(32)
        x = self.encoder(x + self.positions[: x.size(0)], src_key_padding_mask=is_padding).transpose(0, 1)
        weights = (~is_padding).unsqueeze(-1).float()
        return self.head((x * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


def convnext(num_classes):
    stages = [models.convnext.CNBlockConfig(24, 48, 1), models.convnext.CNBlockConfig(48, None, 2)]
    return models.ConvNeXt(stages, stochastic_depth_prob=0.2, num_classes=num_classes)


def vision_transformer(num_classes):
    return models.VisionTransformer(32, 8, 2, 2, 32, 48, dropout=0.1, attention_dropout=0.1, num_classes=num_classes)


def efficientnet(num_classes):
    stages = [models.efficientnet.MBConvConfig(*stage) for stage in [(1, 3, 1, 16, 16, 1), (4, 5, 2, 16, 24, 2)]]
    return models.EfficientNet(stages, dropout=0.2, num_classes=num_classes)


def regnet(num_classes):
    stages = models.regnet.BlockParams([1, 2], [24, 48], [8, 8], [1.0, 1.0], [2, 2], se_ratio=0.25)
    return models.RegNet(stages, num_classes)


def timm_vit(num_classes):
    settings = {"embed_dim": 48, "depth": 2, "num_heads": 3, "init_values": 0.1, "drop_path_rate": 0.2}
    return timm.models.VisionTransformer(32, 8, num_classes=num_classes, **settings)


NETWORKS = {
    "mixer": Mixer,
    "unet": UNet,
    "gated": Gated,
    "convnext": convnext,
    "vision_transformer": vision_transformer,
    "efficientnet": efficientnet,
    "regnet": regnet,
    "mobilenet_v3": lambda classes: models.mobilenet_v3_small(num_classes=classes, width_mult=0.5),
    "mobilenet_v2": lambda classes: models.mobilenet_v2(num_classes=classes),
    "mnasnet": lambda classes: models.mnasnet0_5(num_classes=classes),
    "shufflenet": lambda classes: models.ShuffleNetV2([2, 1, 1], [24, 44, 64, 64, 32], classes),
    "densenet": lambda classes: models.DenseNet(12, (2, 2), 24, drop_rate=0.1, num_classes=classes),
    "swin": lambda classes: models.SwinTransformer([2, 2], 32, [2, 2], [2, 4], [4, 4], num_classes=classes),
    "timm_vit": timm_vit,
    "timm_mobilenet": lambda classes: timm.create_model("tf_mobilenetv3_small_minimal_100", num_classes=classes),
}


def find_path(train, folder, inputs, model, kind):
    np.savez(folder / "data.npz", x=inputs, y=np.arange(len(inputs)) % 3)
    config = {"data": {"source": folder / "data.npz", "kind": kind}, "partition.clients": 2, "server.cohort": 2}
    run = train(config, {"rounds": 0, "model": model})
    return run.settings["resources"]["path"], [notice for notice in run.notices if "path" in notice]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_of_images_gets_the_compiled_path(train, tmp_path, name):
    def build(input_shape, num_classes):
        return NETWORKS[name](num_classes)

    images = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8)
    assert find_path(train, tmp_path, images, build, "image") == ("compiled", [])


def test_a_transformer_of_padded_text_gets_the_compiled_path(train, tmp_path):
    def build(input_shape, num_classes, vocabulary):
        return TextTransformer(num_classes, vocabulary)

    rng = np.random.default_rng(0)
    ids = rng.integers(1, 20, (30, 9)) * (np.arange(9) < rng.integers(2, 10, (30, 1)))
    assert find_path(train, tmp_path, ids, build, "tokens") == ("compiled", [])
