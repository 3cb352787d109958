"""Which models the `low_rank` path takes."""

import torch
from torch import nn

_LAYERS = (
    nn.Linear,
    nn.Dropout,
    nn.ReLU,
    nn.LeakyReLU,
    nn.ELU,
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
    nn.Identity,
)


def is_dense(module: nn.Module, input_rank: int) -> bool:
    layers = dense_layers(module)
    own = [parameter for layer in layers for parameter in layer.parameters()]
    dropouts = [layer for layer in layers if type(layer) is nn.Dropout]
    return (
        all(type(layer) in _LAYERS and not getattr(layer, "inplace", False) for layer in layers)
        and (len(layers) < len(_layers(module)) or input_rank == 1)
        and list(map(id, own)) == list(map(id, module.parameters()))  # none is tied
        and len(set(dropouts)) == len(dropouts)
        and all(parameter.requires_grad and parameter.dtype in (torch.float32, torch.float64) for parameter in own)
        and not list(module.buffers())
    )


def dense_layers(module: nn.Module) -> list[nn.Module]:
    """Without a first `Flatten`."""
    layers = _layers(module)
    flattens = any(type(one) is nn.Flatten and (one.start_dim, one.end_dim) == (1, -1) for one in layers[:1])
    return layers[flattens:]


def _layers(module: nn.Module) -> list[nn.Module]:
    return [layer for child in module for layer in _layers(child)] if type(module) is nn.Sequential else [module]
