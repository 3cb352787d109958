"""A large model's frozen tensors: held once, and left out of what a run stores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raysim.config.model_schema import ModelConfig
from raysim.core.catalog import PUBLIC_START
from raysim.core.environment import CPU
from raysim.data.description import Description
from raysim.models.building import load_some_tensors
from raysim.models.freezing import get_frozen_tensors
from raysim.models.introspection import is_hub_module
from raysim.models.lora import is_adapter
from raysim.models.transfer import TransferRecord, fingerprint_tensors


class SharedTensors(dict[str, Tensor]):
    """Tensors that nothing writes to, so that all of a node's processes may read one copy."""


@dataclass(frozen=True)
class FrozenBase:
    """The frozen tensors that a run reads from `model.init` again, or rebuilds from the seed, and so does not store."""

    names: frozenset[str]
    fingerprint: str


def can_omit_frozen_base(settings: ModelConfig, module: nn.Module, data: Description) -> bool:
    """Return whether the frozen weights are large and can be had again. Pretraining's result is only cached.

    A module's weights may be nowhere but in the user's process.
    """
    is_linear_probe = settings.trainable == "last_layer" and is_hub_module(module) and not data.predicts_tokens
    return (bool(settings.lora) or is_linear_probe) and settings.init != PUBLIC_START and not settings.find_module()


def describe_frozen_base(module: nn.Module, loaded: TransferRecord | None) -> FrozenBase:
    """Return which frozen tensors a run need not store. Adapters, and what `model.init` lacked, are not among them."""
    state = module.state_dict(keep_vars=True)
    frozen = get_frozen_tensors(module)
    not_loaded = loaded.not_loaded if loaded else ()
    base_tensors = {
        name: tensor
        for name, tensor in frozen.items()
        if name in state and not is_adapter(name) and name not in not_loaded
    }
    base_ids = {id(state[name]) for name in base_tensors}
    names_with_ties = {name for name in state if id(state[name]) in base_ids}
    non_persistent_names = frozen.keys() - state.keys()
    return FrozenBase(frozenset(names_with_ties | non_persistent_names), fingerprint_tensors(base_tensors))


def get_non_persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that the `state_dict` leaves out."""
    saved_names = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name not in saved_names}


def build_uninitialised(build: Callable[[], nn.Module], buffers: dict[str, Tensor]) -> nn.Module:
    """Build a model from transformers without initialising its weights, which then take no memory and no time."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        module = build()
    for name, buffer in buffers.items():
        module.get_buffer(name).copy_(buffer)
    return module


@torch.no_grad()
def load_frozen_tensors(module: nn.Module, frozen: dict[str, Tensor], device: torch.device = CPU) -> nn.Module:
    """Load the frozen tensors into a module, and return it on the device.

    `SharedTensors` parameters are not copied, unless to another device or type.
    """
    shareable = dict(module.named_parameters()) if isinstance(frozen, SharedTensors) else {}
    for name in shareable.keys() & frozen.keys():
        value = frozen[name].to(device, shareable[name].dtype)
        torch.utils.swap_tensors(shareable[name], nn.Parameter(value, requires_grad=False))
    load_some_tensors(module, {name: tensor for name, tensor in frozen.items() if name not in shareable})
    return module.to(device)
