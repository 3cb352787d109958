"""New examples, in the form in which the cache held a run's own."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify
from raysim.data.description import Description
from raysim.data.encoding import words
from raysim.data.encoding.decode import FORMATS, as_images
from raysim.data.encoding.text import LabelledTokenizer
from raysim.data.new_tables import column_of_values, in_the_runs_precision, part_of, table_rows
from raysim.data.readers.sources import Inferred
from raysim.storage.tables import Place, Source, folded


def as_stored(raw: Any, data: Description, settings: DataConfig, inferred: Inferred) -> Tensor:
    """Return a batch as the cache held the run's rows, read as `inferred` says that those were.

    Images with a framing have had it, whether or not the cache's had.
    """
    if data.tokenizer:
        return _tokenised(raw, data, settings)
    if data.columns and _is_table(raw):
        raw = _inputs_of(raw, data.columns, bool(data.parts))
    if data.parts:
        if not (isinstance(raw, list | tuple) and len(raw) == len(data.parts)):
            raise DataError(f"this model takes {len(data.parts)} inputs. Give a list with a batch of each.")
        return torch.cat(
            [as_stored(*pair, settings, inferred).flatten(1).double() for pair in zip(raw, data.parts, strict=True)],
            dim=1,
        )
    if data.features:
        return torch.from_numpy(
            np.concatenate(list(table_rows(Source({"train": [part_of(raw)]}), data.features, settings, inferred)))
        )
    if data.words is not None:
        return _word_ids(_split_texts(raw, data, settings), data)
    if data.is_image and isinstance(raw, list | tuple) and raw and isinstance(raw[0], Image.Image | bytes):
        return torch.stack(
            [
                _pixels(Image.open(io.BytesIO(one), formats=FORMATS) if isinstance(one, bytes) else one, data)
                for one in raw
            ]
        )
    values = raw if isinstance(raw, Tensor) else _numbers(raw, inferred)
    _refuse_infinite(values)
    if (
        settings.shape
        and values.shape[1:].numel() == math.prod(settings.shape)
        and values.shape[1:] != data.input_shape
    ):
        values = values.reshape(-1, *settings.shape)
    if data.is_image:
        return _images(values, data)
    if values.shape[1:].numel() == math.prod(data.input_shape) and len(data.input_shape) == 1:
        return values.reshape(len(values), -1)
    # A series or a row of ids may have another length, but not other channels.
    if len(data.mean) > 1 and (
        values.ndim < len(data.input_shape) or values.shape[data.channel_axis - len(data.input_shape)] != len(data.mean)
    ):
        raise DataError(f"the run's examples have the shape {data.input_shape}, and these {tuple(values.shape[1:])}.")
    return values


def _numbers(raw: Any, inferred: Inferred) -> Tensor:
    values = np.array(raw)
    if values.dtype.kind not in "biuf":
        raise DataError("the model reads numbers, and the batch holds text or missing values.")
    with np.errstate(over="ignore"):  # what overflows is refused as infinite
        return torch.tensor(in_the_runs_precision(values, inferred))


def _refuse_infinite(values: Tensor) -> None:
    if not values.is_floating_point():
        return
    is_finite = values.detach().float().isfinite()
    if not is_finite.all():
        row = int(torch.atleast_1d(~is_finite).nonzero()[0, 0])
        raise DataError(f"the batch, row {row} (from 0): a value is missing or not finite.")


def stored_pieces(raw: Any, data: Description, settings: DataConfig, inferred: Inferred) -> Iterator[Tensor]:
    """Yield `as_stored`'s rows in order, in pieces whose texts are padded as they would be alone."""
    if data.words is None:
        yield as_stored(raw, data, settings, inferred)
        return
    if data.columns and _is_table(raw):
        raw = _inputs_of(raw, data.columns, are_several=False)
    for _, texts in groupby(_split_texts(raw, data, settings), lambda text: max(len(text), data.input_shape[0])):
        yield _word_ids(list(texts), data)


def _is_table(raw: Any) -> bool:
    return isinstance(raw, Mapping | pa.Table) or hasattr(raw, "columns")


