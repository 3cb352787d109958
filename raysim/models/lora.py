"""Low-rank adapters (Hu et al. 2021) through peft: a targeted layer uses W + (alpha / rank)·B·A, and W is frozen.

With `freeze_a` only B trains (Sun et al. 2024), so the mean of the clients' factors is the mean of their products.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from raysim.config.schema import Lora
from raysim.core.errors import ConfigError, suggest
from raysim.core.notices import some
from raysim.data.description import Description
from raysim.models.anatomy import is_hub_module, layer_of
from raysim.models.freezing import FROZEN_MARK, head_of
from raysim.models.hub import added_layers
from raysim.storage.hub_models import extra

BASE, ADAPTER = ".base_layer", "lora_"
ALL_LINEAR = "all-linear"
# What attention's query and value projections are called, apart or fused with the key's.
_ATTENTION = (
    *("q_proj", "v_proj", "query", "value", "q_lin", "v_lin", "query_proj", "value_proj", "q", "v"),
    *("c_attn", "qkv", "qkv_proj", "query_key_value", "Wqkv"),
)


def with_lora(build: Callable[[], nn.Module], data: Description, settings: Lora) -> nn.Module:
    """The module keeps its class. A classifier's head trains too."""
    peft, module = extra("peft", "model.lora"), build()
    head = head_layers(module, data)
    peft.inject_adapter_in_model(peft_config(module, settings, _targets(module, settings, head)), module)
    for name, parameter in module.named_parameters():
        if is_adapter(name):  # whatever the base's type
            parameter.data = parameter.data.float() if parameter.itemsize < 4 else parameter.data
        is_held = settings.freeze_a and f"{ADAPTER}A" in name
        parameter.requires_grad_((is_adapter(name) and not is_held) or layer_of(name) in head)
    for name, layer in module.named_modules():
        if layer._buffers and name not in head:
            setattr(layer, FROZEN_MARK, hasattr(layer, "track_running_stats"))
    return module


def head_layers(module: nn.Module, data: Description) -> set[str]:
    if data.is_text:
        return set()
    return {head_of(module, data), *(added_layers(module) if is_hub_module(module) else ())}


def peft_config(module: nn.Module, settings: Lora, targets: list[str], **more: Any) -> Any:
    is_transposed = any(_is_transposed(module.get_submodule(name)) for name in targets)
    return extra("peft", "model.lora").LoraConfig(
        r=settings.rank, lora_alpha=settings.alpha, target_modules=targets, fan_in_fan_out=is_transposed, **more
    )


def is_adapter(name: str) -> bool:
    return f".{ADAPTER}A." in name or f".{ADAPTER}B." in name


def adapted_layers(module: nn.Module) -> list[str]:
    return [name.removesuffix(BASE) for name, _ in module.named_modules() if name.endswith(BASE)]


def without_adapters(module: nn.Module, merge: bool) -> nn.Module:
    """In place. With `merge`, B·A is added to each weight first."""
    for name in adapted_layers(module):
        layer: Any = module.get_submodule(name)
        if merge:
            layer.merge()
        module.set_submodule(name, layer.base_layer)
    vars(module).pop("peft_config", None)
    return module


def _targets(module: nn.Module, settings: Lora, head: set[str]) -> list[str]:
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    suited = {
        name: layer
        for name, layer in module.named_modules()
        if _takes_adapter(layer)
        and name not in head
        and uses[id(layer.weight)] == 1
        and not _is_mambas_output(module, name)
    }
    output = getattr(module, "get_output_embeddings", lambda: None)()
    linear = [name for name, layer in suited.items() if layer is not output and not isinstance(layer, nn.Conv2d)]
    if settings.targets is None:
        found = [name for name in linear if name.rpartition(".")[2] in _ATTENTION] or linear or list(suited)
        if not found:
            raise ConfigError("model.lora: the model has no linear or convolutional layer besides its head.")
        return found
    chosen: set[str] = set()
    for target in settings.targets:
        if not (found := linear if target == ALL_LINEAR else [n for n in suited if f".{n}".endswith(f".{target}")]):
            ends = {name.rpartition(".")[2] for name in suited}
            hint = suggest(target, ends) if len(ends) < 20 else f"It has {some(sorted(ends), 20)}."
            raise ConfigError(
                f"model.lora.targets: {target!r} ends the name of no linear or convolutional layer that can take an "
                f"adapter; a classifier's head and a tied layer cannot. {hint}"
            )
        chosen.update(found)
    return [name for name in suited if name in chosen]


def _takes_adapter(layer: nn.Module) -> bool:
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):  # attention reads its weight directly
        return False
    return isinstance(layer, nn.Linear) or _is_transposed(layer) or (type(layer) is nn.Conv2d and layer.groups == 1)


def _is_mambas_output(module: nn.Module, name: str) -> bool:
    """Mamba reads this layer's weight directly, so peft refuses to adapt it."""
    return name.endswith(".out_proj") and "mamba" in type(module).__name__.lower()


def _is_transposed(layer: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return type(layer).__name__ == "Conv1D"
