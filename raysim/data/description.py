"""What a model needs to know about the data: its shape, its classes and how inputs are scaled."""

from dataclasses import dataclass

import numpy as np

from raysim.data.cache import Decoded

_CHUNK_VALUES = 1 << 21


@dataclass(frozen=True)
class Description:
    """A model's input is ``(raw / scale - mean) / std``, by channel or by feature."""

    input_shape: tuple[int, ...]
    num_classes: int
    """For regression, the number of targets."""
    classes: list[str] | None
    scale: float
    mean: list[float]
    std: list[float]

    @property
    def is_image(self) -> bool:
        return len(self.input_shape) == 3


def describe(data: Decoded, training_rows: np.ndarray, normalize: bool) -> Description:
    scale = float(data.pixel_max or 1)
    channels = data.input_shape[0]
    mean, std = _moments(data, training_rows) if normalize else (np.zeros(channels), np.full(channels, scale))
    std[std == 0] = scale  # a constant feature becomes 0
    outputs = len(data.classes) if data.classes else data.labels.shape[1]
    return Description(data.input_shape, outputs, data.classes, scale, (mean / scale).tolist(), (std / scale).tolist())


def _moments(data: Decoded, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    channels = data.input_shape[0]
    # Measuring from one real value keeps a constant feature at exactly zero spread.
    origin = data.inputs[rows[0]].reshape(channels, -1)[:, :1].astype(np.float64)
    total, squares = np.zeros(channels), np.zeros(channels)
    step = max(1, _CHUNK_VALUES // data.inputs[0].size)
    for start in range(0, len(rows), step):
        chunk = data.inputs[rows[start : start + step]]
        values = chunk.reshape(len(chunk), channels, -1) - origin
        total += values.sum(axis=(0, 2))
        squares += np.square(values, out=values).sum(axis=(0, 2))
    count = len(rows) * data.inputs[0].size // channels
    shift = total / count
    return origin[:, 0] + shift, np.sqrt(np.maximum(squares / count - shift**2, 0))
