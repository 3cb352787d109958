"""What a model needs to know about the data: its shape, its classes and how inputs are scaled."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from raysim.config.data_schema import DataConfig
from raysim.core.errors import ConfigError
from raysim.data.caching.decoded import Decoded
from raysim.data.encoding.features import Encoding, Feature
from raysim.data.encoding.framing import Framing
from raysim.data.encoding.words import FIRST_WORD, Vocabulary


@dataclass(frozen=True)
class Description:
    """A model's input is ``(raw / scale - mean) / std``, by channel or by feature. Text is token ids as they are."""

    input_shape: tuple[int, ...]
    """As the model gets it, after any resizing and any repeating of a grey channel."""
    num_classes: int
    """For regression, the number of targets. For text, the size of the vocabulary."""
    classes: list[str] | None
    scale: float
    mean: list[float]
    std: list[float]
    features: list[Feature] | None = None
    """For a table, what each input stands for."""
    is_text: bool = False
    """It is a language model's."""
    kind: str | None = None
    """image, series, tokens, vector, text, or several. Up to format 3 it was not recorded."""
    channel_axis: int = 0
    is_resized: bool = False
    """Images were resized as they were decoded."""
    vocabulary: int | None = None
    """How many ids there are, for tokens and labelled text."""
    text_unit: str | None = None
    words: list[str] | None = None
    """Of labelled text, from the id 2. Padding is 0, and an unknown word 1."""
    columns: list[str] | None = None
    """Those of the source that the input comes from, unless it is a table's row."""
    parts: "list[Description] | None" = None
    """Several inputs. They are stored as one flat row, whose shape `input_shape` is."""
    framing: Framing | None = None
    """How a Hugging Face model's images get their size."""
    tokenizer: dict[str, Any] | None = None
    """Of labelled text that goes through one: its `digest`, and the id of its `padding`."""
    is_chat: bool = False
    """Only the answers are predicted."""

    @classmethod
    def stored(cls, values: dict[str, Any]) -> "Description":
        features = values.get("features") and [Feature(**feature) for feature in values["features"]]
        parts = values.get("parts") and list(map(cls.stored, values["parts"]))
        framing = values.get("framing") and Framing(**values["framing"])
        return replace(
            cls(**values), input_shape=tuple(values["input_shape"]), features=features, parts=parts, framing=framing
        )

    def of_client(self, name: str | None) -> "Description":
        """Return the description of one client's inputs, which differs where each is standardised by its own rows."""
        return self

    @property
    def is_image(self) -> bool:
        return len(self.input_shape) == 3 and self.kind in (None, "image")

    @property
    def takes_ids(self) -> bool:
        return self.is_text or self.kind in ("tokens", "text")


@dataclass(frozen=True)
class Trace:
    """A table of devices."""

    columns: dict[str, np.ndarray]
    periods: list[tuple[list[float], list[float], float]] | None
    """By row: when it comes on, when it goes off, and after how long that repeats."""
    rows: np.ndarray | None
    """By client, where the table names them."""
    size: int
    fingerprint: str


