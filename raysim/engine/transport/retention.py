"""Sending old versions of the model to each worker once, however many rounds start clients from them."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import ray

from raysim.core.weights import Weights
from raysim.engine.transport.serialization import Packed, pack, pack_compactly, unpack

# What does not fit travels with each call that needs it. A node's workers share one copy of what does.
_MOST_RETAINED_BYTES = 1 << 28
# Ray would put a larger argument into the object store anew for each job.
_MOST_INLINE_BYTES = 1 << 16


@dataclass(eq=False)
class _Version:
    """Retained weights. They enter the object store when a worker first needs them."""

    weights: Weights
    edits: tuple[int, ...]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def reference(self) -> ray.ObjectRef:
        return ray.put(pack(self.weights))


class SharedValue(NamedTuple):
    """What all the jobs of one `map` share, packed without the retained weights in it."""

    key: str
    """A random name, so that each worker unpacks it once."""
    packed: ray.ObjectRef | bytes
    versions: list[_Version]


class Delivery(NamedTuple):
    """What a job tells its worker about retained weights."""

    keys: list[str]
    """The weights that the worker must hold from now on."""
    new_keys: list[str]
    """Those among them that come with this job."""
    references: list[ray.ObjectRef]


class Retention:
    """The coordinator's side: which weights are retained, and which of them each worker has been sent."""

    def __init__(self) -> None:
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
            used.append(version)
            return version.key

        packed = pack_compactly(value, find_key, is_read_only=True)
        is_small = isinstance(packed, bytes) and len(packed) <= _MOST_INLINE_BYTES
        return SharedValue(uuid.uuid4().hex, packed if is_small else ray.put(packed), used)  # type: ignore[arg-type]

    def deliver(self, shared: SharedValue, worker: int) -> Delivery:
        """Return what a worker needs for a job with this shared value, and count that as sent."""
        sent_keys = self._sent_keys[worker]
        new = [version for version in shared.versions if version.key not in sent_keys]
        keys = sent_keys.intersection(version.key for version in self._versions.values())
        keys.update(version.key for version in shared.versions)
        self._sent_keys[worker] = keys
        return Delivery(list(keys), [version.key for version in new], [version.reference for version in new])

    def forget_worker(self, worker: int) -> None:
        """Take it that a worker holds nothing, as after a restart."""
        self._sent_keys.pop(worker, None)


class RetainedWeights:
    """A worker's side. The weights stay in the object store, and each use gets a copy."""

    def __init__(self) -> None:
        self._packed: dict[str, Packed] = {}

    def receive(self, keys: Collection[str], new: dict[str, Packed]) -> bool:
        """Keep only the weights of these keys, and return whether all of them are here."""
        known = self._packed | new
        self._packed = {key: known[key] for key in keys if key in known}
        return len(self._packed) == len(keys)

    def load(self, key: str) -> Weights:
        weights: Weights = unpack(self._packed[key])
        return weights


def _count_edits(weights: Weights) -> tuple[int, ...]:
    """Return how often each vector has been changed in place, as PyTorch counts it."""
    return weights.parameters._version, weights.statistics._version, weights.counters._version
