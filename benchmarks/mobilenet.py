"""torchvision's MobileNets and EfficientNet, as functions that `model=` takes."""

from torch import nn
from torchvision import models


def mobilenet_v2(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Return the benchmark's workload, which is torchvision's network unchanged."""
    return models.mobilenet_v2(num_classes=num_classes)


def mobilenet_v2_cifar(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    """Return the usual variant for 32×32 images, whose first two strides are 1."""
    model = mobilenet_v2(input_shape, num_classes)
    strided = [module for module in model.modules() if isinstance(module, nn.Conv2d) and module.stride == (2, 2)]
    for convolution in strided[:2]:
        convolution.stride = (1, 1)
    return model


def mobilenet_v3_small(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return models.mobilenet_v3_small(num_classes=num_classes)


def efficientnet_b0(input_shape: tuple[int, ...], num_classes: int) -> nn.Module:
    return models.efficientnet_b0(num_classes=num_classes)
