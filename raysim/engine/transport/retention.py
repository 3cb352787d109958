"""Sending each worker only what it lacks: a map's shared value once, and each old version of the model once."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray

from raysim.core.weights import Weights
from raysim.engine.transport.serialization import Packed, get_message_bytes, pack_compactly, unpack

# What does not fit travels with each call that needs it.
_MOST_RETAINED_BYTES = 1 << 28
# Up to so many workers each get their own copy of a small value. More share one in the object store.
_MOST_COPIES = 4

Argument = ray.ObjectRef | bytes
"""A packed value as an argument of a call."""


def _make_key() -> str:
    return uuid.uuid4().hex


@dataclass(eq=False)
class _Version:
    """Retained weights."""

    weights: Weights
    edits: tuple[int, ...]
    key: str = field(default_factory=_make_key)
    argument: Argument | None = None
    """They are packed when a worker first needs them."""


class SharedValue(NamedTuple):
    """What all the jobs of one `map` share, packed without the retained weights in it."""

    key: str
    argument: Argument
    versions: list[_Version]


class Delivery(NamedTuple):
    """What a job tells its worker about the values that it holds."""

    keys: list[str]
    """The values that the worker must hold from now on. The first is the job's shared value."""
    new_keys: list[str]
    """Those among them that come with this job."""
    arguments: list[Argument]


class Retention:
    """The coordinator's side: which weights are retained, and what each worker has been sent."""

    def __init__(self, workers: int) -> None:
        self._sends_copies = workers <= _MOST_COPIES
        self._versions: dict[int, _Version] = {}
        """By the `id` of their weights."""
        self._sent_keys: defaultdict[int, set[str]] = defaultdict(set)

    def retain(self, versions: Sequence[Weights]) -> None:
        """Keep these weights and no others, or as many of the first as fit."""
        earlier = self._versions
        self._versions = {}
        room = _MOST_RETAINED_BYTES // versions[0].nbytes if versions else 0
        for weights in versions[:room]:
            self._versions[id(weights)] = earlier.get(id(weights)) or _Version(weights, _count_edits(weights))

    def share(self, value: Any) -> SharedValue:
        """Pack a value for the jobs of one `map`."""
        used: list[_Version] = []

        def find_key(weights: Weights) -> str | None:
            version = self._versions.get(id(weights))
            if version is None or version.edits != _count_edits(weights):
                return None
            if version.argument is None:
                version.argument = self._make_argument(pack_compactly(weights))
            used.append(version)
            return version.key

        packed = pack_compactly(value, find_key, is_read_only=True)
        return SharedValue(_make_key(), self._make_argument(packed), used)

    def deliver(self, shared: SharedValue, worker: int) -> Delivery:
        """Return what a worker needs for a job with this shared value, and count that as sent."""
        sent_keys = self._sent_keys[worker]
        needed = {shared.key: shared.argument} | {version.key: version.argument for version in shared.versions}
        new = {key: argument for key, argument in needed.items() if argument is not None and key not in sent_keys}
        kept_keys = sent_keys.intersection(version.key for version in self._versions.values())
        keys = [*needed, *(kept_keys - needed.keys())]
        self._sent_keys[worker] = set(keys)
        return Delivery(keys, list(new), list(new.values()))

    def forget_worker(self, worker: int) -> None:
        """Take it that a worker holds nothing, as after a restart."""
        self._sent_keys.pop(worker, None)

    def _make_argument(self, packed: Packed | bytes) -> Argument:
        most_bytes = get_message_bytes() if self._sends_copies else 0
        return packed if isinstance(packed, bytes) and len(packed) < most_bytes else ray.put(packed)


class HeldValues:
    """A worker's side. Large weights stay packed in the object store, where a node's workers share them."""

    def __init__(self) -> None:
        self._values: dict[str, Packed | bytes | Weights] = {}

    def receive(self, keys: Collection[str], new: dict[str, Packed | bytes]) -> bool:
        """Keep only the values of these keys, and return whether all of them are here."""
        known = self._values | new
        self._values = {key: known[key] for key in keys if key in known}
        return len(self._values) == len(keys)

    def take_shared(self, key: str) -> Any:
        """Return a shared value. It is unpacked only once, so its packed form is let go."""
        packed = self._values[key]
        assert not isinstance(packed, Weights)
        self._values[key] = b""
        return unpack(packed, self._load_weights)

    def _load_weights(self, key: str) -> Weights:
        value = self._values[key]
        if isinstance(value, Weights):
            return value
        weights: Weights = unpack(value)
        if isinstance(value, bytes):
            self._values[key] = weights
        return weights


def _count_edits(weights: Weights) -> tuple[int, ...]:
    """Return how often each vector has been changed in place, as PyTorch counts it."""
    return weights.parameters._version, weights.statistics._version, weights.counters._version
