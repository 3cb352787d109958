"""torchvision's SqueezeNet and ResNet-18, with their `state_dict` keys, for small and grey images too."""

from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.models.squeezenet import SqueezeNet

from raysim.models.small import Shape

# Below this side SqueezeNet's pooling leaves no pixel.
_SQUEEZENET_MIN_SIDE = 21


class _SqueezeNet(SqueezeNet):
    def forward(self, x: Tensor) -> Tensor:
        if min(x.shape[2:]) < _SQUEEZENET_MIN_SIDE:
            x = functional.interpolate(x, size=[max(32, side) for side in x.shape[2:]], mode="bilinear")
        logits: Tensor = super().forward(x.expand(-1, 3, -1, -1))
        return logits


class _ResNet(ResNet):
    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = super().forward(x.expand(-1, 3, -1, -1))
        return logits


def squeezenet1_0(input_shape: Shape, num_classes: int) -> nn.Module:
    return _SqueezeNet("1_0", num_classes)


def resnet18(input_shape: Shape, num_classes: int, norm: str = "batch") -> nn.Module:
    norm_layer = nn.BatchNorm2d if norm == "batch" else _group_norm
    return _ResNet(BasicBlock, [2, 2, 2, 2], num_classes, norm_layer=norm_layer)


def _group_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(min(32, channels), channels)
