"""Serializing values for Ray: a pickle, with large tensors and arrays beside it as plain memory.

Ray would pickle each tensor through ``torch.save``, and would unpickle the user's classes before their
file is installed. This is only ever used between raysim's own processes.
"""

import io
import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
import torch
from ray import cloudpickle
from torch import Tensor

from raysim.cluster.connection import MESSAGE_BYTES_VARIABLE
from raysim.cluster.dataset_pickling import GlobalGeneratorPickler, pickle_datasets_code_by_value
from raysim.core.allocation import allocate_empty
from raysim.core.errors import ConfigError, DataError
from raysim.core.weights import Weights
from raysim.models.frozen_base import SharedTensors
from raysim.storage.torch_datasets import RandomDatasets

# A buffer below this size stays inside the pickle.
_INLINE_BYTES = 4096
# From this size, the parameters of `Weights` are read where they lie in the object store, by all of a node's processes.
_VIEWED_BYTES = 1 << 26
_RAYS_MESSAGE_BYTES = 100 << 10

StoredDatasets = dict[RandomDatasets, ray.ObjectRef]
"""The Datasets that are in the object store. This must not outlive the connection to Ray."""
KeyFinder = Callable[[Weights], str | None]
"""Returns the key under which the reader holds these weights already, if it does."""


@dataclass(frozen=True)
class Packed:
    """A pickle and its large buffers, which Ray's object store hands to a reader without a copy."""

    pickled: bytes
    buffers: list[np.ndarray]
    datasets: list[ray.ObjectRef] = field(default_factory=list)
    """The user's Datasets that it refers to. They stay in the object store until a process reads from them."""


def pack(value: Any, stored_datasets: StoredDatasets | None = None, is_read_only: bool = False) -> Packed:
    """Serialize a value. Its tensors will be unpacked on the CPU.

    Calls that share `stored_datasets` put the same Datasets into the object store only once. `is_read_only`
    promises that no reader changes the `Weights` in the value, so that large ones need not be copied.
    """
    pickler_class = _ReadOnlyPickler if is_read_only else _TensorPickler
    with _explaining_failure():
        return _pack_with(pickler_class, value, {} if stored_datasets is None else stored_datasets)


def pack_compactly(value: Any, find_key: KeyFinder | None = None, is_read_only: bool = False) -> Packed | bytes:
    """Pack a value, as bytes if it fits into a message. Ray passes bytes on as they are, but pickles a `Packed`."""
    pickler_class = _ReadOnlyPickler if is_read_only else _TensorPickler
    with _explaining_failure():
        packed = _pack_with(pickler_class, value, {}, find_key, room=get_message_bytes())
    return packed if packed.buffers or packed.datasets else packed.pickled


def get_message_bytes() -> int:
    """Return the size up to which Ray sends a value inside a call's message, and not through the object store."""
    return int(os.environ.get(MESSAGE_BYTES_VARIABLE, _RAYS_MESSAGE_BYTES))


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(f"a value of the model, task or method cannot be sent through Ray: {error}.") from None


def _pack_with(
    pickler_class: "type[_TensorPickler]",
    value: Any,
    stored_datasets: StoredDatasets,
    find_key: KeyFinder | None = None,
    room: int = 0,
) -> Packed:
    """Pickle a value. Large buffers stay inside the pickle only as far as they fit into `room` bytes together."""
    file = io.BytesIO()
    buffers = []

    def place_buffer(buffer: pickle.PickleBuffer) -> bool:
        """Set a large buffer aside, and return whether this one stays inside the pickle."""
        nonlocal room
        size = buffer.raw().nbytes
        if size < _INLINE_BYTES or size <= room:
            room -= size
            return True
        buffers.append(np.frombuffer(buffer.raw(), np.uint8))
        return False

    pickler = pickler_class(file, protocol=5, buffer_callback=place_buffer)
    pickler.datasets = []
    pickler.stored_datasets = stored_datasets
    pickler.find_key = find_key
    pickler.dump(value)
    return Packed(file.getvalue(), buffers, pickler.datasets)


def unpack(packed: Packed | bytes, load_weights: Callable[[str], Weights] | None = None) -> Any:
    """Return a packed value. `load_weights` gives the weights that were packed as their keys."""
    if isinstance(packed, bytes):
        packed = Packed(packed, [])
    token = _incoming.set(_Incoming(packed.datasets, load_weights))
    try:
        return pickle.loads(packed.pickled, buffers=packed.buffers)
    finally:
        _incoming.reset(token)


class _RawTensor(NamedTuple):
    """A tensor's bytes as an array, which pickle can keep outside its stream, and how to read them."""

    data: np.ndarray
    dtype: torch.dtype
    shape: torch.Size


