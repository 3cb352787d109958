"""From decoded data to its description: the inputs' shapes, and the means and deviations that standardise them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from raysim.config.data_schema import DataConfig
from raysim.core.errors import ConfigError
from raysim.data.caching.decoded import Decoded
from raysim.data.description import Description
from raysim.data.encoding.features import Encoding, Feature
from raysim.data.encoding.framing import Framing
from raysim.data.encoding.words import FIRST_WORD, Vocabulary
from raysim.data.scales import ScaledInput, pooled_moments


def describe(data: Decoded, settings: DataConfig) -> Description:
    """Return the description with the scales that the config gives. `standardised` fits the others."""
    if data.vocabulary:
        shape = (data.input_shape[0] - 1,)
        return Description(shape, data.vocabulary, None, 1.0, [], [], is_text=True, kind="text", is_chat=data.is_chat)
    outputs = len(data.classes or ()) or data.labels.shape[1]
    plain = Description(data.input_shape, outputs, data.classes or data.tags, 1.0, [], [])
    if data.tokenizer:
        return replace(plain, kind="text", vocabulary=data.tokenizer["vocabulary"], tokenizer=data.tokenizer)
    if isinstance(data.encoding, Vocabulary) and data.text:
        words = data.encoding.words
        return replace(plain, kind="text", vocabulary=FIRST_WORD + len(words), text_unit=data.text["unit"], words=words)
    array = replace(plain, is_resized=data.is_resized)
    if len(data.parts) > 1:
        parts = [_of_array(replace(array, input_shape=tuple(part["shape"])), part, settings) for part in data.parts]
        return replace(plain, kind="several", parts=parts)
    features = data.encoding.features if isinstance(data.encoding, Encoding) else None
    return _sized(_of_array(replace(array, features=features), data.parts[0], settings), data, settings)


def is_fitted(settings: DataConfig) -> bool:
    """Return whether the means and deviations are to come from the data."""
    return settings.normalize and not settings.mean


def standardised(description: Description, data: Decoded, rows: np.ndarray) -> Description:
    """Return the description with the means and deviations of these rows."""
    fitted = list(description.inputs)
    for place, scaled in scaled_inputs(description, data):
        part = fitted[place]
        mean, std = usable_moments(part, *pooled_moments(scaled, data.chunks(rows)))
        fitted[place] = part.with_moments(mean, std)
    return description.with_inputs(fitted)


def usable_moments(part: Description, mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return moments under which a constant feature becomes 0, and a category stays 0 or 1."""
    std = np.where(std == 0, part.scale, std)
    if not part.features:
        return mean, std
    is_category = np.array([feature.category is not None for feature in part.features])
    return np.where(is_category, 0, mean), np.where(is_category, 1, std)


def scaled_inputs(description: Description, data: Decoded) -> Iterator[tuple[int, ScaledInput]]:
    """Yield the inputs that hold values and not ids, each with its place among all the inputs."""
    start = 0
    for place, part in enumerate(description.inputs):
        shape = part.input_shape if description.parts else data.input_shape
        if part.kind == "series" and len(shape) == 1:
            shape = (1, *shape)
        if not part.takes_ids:
            yield place, ScaledInput(start, shape, part.channel_axis)
        start += math.prod(shape)


def by_feature(values: list[float], features: list[Feature], of_categories: float) -> list[float]:
    """Return `data.mean` or `data.std` with a value for each feature, where it has one for each column of numbers."""
    if len(values) != sum(feature.category is None for feature in features):
        return values
    of_numbers = iter(values)
    return [next(of_numbers) if feature.category is None else of_categories for feature in features]


def _of_array(plain: Description, part: dict[str, Any], settings: DataConfig) -> Description:
    kind = part["kind"]
    if kind == "tokens":
        return replace(plain, kind=kind, vocabulary=_token_count(part, settings))
    shape = plain.input_shape
    axis = _channel_axis(shape, settings) if kind == "series" else 0
    channels = 1 if kind == "series" and len(shape) == 1 else shape[axis]
    mean = settings.mean or [0.0] * channels
    std = settings.std or [1.0] * channels
    if plain.features:
        mean = by_feature(mean, plain.features, 0.0)
        std = by_feature(std, plain.features, 1.0)
    if kind == "image" and (channels, len(mean)) == (1, 3):
        shape = (3, *shape[1:])
    elif len(mean) != channels:
        raise ConfigError(f"data.mean: has {len(mean)} values, but the inputs have the shape {shape}.")
    scale = float(part["pixel_max"] or 1)
    return replace(plain, input_shape=shape, scale=scale, mean=mean, std=std, kind=kind, channel_axis=axis)


def _token_count(part: dict[str, Any], settings: DataConfig) -> int:
    if settings.vocabulary and settings.vocabulary <= part["top"]:
        raise ConfigError(f"data.vocabulary: {settings.vocabulary:,} ids are too few for the id {part['top']:,}.")
    return int(settings.vocabulary or part["top"] + 1)


def _sized(description: Description, data: Decoded, settings: DataConfig) -> Description:
    channels = description.input_shape[0]
    if data.framing and description.is_image:
        framing = Framing(**data.framing)
        shape = (max(framing.channels, channels), framing.height, framing.width)
        return replace(description, input_shape=shape, framing=framing)
    return replace(description, input_shape=(channels, *settings.size)) if settings.size else description


def _channel_axis(shape: tuple[int, ...], settings: DataConfig) -> int:
    if settings.channels:
        return len(shape) - 1 if settings.channels == "last" else 0
    if settings.mean and len(settings.mean) in (shape[0], shape[-1]):
        return 0 if len(settings.mean) == shape[0] else len(shape) - 1
    return 0 if shape[0] < shape[-1] and len(shape) == 2 else len(shape) - 1
