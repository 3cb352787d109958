"""State as safetensors bytes. Nothing is pickled, so a stored run cannot carry code.

Tensors go into the file, and the tree around them into its metadata, as JSON in which each container is an object
with one key, its tag. A dataclass is rebuilt from the one at the same place in a template: the state that the method
starts from.
"""

import json
from collections import OrderedDict
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from raysim.core.errors import ConfigError, DataError
from raysim.core.trees import get_fields, is_dataclass_instance, replace_fields
from raysim.core.weights import Moments, Weights

# These need no template. Their tags are stored.
_BUILT_IN_DATACLASSES: dict[str, type] = {"Weights": Weights, "Moments": Moments}
_STORABLE = "tensors, numeric arrays, numbers, text, None, and lists, tuples, dicts and dataclasses of those"
_USUAL_TYPES = (torch.float32, torch.float64, torch.int64)
_HEADER_START = 8  # a safetensors file begins with the length of its header


def encode(state: Any, template: Any, name: str) -> bytes:
    """Return the state as the bytes of a safetensors file. `name` is how an error refers to the state."""
    tensors: dict[str, Tensor] = {}
    tree = _encode_value(state, template, name, tensors)
    metadata = {"tree": json.dumps(tree)}
    if all(tensor.dtype in _USUAL_TYPES for tensor in tensors.values()):  # the same bytes, in a third of the time
        return safetensors.numpy.save({key: tensor.numpy(force=True) for key, tensor in tensors.items()}, metadata)
    return safetensors.torch.save(tensors, metadata)


def decode(content: bytes, template: Any) -> Any:
    """Return the state that `encode` stored."""
    header_size = int.from_bytes(content[:_HEADER_START], "little")
    header = json.loads(content[_HEADER_START : _HEADER_START + header_size])
    # Copies are writable and aligned like any other tensor; the bits of a matrix product can depend on that.
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load(content).items()}
    return _decode_value(json.loads(header["__metadata__"]["tree"]), template, tensors)


def _encode_value(value: Any, template: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Return the JSON tree of a value, and add its tensors to `tensors`. `path` is its place within the state."""
    if isinstance(value, np.number | np.bool):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": _add_tensor(torch.from_numpy(value.copy()), tensors)}
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {"tensor": _add_tensor(value.detach().cpu().contiguous(), tensors)}
    if type(value) in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
        pairs = [
            [key, _encode_value(item, _get_child(template, key), f"{path}[{key!r}]", tensors)]
            for key, item in value.items()
        ]
        return {"dict": pairs}
    if type(value) in (list, tuple):
        items = [
            _encode_value(item, _get_child(template, index), f"{path}[{index}]", tensors)
            for index, item in enumerate(value)
        ]
        return {type(value).__name__: items}
    if is_dataclass_instance(value):
        return _encode_dataclass(value, template, path, tensors)
    raise ConfigError(f"{path} cannot be stored: it is of type {type(value).__name__}. State may hold {_STORABLE}.")


def _encode_dataclass(value: Any, template: Any, path: str, tensors: dict[str, Tensor]) -> dict[str, Any]:
    class_name = type(value).__name__
    is_built_in = type(value) in _BUILT_IN_DATACLASSES.values()
    if not is_built_in and type(value) is not type(template):
        raise ConfigError(
            f"{path} cannot be stored: the dataclass {class_name} must be at the same place in the initial state, "
            "which init_client or init_server returns."
        )
    fields = {
        name: _encode_value(item, _get_child(template, name), f"{path}.{name}", tensors)
        for name, item in get_fields(value).items()
    }
    return {class_name if is_built_in else "record": fields}


def _add_tensor(tensor: Tensor, tensors: dict[str, Tensor]) -> str:
    """Add a tensor, and return its key. One that shares memory with another is copied, as safetensors demands."""
    storage = tensor.untyped_storage().data_ptr()
    is_shared = any(other.untyped_storage().data_ptr() == storage for other in tensors.values())
    key = str(len(tensors))
    tensors[key] = tensor.clone() if is_shared else tensor
    return key


def _decode_value(tree: Any, template: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((tag, content),) = tree.items()
    if tag == "tensor":
        return tensors[content]
    if tag == "array":
        return tensors[content].numpy()
    if tag == "dict":
        return {key: _decode_value(item, _get_child(template, key), tensors) for key, item in content}
    if tag in ("list", "tuple"):
        items = [_decode_value(item, _get_child(template, index), tensors) for index, item in enumerate(content)]
        return items if tag == "list" else tuple(items)
    fields = {name: _decode_value(item, _get_child(template, name), tensors) for name, item in content.items()}
    if tag in _BUILT_IN_DATACLASSES:
        return _BUILT_IN_DATACLASSES[tag](**fields)
    if not is_dataclass_instance(template) or fields.keys() != get_fields(template).keys():
        raise DataError(f"the stored state has the fields {', '.join(fields)}, and the method's state no longer does.")
    return replace_fields(template, fields)


def _get_child(template: Any, key: str | int) -> Any:
    """Return the template of a field or an item, if there is one. A list's last item also stands for later ones."""
    if is_dataclass_instance(template):
        return getattr(template, str(key), None)
    if isinstance(template, dict):
        return template.get(key)
    if isinstance(template, list | tuple) and template and isinstance(key, int):
        return template[min(key, len(template) - 1)]
    return None