class _TensorPickler(cloudpickle.CloudPickler):
    """A pickler that stores dense tensors as their bytes, and the user's Datasets as references."""

    datasets: list[ray.ObjectRef]
    stored_datasets: StoredDatasets
    find_key: KeyFinder | None

    def reducer_override(self, value: Any) -> Any:
        key = self.find_key(value) if self.find_key and type(value) is Weights else None
        if key:
            return _receive_weights, (key,)
        if type(value) in (RandomDatasets, _SentDatasets):
            self.datasets.append(self._store_datasets(value))
            return _receive_datasets, (len(self.datasets) - 1,)
        if type(value) is Tensor and value.numel() == 0:
            return _make_empty_tensor, (value.dtype, *value.shape)
        if type(value) is Tensor and value.layout == torch.strided:
            return _copy_to_tensor, tuple(_expose_bytes(value))
        if type(value) is SharedTensors:
            return _view_shared_tensors, ({name: _expose_bytes(tensor) for name, tensor in value.items()},)
        return super().reducer_override(value)

    def _store_datasets(self, datasets: "RandomDatasets | _SentDatasets") -> ray.ObjectRef:
        if isinstance(datasets, _SentDatasets):
            return datasets.reference
        if datasets not in self.stored_datasets:
            self.stored_datasets[datasets] = ray.put(_pack_datasets(datasets))
        return self.stored_datasets[datasets]


class _ReadOnlyPickler(_TensorPickler):
    """A pickler under which a large model's parameters are unpacked as a view of the object store."""

    _parameters: Tensor | None = None
    """Those of the latest `Weights`, which pickle comes to next."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Weights:
            self._parameters = value.parameters
        elif type(value) is Tensor and value is self._parameters and value.nbytes >= _VIEWED_BYTES:
            return _view_tensor, tuple(_expose_bytes(value))
        return super().reducer_override(value)


class _DatasetPickler(GlobalGeneratorPickler, _TensorPickler):
    """A pickler of the Datasets themselves."""

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if type(value) is RandomDatasets else super().reducer_override(value)


class _SentDatasets:
    """An `ItemReader` whose Datasets stay in the object store until this process first reads from them."""

    def __init__(self, reference: ray.ObjectRef) -> None:
        self.reference = reference

    def read(self, rows: Sequence[int], seeds: Sequence[int]) -> pa.Table:
        return self._datasets.read(rows, seeds)

    @cached_property
    def _datasets(self) -> RandomDatasets:
        try:
            datasets: RandomDatasets = unpack(ray.get(self.reference))
        except ImportError as error:
            raise DataError(f"data.source: the Dataset cannot be loaded on a worker: {error}.") from None
        return datasets


class _Incoming(NamedTuple):
    """What the value that is being unpacked refers to."""

    datasets: list[ray.ObjectRef]
    load_weights: Callable[[str], Weights] | None


_incoming: ContextVar[_Incoming] = ContextVar("raysim_incoming")


def _receive_weights(key: str) -> Weights:
    load_weights = _incoming.get().load_weights
    assert load_weights
    return load_weights(key)


def _receive_datasets(number: int) -> _SentDatasets:
    return _SentDatasets(_incoming.get().datasets[number])


def _pack_datasets(datasets: RandomDatasets) -> Packed:
    """Pack Datasets with the user's code in them. Code that cannot be pickled has to be imported by the workers."""
    with suppress(Exception), pickle_datasets_code_by_value([datasets]):
        return _pack_with(_DatasetPickler, datasets, {})
    try:
        return _pack_with(_DatasetPickler, datasets, {})
    except Exception as error:
        raise DataError(
            f"data.source: a random Dataset is read on the workers, and this one cannot be pickled: {error}. Have its "
            "__getstate__ leave out open files and locks, or set resources.workers: 0 to train in this process."
        ) from None


def _expose_bytes(tensor: Tensor) -> _RawTensor:
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A single element counts as contiguous with any stride, but only a stride of 1 can be viewed as bytes.
    data = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy()
    return _RawTensor(data, tensor.dtype, tensor.shape)


def _make_empty_tensor(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype)


def _copy_to_tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    """Copy bytes into a new tensor, since memory in the object store is read-only and tensors cannot be."""
    tensor = allocate_empty(shape, dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = data
    return tensor


def _view_shared_tensors(raw_tensors: dict[str, _RawTensor]) -> SharedTensors:
    """Return tensors that nothing writes to as views of the object store, so that a node holds one copy of them."""
    return SharedTensors({name: _view_tensor(*raw_tensor) for name, raw_tensor in raw_tensors.items()})


def _view_tensor(data: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if data.nbytes < _INLINE_BYTES:  # what came inside the pickle is not aligned as PyTorch's own memory is
        return _copy_to_tensor(data, dtype, shape)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that the memory is read-only
        return torch.from_numpy(data).view(dtype).view(shape)
