"""Building a model from a seed, and moving its tensors to and from the form that safetensors stores."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from raysim.config.schema import ResourcesConfig
from raysim.core.environment import CPU, isolated, seed_globals
from raysim.core.errors import ConfigError, error_context
from raysim.core.randomness import derive_seed
from raysim.data.description import Description
from raysim.models.freezing import run_on_sample
from raysim.models.state_mutations import get_state_mutations
from raysim.models.zoo import Builder


def build_seeded(build: Builder, seed: int, data: Description) -> nn.Module:
    """Build a model on the CPU with one thread, so that a seed gives the same weights whatever device trains them."""
    with isolated(ResourcesConfig(threads=1)), error_context("while building the model"):
        seed_globals(derive_seed(seed, "init"), CPU)
        module = build()
        if not isinstance(module, nn.Module):
            raise ConfigError(f"model.name: the function returned {type(module).__name__}, not an nn.Module.")
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            run_on_sample(module, data)  # gives lazy layers their shapes
    return module


def build_redrawn(build: Builder) -> nn.Module:
    """Build a model whose weights are given, and draw those that train anew, by each layer's `reset_parameters`."""
    module = build()
    for layer in module.modules():
        trains = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
        reset = getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)
        if reset and trains and all(trains):
            reset()
    return module


def is_storable(value: object) -> bool:
    """Return whether an entry of a `state_dict` is a dense tensor, which is all that safetensors stores."""
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided


def export_tensors(module: nn.Module, left_out: Container[str] = ()) -> dict[str, Tensor]:
    """Return a separate copy of each dense tensor in the `state_dict`, tied ones included, as safetensors requires."""
    tensors = {}
    for name, value in module.state_dict().items():
        if is_storable(value) and name not in left_out:
            real = torch.view_as_real(value) if value.is_complex() else value  # safetensors has no complex128
            tensors[name] = real.detach().clone(memory_format=torch.contiguous_format)
    return tensors


def restore_complex_tensors(tensors: dict[str, Tensor], state: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors, with the pairs that `export_tensors` stored turned back into what is complex in `state`."""
    restored = dict(tensors)
    for name, value in state.items():
        is_complex = is_storable(value) and value.is_complex()
        if is_complex and name in tensors and tensors[name].shape == (*value.shape, 2):
            restored[name] = torch.view_as_complex(tensors[name].clone())
    return restored


def load_some_tensors(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    """Load these tensors into a module, and leave its others as they are."""
    # The module's own dictionary carries its layers' versions, without which torchvision's MnasNet loads nothing.
    state = module.state_dict()
    state.clear()
    state.update(tensors)
    module.load_state_dict(state, strict=False)


def load_tensors(module: nn.Module, tensors: dict[str, Tensor], left_out: Container[str] = ()) -> None:
    """Load what `export_tensors` returned into a module. The rest of its state stays as it was built."""
    layers = dict(module.named_modules())
    # These buffers have no shape until the first batch, and `load_state_dict` would refuse their values.
    for name in get_state_mutations(module)["growing"].keys() & tensors.keys():
        path, _, attribute = name.rpartition(".")
        setattr(layers[path], attribute, tensors[name].clone())
    state = module.state_dict()
    tensors = restore_complex_tensors(tensors, state)
    # Without their present values, `load_state_dict` notices any of these that `tensors` lacks.
    required_names = [name for name, value in state.items() if is_storable(value) and name not in left_out]
    for name in required_names:
        del state[name]
    state.update(tensors)
    module.load_state_dict(state)