@dataclass(frozen=True)
class Federation:
    """What a schedule, a stage and an aggregator know of the run."""

    seed: int
    rounds: int
    clients: int
    """The population."""
    cohort: int
    """The clients that `server.cohort` asks for in a round."""
    is_private: bool
    data: Description
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of the parameters that are sent, in the order of a delta."""
    has_classes: bool = False
    """Each example has one."""


def describe(data: Decoded, training_rows: np.ndarray, settings: DataConfig) -> Description:
    if data.vocabulary:
        return Description(
            (data.input_shape[0] - 1,),
            data.vocabulary,
            None,
            1.0,
            [],
            [],
            is_text=True,
            kind="text",
            is_chat=data.is_chat,
        )
    plain = Description(
        data.input_shape, len(data.classes or ()) or data.labels.shape[1], data.classes or data.tags, 1.0, [], []
    )
    if data.tokenizer:
        return replace(plain, kind="text", vocabulary=data.tokenizer["vocabulary"], tokenizer=data.tokenizer)
    if isinstance(data.encoding, Vocabulary) and data.text:
        words = data.encoding.words
        return replace(plain, kind="text", vocabulary=FIRST_WORD + len(words), text_unit=data.text["unit"], words=words)
    if len(data.parts) == 1:
        whole = replace(plain, features=data.encoding.features if isinstance(data.encoding, Encoding) else None)
        scaled = _scaled(
            replace(whole, is_resized=data.is_resized), data.parts[0], data.chunks(training_rows), settings
        )
        if data.framing and scaled.is_image:
            framing = Framing(**data.framing)
            shape = (max(framing.channels, scaled.input_shape[0]), framing.height, framing.width)
            return replace(scaled, input_shape=shape, framing=framing)
        return replace(scaled, input_shape=(scaled.input_shape[0], *settings.size)) if settings.size else scaled
    parts, start = [], 0
    for part in data.parts:
        places = slice(start, start := start + math.prod(part["shape"]))
        chunks = (chunk[:, places] for chunk in data.chunks(training_rows))
        own = replace(plain, input_shape=tuple(part["shape"]), is_resized=data.is_resized)
        parts.append(_scaled(own, part, chunks, settings))
    return replace(plain, kind="several", parts=parts)


def _scaled(
    plain: Description, part: dict[str, Any], chunks: Iterator[np.ndarray], settings: DataConfig
) -> Description:
    kind, shape, scale = part["kind"], plain.input_shape, float(part["pixel_max"] or 1)
    if kind == "tokens":
        return replace(plain, kind=kind, vocabulary=part["top"] + 1)
    axis = _channel_axis(shape, settings) if kind == "series" else 0
    channels = 1 if kind == "series" and len(shape) == 1 else shape[axis]
    mean, std = np.zeros(channels), np.full(channels, scale)
    if settings.mean and settings.std:
        if kind == "image" and (channels, len(settings.mean)) == (1, 3):
            shape = (3, *shape[1:])
        elif len(settings.mean) != channels:
            raise ConfigError(f"data.mean: has {len(settings.mean)} values, but the inputs have the shape {shape}.")
        mean, std = np.array(settings.mean) * scale, np.array(settings.std) * scale
    elif settings.normalize:
        by_channel = (
            np.moveaxis(chunk.reshape(-1, *shape), 1 + axis, 1).reshape(len(chunk), channels, -1) for chunk in chunks
        )
        mean, std = _moments(by_channel)
        std[std == 0] = scale  # a constant feature becomes 0
    if plain.features and not settings.mean:
        is_category = np.array([feature.category is not None for feature in plain.features])
        mean[is_category], std[is_category] = 0, 1
    return replace(
        plain,
        input_shape=shape,
        scale=scale,
        mean=(mean / scale).tolist(),
        std=(std / scale).tolist(),
        kind=kind,
        channel_axis=axis,
    )


def _channel_axis(shape: tuple[int, ...], settings: DataConfig) -> int:
    if settings.channels or settings.reading == 1:
        return len(shape) - 1 if settings.channels == "last" else 0
    if settings.mean and len(settings.mean) in (shape[0], shape[-1]):
        return 0 if len(settings.mean) == shape[0] else len(shape) - 1
    return 0 if shape[0] < shape[-1] and len(shape) == 2 else len(shape) - 1


def _moments(chunks: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Of chunks shaped [examples, channels, values]."""
    # Measuring from one real value keeps a constant feature at exactly zero spread.
    origin = (first := next(chunks))[0, :, :1].astype(np.float64)
    total, squares, count = np.zeros(len(origin)), np.zeros(len(origin)), 0
    for chunk in chain([first], chunks):
        values = chunk - origin
        total += values.sum(axis=(0, 2))
        squares += np.square(values, out=values).sum(axis=(0, 2))
        count += chunk.size // len(origin)
    shift = total / count
    return origin[:, 0] + shift, np.sqrt(np.maximum(squares / count - shift**2, 0))