def _split_texts(raw: Any, data: Description, settings: DataConfig) -> list[Sequence[str]]:
    limit = words.text_limit(settings)
    texts = [words.split(text, str(data.text_unit)) for text in ([raw] if isinstance(raw, str) else raw)]
    if cut := sum(len(text) > limit for text in texts):
        notify(f"{cut:,} texts are cut at {limit:,} {data.text_unit}, by data.max_tokens, as in training.")
    return [text[:limit] for text in texts]


def _word_ids(texts: list[Sequence[str]], data: Description) -> Tensor:
    """The rows are as wide as the run's, or as the longest text if that is longer."""
    id_of = {word: number for number, word in enumerate(data.words or (), words.FIRST_WORD)}
    width = max([data.input_shape[0], *map(len, texts)])
    ids = ([id_of.get(word, words.UNKNOWN) for word in text] for text in texts)
    return torch.from_numpy(words.padded(ids, len(texts), width))


def tokenizer_of(data: Description, settings: DataConfig) -> LabelledTokenizer:
    assert data.tokenizer and settings.tokenizer
    tokenizer = LabelledTokenizer(
        settings.tokenizer, settings.max_tokens, data.input_shape[0], embeddings=data.vocabulary
    )
    if tokenizer.digest() != data.tokenizer["digest"]:
        raise DataError(f"data.tokenizer: {settings.tokenizer} is no longer the tokenizer that this run used.")
    return tokenizer


def _tokenised(raw: Any, data: Description, settings: DataConfig) -> Tensor:
    """From a text, a list of texts or of pairs, or a table."""
    names, tokenizer = data.columns or [], tokenizer_of(data, settings)
    if _is_table(raw):
        columns = _inputs_of(raw, names, are_several=True)
    else:
        rows = [[row] if isinstance(row, str) else list(row) for row in ([raw] if isinstance(raw, str) else raw)]
        if set(map(len, rows)) != {len(names)}:
            raise DataError(f"this model takes a list of {'texts' if len(names) == 1 else 'pairs of texts'}.")
        columns = list(map(list, zip(*rows, strict=True)))
    ids = tokenizer.rows(
        [
            (column_of_values(cells, name), Place("the batch", name, 0))
            for name, cells in zip(names, columns, strict=True)
        ]
    )
    tokenizer.finish()
    return torch.from_numpy(ids)


def _inputs_of(table: Any, columns: list[str], are_several: bool) -> Any:
    spellings = {folded(str(name)): name for name in getattr(table, "column_names", table)}
    if missing := [name for name in columns if folded(name) not in spellings]:
        raise DataError(f"the table has no column {missing[0]!r}.")
    found = (table[spellings[folded(name)]] for name in columns)
    cells = [own.to_pylist() if isinstance(table, pa.Table) else list(own) for own in found]
    return cells if are_several else cells[0] if len(cells) == 1 else np.array(cells).T


def _images(values: Tensor, data: Description) -> Tensor:
    if values.shape != data.input_shape or data.input_shape[0] == 1:  # or else it is one colour image
        values = as_images(values) if values.shape[1:] != data.input_shape else values
    if data.scale != 1 and (values.is_floating_point() or values.dtype == torch.bool) and values.max() <= 1:
        values = values * data.scale  # the same pixels, counted from 0 to 1
        values = values.round() if (values - values.round()).abs().max() < 1e-3 and not values.requires_grad else values
    if data.framing:
        values = values if values.ndim == 4 else values[None]
        is_whole = data.scale == 255 and not values.requires_grad and bool((values % 1 == 0).all())
        return data.framing.of_batch(values.byte() if is_whole else values, is_whole)
    if data.is_resized and values.ndim == 4 and values.shape[2:] != data.input_shape[1:] and not values.requires_grad:
        pixels = values.round().clamp(0, 255).byte() if values.is_floating_point() else values.byte()
        return torch.stack([_pixels(Image.fromarray(one.permute(1, 2, 0).squeeze(2).numpy()), data) for one in pixels])
    return values


def _pixels(image: Image.Image, data: Description) -> Tensor:
    image = image.convert("L" if data.input_shape[0] == 1 else "RGB")
    if data.framing:
        image = data.framing.of_image(image)
    elif data.is_resized:
        image = image.resize((data.input_shape[2], data.input_shape[1]), Image.Resampling.BILINEAR)
    return torch.tensor(np.atleast_3d(np.array(image))).permute(2, 0, 1)
