"""Which inputs a table's columns become."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.encoding.categories import warn_of_lookalikes
from raysim.data.encoding.raw_table import MAX_CATEGORIES

_FREE_TEXT = (
    "holds free text, or values that hardly repeat, so it is not a feature. To classify the text, make it the only "
    "data.input. To have it one-hot encoded, add it to data.categorical."
)


@dataclass(frozen=True)
class Feature:
    """One input of the model: a column's number, or whether the column holds a category."""

    column: str
    category: str | None
    fill: float
    """What a gap becomes: the training mean, or 1 for the commonest category."""


@dataclass(frozen=True)
class Encoding:
    features: list[Feature]
    positions: list[int]
    codes: list[int]
    """-1 for a number."""

    @property
    def width(self) -> int:
        return len(self.features)

    def apply(self, raw: np.ndarray) -> np.ndarray:
        positions, codes, fills = self._arrays
        values = raw[:, positions]
        return np.where(np.isnan(values), fills, np.where(codes < 0, values, values == codes)).astype(np.float32)

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(map(np.array, (self.positions, self.codes, [feature.fill for feature in self.features])))


def fit_encoding(columns: Sequence[dict[str, Any]], training: Iterable[np.ndarray], keep_all: bool) -> Encoding:
    """A category that the training rows lack gets no feature, so it is encoded as zeros."""
    sums, counts = np.zeros(len(columns)), np.zeros(len(columns))
    tallies = {place: np.zeros(len(c["categories"]), int) for place, c in enumerate(columns) if c["categories"]}
    for chunk in training:
        sums, counts = sums + np.nansum(chunk, axis=0, dtype=np.float64), counts + (~np.isnan(chunk)).sum(axis=0)
        for place, tally in tallies.items():
            tally += np.bincount(chunk[:, place][~np.isnan(chunk[:, place])].astype(int), minlength=len(tally))
    entries, left_out = [], defaultdict(list)
    for place, column in enumerate(columns):
        name, categories = column["name"], column["categories"]
        if column["is_free_text"] and (keep_all or not column["numbers_rows"] or " " in "".join(categories)):
            left_out[_FREE_TEXT].append(repr(name))
        elif column["numbers_rows"] and not keep_all:
            left_out["only numbers or names the rows, so it is not a feature."].append(repr(name))
        elif categories == []:
            raise DataError(
                f"The column {name!r} has more than {MAX_CATEGORIES:,} categories. Leave it out with data.exclude, "
                "or train a language model on it with model.name=distilgpt2."
            )
        elif not counts[place]:
            left_out["is empty in the training data, so it is not a feature."].append(repr(name))
        elif categories is None:
            entries.append((Feature(name, None, float(sums[place] / counts[place])), place, -1))
        else:
            warn_of_lookalikes(categories, name)
            seen = sorted(np.flatnonzero(tallies[place]).tolist(), key=categories.__getitem__)
            commonest = max(seen, key=tallies[place].__getitem__)
            entries += [(Feature(name, categories[code], float(code == commonest)), place, code) for code in seen]
    for reason, names in left_out.items():
        notify(f"{'Each of the columns' if len(names) > 1 else 'The column'} {some(names)} {reason}")
    if not entries:
        raise DataError("data.input: no column is left to be a feature. Name the ones to use, or set data.kind: text.")
    return Encoding(*map(list, zip(*entries, strict=True)))
