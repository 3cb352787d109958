"""A large model's frozen tensors: held once, and left out of what a run stores."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from raysim.config.schema import ModelConfig
from raysim.core.catalog import PUBLIC_START
from raysim.core.environment import CPU
from raysim.data.description import Description
from raysim.models.anatomy import is_hub_module
from raysim.models.freezing import frozen_tensors
from raysim.models.lora import is_adapter
from raysim.models.transfer import Transfer, fingerprint_of


class Shared(dict[str, Tensor]):
    """Tensors that nothing writes to, so that all of a node's processes may read one copy."""


@dataclass(frozen=True)
class Base:
    """What a run reads from `model.init` again, or rebuilds from the seed, in place of storing it."""

    names: frozenset[str]
    fingerprint: str


def is_left_out(settings: ModelConfig, module: nn.Module, data: Description) -> bool:
    """Whether the frozen weights are large and can be had again. Pretraining's result lives only in the cache."""
    is_probe = settings.trainable == "last_layer" and is_hub_module(module) and not data.is_text
    return (bool(settings.lora) or is_probe) and settings.init != PUBLIC_START


def base_of(module: nn.Module, loaded: Transfer | None) -> Base:
    state, frozen = module.state_dict(keep_vars=True), frozen_tensors(module)
    new = loaded.not_loaded if loaded else ()
    own = {name: frozen[name] for name in frozen if name in state and not is_adapter(name) and name not in new}
    held = {id(state[name]) for name in own}
    tied = {name for name in state if id(state[name]) in held}
    return Base(frozenset(tied | (frozen.keys() - state.keys())), fingerprint_of(own))


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name not in saved}


def unfilled(build: Callable[[], nn.Module], buffers: dict[str, Tensor]) -> nn.Module:
    """A model from transformers whose weights are yet to be put in. Until then they take no memory and no time."""
    from transformers.initialization import no_init_weights

    with no_init_weights():
        module = build()
    for name, buffer in buffers.items():
        module.get_buffer(name).copy_(buffer)
    return module


@torch.no_grad()
def holding(module: nn.Module, frozen: dict[str, Tensor], device: torch.device = CPU) -> nn.Module:
    """Puts the frozen values in. `Shared` parameters are not copied, unless to another device or type."""
    parameters = dict(module.named_parameters()) if isinstance(frozen, Shared) else {}
    for name in parameters.keys() & frozen.keys():
        value = frozen[name].to(device, parameters[name].dtype)
        torch.utils.swap_tensors(parameters[name], nn.Parameter(value, requires_grad=False))
    module.load_state_dict({name: frozen[name] for name in frozen if name not in parameters}, strict=False)
    return module.to(device)
