"""What a run's last models gave on each test example. Reports draw on it, and need neither data nor code."""

import json
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from raysim.runs.directory import RunDirectory

_ARRAYS = ("rows", "groups", "outputs", "targets")


@dataclass(frozen=True)
class Predictions:
    rows: np.ndarray
    """Of the source: its training rows, then those of its validation and test splits."""
    clients: list[str]
    groups: np.ndarray
    """Each example's place in `clients`."""
    values: dict[str, np.ndarray]
    """The loss and the task's other values."""
    outputs: np.ndarray | None = None
    targets: np.ndarray | None = None


def encode(models: dict[str, Predictions]) -> bytes:
    """By the prefix of their metrics."""
    arrays: dict[str, np.ndarray] = {}
    for prefix, own in models.items():
        named = {name: getattr(own, name) for name in _ARRAYS} | {f"values/{k}": v for k, v in own.values.items()}
        named["clients"] = np.frombuffer(json.dumps(own.clients).encode(), np.uint8)
        arrays |= {
            f"{prefix}/{name}": np.ascontiguousarray(array) for name, array in named.items() if array is not None
        }
    return safetensors.numpy.save(arrays)


def stored_predictions(directory: RunDirectory) -> dict[str, Predictions]:
    """There are none before a run has finished, or for a language model."""
    if directory.status() != "finished" or not directory.intact(directory.predictions_file).exists():
        return {}
    found: dict[str, dict[str, np.ndarray]] = {}
    for key, array in sorted(safetensors.numpy.load(directory.predictions_file.read_bytes()).items()):
        prefix, _, name = key.partition("/")
        found.setdefault(prefix, {})[name] = array
    return {
        prefix: Predictions(
            clients=json.loads(own.pop("clients").tobytes()),
            **{name: own.pop(name) for name in _ARRAYS if name in own},
            values={name.removeprefix("values/"): array for name, array in own.items()},
        )
        for prefix, own in found.items()
    }
