"""Looking into a model: its layers and tensors by name, and the features that its head reads."""

from collections import Counter
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import Tensor, nn

from raysim.core.errors import ConfigError, suggest_nearest

# The submodule in which `torch.nn.utils.parametrize` keeps the tensors that a layer's weights are computed from.
_PARAMETRIZATIONS = "parametrizations"
_CONVERSION_HOOK_MARK = "_raysim_converts"
FEATURES_METHOD = "_raysim_features"
"""The method by which a stand-in for a module answers `features`, since hooks would turn it into the real module."""

Hook = TypeVar("Hook")


def select_tensor_names(module: nn.Module, pattern: str) -> set[str]:
    """Return the names of the tensors that `norm`, `batch_norm` or a pattern for tensors or layers selects.

    A tied tensor goes by its first name.
    """
    first_names = _map_to_first_names(module)
    if pattern in ("norm", "batch_norm"):
        layers = _find_norm_layers(module, batch_norm_only=pattern == "batch_norm")
        return {first_name for name, first_name in first_names.items() if get_layer_name(name) in layers}
    matches = [name for name in first_names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not matches:
        known = ["all", "body", "head", "norm", *(name for name, _ in module.named_children())]
        raise ConfigError(f"model.name: the model has no part {pattern!r}. {suggest_nearest(pattern, known)}")
    return {first_names[name] for name in matches}


def _map_to_first_names(module: nn.Module) -> dict[str, str]:
    """Map each name of each parameter and buffer to the first name of that tensor."""
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    first_name_by_id: dict[int, str] = {}
    for name, tensor in tensors:
        first_name_by_id.setdefault(id(tensor), name)
    return {name: first_name_by_id[id(tensor)] for name, tensor in tensors}


def _find_norm_layers(module: nn.Module, batch_norm_only: bool) -> set[str]:
    is_wanted = is_batch_norm if batch_norm_only else _is_norm
    layers = {name for name, layer in module.named_modules(remove_duplicate=False) if is_wanted(layer)}
    if not layers:
        wanted = "BatchNorm" if batch_norm_only else "norm"
        raise ConfigError(f"model.name: the method asks for the model's {wanted} layers, and it has none.")
    return layers


def _is_norm(layer: nn.Module) -> bool:
    """Tell a norm layer by the names of its classes, since libraries define their own, as with Llama's RMSNorm."""
    class_names = [_get_scripted_class_name(layer), *(base.__name__ for base in type(layer).__mro__)]
    is_leaf = hasattr(layer, "track_running_stats") or not list(layer.children())
    return is_leaf and any("Norm" in name and name not in ("_WeightNorm", "_SpectralNorm") for name in class_names)


def is_batch_norm(layer: nn.Module) -> bool:
    return isinstance(layer, nn.modules.batchnorm._BatchNorm) or "BatchNorm" in _get_scripted_class_name(layer)


def _get_scripted_class_name(layer: nn.Module) -> str:
    """Return the name of the class that TorchScript compiled a layer from, or an empty one for other layers."""
    return getattr(layer, "original_name", "")


def get_layer_tensor_names(module: nn.Module, layer: str) -> set[str]:
    """Return the names in the model of one layer's parameters and buffers."""
    tensor_ids = {id(tensor) for tensor in list_layer_tensors(dict(module.named_modules())[layer])}
    return {name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if id(tensor) in tensor_ids}


def list_layer_tensors(layer: nn.Module) -> list[Tensor]:
    """Return a layer's parameters and buffers, without its children's but with those of its parametrisations."""
    tensors = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    parametrizations = getattr(layer, _PARAMETRIZATIONS, None)
    if isinstance(parametrizations, nn.Module):
        tensors += [*parametrizations.parameters(), *parametrizations.buffers()]
    return tensors


def get_layer_name(tensor_name: str) -> str:
    """Return the name of the layer that a tensor belongs to, also through a parametrisation."""
    dotted_layer, separator, _ = f".{tensor_name}".partition(f".{_PARAMETRIZATIONS}.")
    if separator:
        return dotted_layer.removeprefix(".")
    return tensor_name.rpartition(".")[0]


def list_layers_with_parameters(module: nn.Module) -> list[nn.Module]:
    layer_names = {get_layer_name(name) for name, _ in module.named_parameters(remove_duplicate=False)}
    return [layer for name, layer in module.named_modules() if name in layer_names]


def find_tied_parameter_ids(module: nn.Module) -> set[int]:
    """Return the `id` of each parameter that the model has under several names."""
    name_counts = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    return {parameter_id for parameter_id, count in name_counts.items() if count > 1}


def mark_conversion_hook(hook: Hook) -> Hook:
    """Mark a hook of raysim's that only converts a layer's inputs or outputs, so that any execution path may run it."""
    vars(hook)[_CONVERSION_HOOK_MARK] = True
    return hook


def is_conversion_hook(hook: object) -> bool:
    """Return whether `mark_conversion_hook` has marked this hook."""
    return hasattr(hook, _CONVERSION_HOOK_MARK)


def is_hub_module(module: nn.Module) -> bool:
    """Return whether a module's class comes from transformers."""
    return type(module).__module__.startswith("transformers.")


def call_module(module: nn.Module, inputs: Any) -> Any:
    """Run a module on a batch's inputs. A tuple holds several inputs, which become separate arguments."""
    return module(*inputs) if isinstance(inputs, tuple) else module(inputs)


def features(module: nn.Module, inputs: Any) -> tuple[Any, Tensor]:
    """Run a module, and return its outputs and the input of its head: the last layer with parameters to run."""
    if answer := getattr(type(module), FEATURES_METHOD, None):
        result: tuple[Any, Tensor] = answer(module, inputs)
        return result
    latest_inputs: tuple[Tensor, ...] = (inputs,)

    def record_inputs(layer: nn.Module, layer_inputs: tuple[Tensor, ...]) -> None:
        nonlocal latest_inputs
        latest_inputs = layer_inputs

    with ExitStack() as hooks:
        for layer in list_layers_with_parameters(module):
            hooks.enter_context(layer.register_forward_pre_hook(record_inputs))
        outputs = call_module(module, inputs)
    return outputs, latest_inputs[0]
