"""Bottleneck ResNets with a 3×3 stem: ResNet-50 for CIFAR, FedGKT's ResNet-8, -49 and -55, and a small ResNet-11."""

from collections import OrderedDict

from torch import Tensor, nn

from raysim.models.small import Shape

EXTRACTOR_CHANNELS = 16

# (blocks, width, stride) of each stage
Stages = tuple[tuple[int, int, int], ...]
_STAGES_50: Stages = ((3, 64, 1), (4, 128, 2), (6, 256, 2), (3, 512, 2))
_STAGES_55: Stages = ((6, 16, 1), (6, 32, 2), (6, 64, 2))
_STAGES_11: Stages = ((1, 8, 2), (1, 16, 2), (1, 32, 2))
_STAGES_8: Stages = ((2, 16, 1),)


def _conv(inputs: int, outputs: int, size: int, norm: str, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs) if norm == "batch" else nn.GroupNorm(2, outputs),
    ]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, norm: str) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv(inputs, width, 1, norm),
            nn.ReLU(),
            *_conv(width, width, 3, norm, stride),
            nn.ReLU(),
            *_conv(width, 4 * width, 1, norm),
        )
        same_shape = stride == 1 and inputs == 4 * width
        self.shortcut = nn.Identity() if same_shape else nn.Sequential(*_conv(inputs, 4 * width, 1, norm, stride))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.branch(x) + self.shortcut(x)
        return total.relu()


def _resnet(channels: int, stem: int, stages: Stages, num_classes: int, norm: str) -> nn.Module:
    """An `extractor` and a `classifier`. The extractor's weights come first in the flat vectors."""
    extractor = nn.Sequential(*_conv(channels, stem, 3, norm), nn.ReLU())
    blocks, inputs = [], stem
    for count, width, stride in stages:
        for position in range(count):
            blocks.append(Bottleneck(inputs, width, 1 if position else stride, norm))
            inputs = 4 * width
    classifier = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, num_classes))
    return nn.Sequential(OrderedDict(extractor=extractor, classifier=classifier))


def resnet50_cifar(input_shape: Shape, num_classes: int, norm: str = "batch") -> nn.Module:
    return _resnet(input_shape[0], 64, _STAGES_50, num_classes, norm)


def resnet8(input_shape: Shape, num_classes: int, norm: str = "batch") -> nn.Module:
    return _resnet(input_shape[0], EXTRACTOR_CHANNELS, _STAGES_8, num_classes, norm)


def resnet11(input_shape: Shape, num_classes: int, norm: str = "batch") -> nn.Module:
    """Stands in for the deep ones on a laptop, as FedGKT's server too."""
    return _resnet(input_shape[0], EXTRACTOR_CHANNELS, _STAGES_11, num_classes, norm)


def resnet49(input_shape: Shape, num_classes: int, norm: str = "batch") -> nn.Module:
    """ResNet-49 as the classifier, behind an extractor like ResNet-8's."""
    return _resnet(input_shape[0], EXTRACTOR_CHANNELS, _STAGES_50, num_classes, norm)


def resnet55(input_shape: Shape, num_classes: int, norm: str = "batch") -> nn.Module:
    """ResNet-55 as the classifier, behind an extractor like ResNet-8's."""
    return _resnet(input_shape[0], EXTRACTOR_CHANNELS, _STAGES_55, num_classes, norm)
