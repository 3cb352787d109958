"""The bytes of a safetensors file, to and from tensors.

The library's own functions take longer than a small client's training, and hold a large model twice over.
"""

import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LENGTH_BYTES = 8  # a file begins with the length of its header
_METADATA = "__metadata__"
_DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
"""The types that can be stored, each with its name in a header."""


def join_tensors(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """Return the file that holds these tensors, which must be contiguous, detached and on the CPU."""
    header: dict[str, Any] = {_METADATA: metadata}
    pieces = []
    start = 0
    for name in sorted(tensors, key=lambda name: -tensors[name].itemsize):  # widest first, so that each is aligned
        tensor = tensors[name]
        stop = start + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, stop]}
        if stop > start:
            pieces.append(_view_bytes(tensor).data)
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return b"".join([len(text).to_bytes(_LENGTH_BYTES, "little"), text, *pieces])


def split_tensors(content: bytes | memoryview) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return copies of a file's tensors, and its metadata. A damaged file raises `ValueError`."""
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    data = np.frombuffer(content, np.uint8)[data_start:]
    try:
        header = json.loads(bytes(content[_LENGTH_BYTES:data_start]))
        metadata = header.pop(_METADATA)
        return {name: _copy_tensor(data, **entry) for name, entry in header.items()}, metadata
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"its header is damaged: {error}") from None


def _copy_tensor(data: np.ndarray, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
    """Return a copy, which is writable and aligned like any other tensor. A product's bits can depend on that."""
    start, stop = data_offsets
    values = data[start:stop]
    if len(values) != math.prod(shape) * _DTYPES[dtype].itemsize:
        raise ValueError("a tensor is cut short")
    tensor = torch.empty(shape, dtype=_DTYPES[dtype])
    if len(values):
        _view_bytes(tensor)[:] = values
    return tensor


def _view_bytes(tensor: Tensor) -> np.ndarray:
    # A single element counts as contiguous with any stride, but only a stride of 1 can be viewed as bytes.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
