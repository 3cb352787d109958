"""What a column of arrays may be, likeliest first. Where several readings remain, the model chooses."""

import math

import numpy as np

from raysim.config.schema import Config
from raysim.core.catalog import IMAGE_MODELS, TEXT_MODELS, is_hub_model
from raysim.core.errors import ConfigError
from raysim.data.encoding.column_types import is_image
from raysim.data.encoding.columns import Columns
from raysim.data.encoding.decode import FLAT_IMAGES, Form, as_arrays, as_images, as_pixels
from raysim.storage.tables import Source

_PIXELS = Form("image", may_be_pixels=True)
_BRIGHT, _SMALLEST_SIDE = 128, 8


def forms_of(source: Source, columns: Columns, config: Config) -> list[list[Form]]:
    """For each input."""
    given, count = config.data.kind, len(columns.inputs) if columns.kind == "array" else 1
    kinds = given if isinstance(given, list) else [given] * count
    if len(kinds) != count:
        raise ConfigError(f"data.kind: it lists {len(kinds)} kinds, and data.input {count}.")
    if columns.kind != "array":
        kind = {"table": "vector", "stacked": str(given)}.get(columns.kind, "text")
        return [[Form(kind, kind == "image")]]
    forms = [_forms(source, column, kind, config) for column, kind in zip(columns.inputs, kinds, strict=True)]
    if config.privacy.is_strict:
        return [_by_type_alone(own, source, column) for own, column in zip(forms, columns.inputs, strict=True)]
    return forms


def _by_type_alone(forms: list[Form], source: Source, column: str) -> list[Form]:
    """Floats stay floats under privacy, since one protected value would decide whether they can be stored as pixels."""
    if not any(form.may_be_pixels for form in forms) or is_image(source.header.types[column]):
        return forms
    holds_floats = as_arrays(*source.sample(column)).dtype.kind == "f"
    return [Form(form.kind) for form in forms] if holds_floats else forms


def _forms(source: Source, column: str, kind: str | None, config: Config) -> list[Form]:
    data = config.data
    model = config.model
    is_encoded = is_image(source.header.types[column])
    if kind == "text" or (is_encoded and kind not in (None, "image")):
        raise ConfigError(
            f"data.kind: the column {column!r} holds {'images' if is_encoded else 'numbers'}, not {kind}."
        )
    if kind or is_encoded:
        return [Form(kind or "image", kind in (None, "image"))]
    if source.format == "csv":
        return [Form("vector")]
    values = as_arrays(*source.sample(column))
    if data.shape and values[0].size == math.prod(data.shape):
        values = values.reshape(-1, *data.shape)
    is_flat_image = source.format in ("leaf", "sqlite") and values.ndim == 2 and values.shape[1] in FLAT_IMAGES
    may_be_image = values.ndim == 4 or (not data.shape and (values.ndim == 3 or is_flat_image))
    as_it_is = Form("vector" if values.ndim == 2 else "series")
    if model.name in TEXT_MODELS:
        return [Form("tokens")]
    as_ids = [Form("tokens")] * bool((values >= 0).all() and (values.dtype.kind != "f" or (values % 1 == 0).all()))
    if not may_be_image or data.channels:
        return [as_it_is, *as_ids]
    images = as_images(values)
    has_own_model = "name" not in model.model_fields_set  # as FedGKT has
    is_scaled_so = (
        len(data.mean or ()) in (images.shape[1], 3)
        and values.ndim < 4
        and len(data.mean or ()) not in values.shape[1:]
    )
    if (
        model.name in IMAGE_MODELS
        or is_hub_model(model.name)
        or has_own_model
        or data.augment
        or data.resize
        or is_scaled_so
        or source.format == "idx"
    ):
        return [_PIXELS]
    if config.privacy.is_strict:  # so the protected values may not decide it
        are_pixels = images.dtype == np.uint8 and images.shape[1] in (1, 3)
    else:
        are_pixels = _look_like_pixels(images)
    if are_pixels:
        return [_PIXELS, as_it_is, *as_ids]
    image = Form("image", may_be_pixels=values.dtype.kind in "fb" or values.dtype == np.uint8)
    return [image, *as_ids] if images.shape == values.shape else [as_it_is, image, *as_ids]


def _look_like_pixels(images: np.ndarray) -> bool:
    if images.shape[1] not in (1, 3) or (pixels := as_pixels(images)) is None:
        return False
    has_shades = images.dtype.kind == "f" and len(np.unique(pixels)) > 6  # which fifths, or 0 and 1, do not
    height, width = images.shape[2:]
    is_shaped_so = images.dtype == np.uint8 or height == width or min(height, width) >= _SMALLEST_SIDE
    return bool(has_shades or (is_shaped_so and pixels.max() >= _BRIGHT))
