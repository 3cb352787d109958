"""Loading starting weights into a model. Only the head and replaced norm layers may be left out."""

import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from raysim.core.errors import ConfigError
from raysim.data.description import Description
from raysim.models.building import is_storable, load_some_tensors, restore_complex_tensors
from raysim.models.freezing import find_head
from raysim.models.hub import find_classifier_layers
from raysim.models.introspection import get_layer_name, is_hub_module
from raysim.models.lora import BASE_LAYER_SUFFIX, is_adapter
from raysim.models.starts import StartingWeights

_MOST_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class TransferRecord:
    """Which starting weights were loaded into a model, as `run.json` records it."""

    source: str
    fingerprint: str
    not_loaded: list[str]
    """The names of the model's tensors that keep their random values."""


def load_starting_weights(start: StartingWeights, module: nn.Module, data: Description) -> TransferRecord:
    """Load starting weights into a module, or refuse them with a list of what does not fit."""
    if data.target_kind == "word_tags":
        start = _match_head_to_tags(start, module, data)
    state = module.state_dict(keep_vars=True)
    model_tensors = {name: value for name, value in state.items() if is_storable(value)}
    unstorable_names = state.keys() - model_tensors.keys()
    renamed = _rename_for_adapters(start.tensors, model_tensors)
    offered = restore_complex_tensors(renamed, model_tensors)
    offered = {name: tensor for name, tensor in offered.items() if name not in unstorable_names}
    fresh_layers = _find_fresh_layers(start, renamed, module, data)

    loaded = {
        name: offered[name] for name in model_tensors if name in offered and get_layer_name(name) not in fresh_layers
    }
    not_loaded = _list_not_loaded(model_tensors, offered, loaded)
    missing = [
        name for name in not_loaded if get_layer_name(name) not in fresh_layers and "num_batches_tracked" not in name
    ]
    unexpected = [name for name in offered if name not in model_tensors and get_layer_name(name) not in fresh_layers]
    problems = [
        *(f"{name} is missing" for name in missing),
        *(f"{name} has no place in the model" for name in unexpected),
        *_describe_bad_tensors(model_tensors, loaded),
        *_describe_broken_ties(model_tensors, loaded),
    ]
    if problems:
        raise ConfigError(f"model.init: {start.origin} does not fit the model: {_join_problems(problems)}.")
    load_some_tensors(module, loaded)
    fingerprint = start.fingerprint or fingerprint_tensors(loaded)
    return TransferRecord(start.origin, fingerprint, [*not_loaded, *sorted(unstorable_names)])


def _match_head_to_tags(start: StartingWeights, module: nn.Module, data: Description) -> StartingWeights:
    """Return the weights with their head's rows in the order of the data's tags, if it has a row for each by name."""
    if not (start.classes and data.classes and set(data.classes) <= set(start.classes)):
        return start
    head = find_head(module, data)
    rows = [start.classes.index(tag) for tag in data.classes]
    reordered = {
        name: tensor[rows]
        for name, tensor in start.tensors.items()
        if get_layer_name(name) == head and tensor.shape[:1] == (len(start.classes),)
    }
    return replace(start, tensors=start.tensors | reordered, classes=data.classes)


def _rename_for_adapters(tensors: dict[str, Tensor], model_tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the weights of the layers that have an adapter the names that they have under it."""
    new_names = {name.replace(BASE_LAYER_SUFFIX, ""): name for name in model_tensors if BASE_LAYER_SUFFIX in name}
    return {new_names.get(name, name): tensor for name, tensor in tensors.items()}


def _find_fresh_layers(
    start: StartingWeights, offered: dict[str, Tensor], module: nn.Module, data: Description
) -> set[str]:
    """Return the layers that keep their random weights: replaced norm layers, and a head for other data."""
    group_norms = [name for name, layer in module.named_modules() if isinstance(layer, nn.GroupNorm)]
    fresh_layers = {name for name in group_norms if f"{name}.running_mean" in offered}  # these were BatchNorm
    if not start.keep_head:
        return fresh_layers | {find_head(module, data)}
    if data.predicts_tokens:
        return fresh_layers
    head = find_head(module, data)
    if is_hub_module(module):  # a base model comes without a head, and some without a pooler
        poolers = {get_layer_name(name) for name, _ in module.named_parameters() if ".pooler." in name}
        offered_layers = {get_layer_name(name) for name in offered}
        fresh_layers |= {head, *find_classifier_layers(module), *poolers} - offered_layers
    head_shapes = {
        name: parameter.shape
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if get_layer_name(name) == head
    }
    has_same_inputs = all(
        name in offered and offered[name].shape[1:] == shape[1:] for name, shape in head_shapes.items()
    )
    if not has_same_inputs:  # that is another model, which the caller refuses
        return fresh_layers
    has_other_class_count = any(offered[name].shape != shape for name, shape in head_shapes.items())
    has_other_class_names = start.classes is not None and start.classes != data.classes
    if has_other_class_count or has_other_class_names:
        fresh_layers.add(head)
    return fresh_layers


def _list_not_loaded(
    model_tensors: dict[str, Tensor], offered: dict[str, Tensor], loaded: dict[str, Tensor]
) -> list[str]:
    """Return the names of the model's tensors that get no value, apart from new adapters."""
    loaded_ids = {id(model_tensors[name]) for name in loaded}  # a tied weight is often saved under one of its names
    has_adapters = any(BASE_LAYER_SUFFIX in name for name in model_tensors)
    new_adapters = {name for name in model_tensors if has_adapters and is_adapter(name) and name not in offered}
    return [name for name, tensor in model_tensors.items() if id(tensor) not in loaded_ids and name not in new_adapters]


def _describe_bad_tensors(model_tensors: dict[str, Tensor], loaded: dict[str, Tensor]) -> list[str]:
    problems = []
    for name, tensor in loaded.items():
        if tensor.shape != model_tensors[name].shape:
            problems.append(f"{name} is {list(tensor.shape)}, and the model's is {list(model_tensors[name].shape)}")
        elif tensor.is_floating_point() and tensor.isnan().any():
            problems.append(f"{name} holds NaN")
    return problems


def _describe_broken_ties(model_tensors: dict[str, Tensor], loaded: dict[str, Tensor]) -> list[str]:
    problems = []
    first_name_by_id: dict[int, str] = {}
    for name, tensor in loaded.items():
        first_name = first_name_by_id.setdefault(id(model_tensors[name]), name)
        if first_name != name and not loaded[first_name].equal(tensor):
            problems.append(f"{first_name} and {name} differ, and the model ties them")
    return problems


def _join_problems(problems: list[str]) -> str:
    shown = problems[:_MOST_PROBLEMS_SHOWN]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return "; ".join(shown)


def fingerprint_tensors(tensors: dict[str, Tensor]) -> str:
    """Return a digest of these tensors' names, types, shapes and values."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
