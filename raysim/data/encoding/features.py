"""Which inputs a table's columns become: a number each, or one input for each category."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from raysim.config.data_schema import DataConfig
from raysim.core.errors import ConfigError, DataError, suggest
from raysim.core.notices import notify, some
from raysim.data.encoding.categories import first_lookalikes, known_spellings
from raysim.data.encoding.raw_table import MAX_CATEGORIES
from raysim.storage.tables import folded

MISSING = ""
"""The category of a cell that has no value."""
_NUMBER = -1

_FREE_TEXT = (
    "holds free text, or values that hardly repeat, so it is not a feature. To classify the text, make it the only "
    "data.input. To have it one-hot encoded, add it to data.categorical."
)
_DATES = (
    "holds dates or times, so it is not a feature. To use it, add a column of numbers, such as the hour or the days "
    "since a start."
)
_IDENTIFIER = "only numbers or names the rows, so it is not a feature."
_EMPTY = "is empty in the training data, so it is not a feature."

Column = Mapping[str, Any]
"""The cache's summary of one column."""


@dataclass(frozen=True)
class Feature:
    """One input of the model: a column's number, or whether the column holds a category."""

    column: str
    category: str | None
    """None for a number. The empty text stands for a missing category."""
    fill: float
    """The input's value where the cell is missing. For a number, that is the mean."""


@dataclass(frozen=True)
class Encoding:
    features: list[Feature]
    positions: list[int]
    """Each feature's column in the cache."""
    codes: list[int]
    """The code that the cache gives each feature's category, or -1 for a number."""
    respelled: dict[int, np.ndarray] = field(repr=False)
    """By column in the cache, the code to read for each code, where some are other spellings of a known category."""

    @classmethod
    def of(cls, features: list[Feature], columns: Sequence[Column]) -> "Encoding":
        """Find these features among the cache's columns."""
        places = {column["name"]: place for place, column in enumerate(columns)}
        known = defaultdict(list)
        for feature in features:
            if feature.column not in places:
                raise DataError(f"data.source: it has no column {feature.column!r}, which this run began with.")
            if feature.category is not None:
                known[places[feature.column]].append(feature.category)
        positions = [places[feature.column] for feature in features]
        # A known category that no cell spells so gets a code too.
        code_of = {place: _numbered([*(columns[place]["categories"] or []), *own]) for place, own in known.items()}
        codes = [
            _NUMBER if feature.category is None else code_of[place][feature.category]
            for feature, place in zip(features, positions, strict=True)
        ]
        respelled = {}
        for place, own in known.items():
            read_as = [code_of[place][value] for value in known_spellings(code_of[place], own)]
            if read_as != list(code_of[place].values()):
                respelled[place] = np.array(read_as)
        return cls(features, positions, codes, respelled)

    @property
    def width(self) -> int:
        return len(self.features)

    def apply(self, raw: np.ndarray) -> np.ndarray:
        positions, codes, fills = self._arrays
        values = raw[:, positions]
        for place, read_as in self.respelled.items():
            is_filled = ~np.isnan(raw[:, place])
            values[np.ix_(is_filled, positions == place)] = read_as[raw[is_filled, place].astype(int), None]
        encoded = np.where(codes == _NUMBER, values, values == codes)
        return np.where(np.isnan(values), fills, encoded).astype(raw.dtype)

    def keeping_missing_numbers(self) -> "Encoding":
        """Return an encoding that leaves a missing number as NaN, for each client to fill with its own mean."""
        return replace(self, features=with_fills(self.features, [np.nan] * len(self.features)))

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(map(np.array, (self.positions, self.codes, [feature.fill for feature in self.features])))


def with_fills(features: list[Feature], fills: list[float]) -> list[Feature]:
    """Return the features with these values for their missing numbers. A category's value is not used."""
    return [
        feature if feature.category is not None else replace(feature, fill=fill)
        for feature, fill in zip(features, fills, strict=True)
    ]


def _numbered(categories: list[str]) -> dict[str, int]:
    return {category: code for code, category in enumerate(dict.fromkeys(categories))}


@dataclass(frozen=True)
class _Tally:
    """What some rows hold, by column."""

    rows: int
    filled: np.ndarray
    sums: np.ndarray
    categories: dict[int, np.ndarray]
    """How often each category comes."""

    @classmethod
    def of(cls, columns: Sequence[Column], chunks: Iterable[np.ndarray]) -> "_Tally":
        rows = 0
        filled = np.zeros(len(columns))
        sums = np.zeros(len(columns))
        categories = {
            place: np.zeros(len(column["categories"]), int)
            for place, column in enumerate(columns)
            if column["categories"]
        }
        for chunk in chunks:
            is_filled = ~np.isnan(chunk)
            rows += len(chunk)
            filled += is_filled.sum(axis=0)
            sums += np.nansum(chunk, axis=0, dtype=np.float64)
            for place, counts in categories.items():
                counts += np.bincount(chunk[is_filled[:, place], place].astype(int), minlength=len(counts))
        return cls(rows, filled, sums, categories)


def fit_features(
    columns: Sequence[Column], chunks: Iterable[np.ndarray], settings: DataConfig, drops_empty: bool = True
) -> list[Feature]:
    """Return the features that these rows and `data.categories` give. Any other category is encoded as zeros."""
    tally = _Tally.of(columns, chunks)
    declared = declared_categories(columns, settings)
    features = []
    left_out = defaultdict(list)
    for place, column in enumerate(columns):
        name = column["name"]
        if column["categories"] == []:
            _refuse_many_categories(column, settings)
        if name in declared:
            _check_declared(column, declared[name])
            features += _one_hot(name, [*declared[name], MISSING])
        elif reason := reason_to_leave_out(column, settings):
            if settings.input:
                raise DataError(f"data.input: the column {name!r} {reason}")
            left_out[reason].append(repr(name))
        elif drops_empty and not tally.filled[place]:
            left_out[_EMPTY].append(repr(name))
        elif column["categories"] is None:
            features.append(Feature(name, None, float(tally.sums[place] / max(tally.filled[place], 1))))
        else:
            seen = _categories_seen(column, tally, place)
            if pair := first_lookalikes(seen):
                notify(f"The column {name!r} has both {pair[0]!r} and {pair[1]!r}, which count as different values.")
            features += _one_hot(name, seen)
    for reason, names in left_out.items():
        notify(f"{'Each of the columns' if len(names) > 1 else 'The column'} {some(names)} {reason}")
    if not features:
        raise DataError("data.input: no column is left to be a feature. Name the ones to use, or set data.kind: text.")
    return features


def reason_to_leave_out(column: Column, settings: DataConfig) -> str | None:
    """Return why a column that holds dates, free text or identifiers is no feature, as the end of a sentence."""
    if column["holds_dates"]:
        return _DATES
    is_named = bool(settings.input)
    if column["is_free_text"] and (is_named or not column["numbers_rows"] or " " in "".join(column["categories"])):
        return _FREE_TEXT
    if column["numbers_rows"] and not is_named:
        return _IDENTIFIER
    return None


def declared_categories(columns: Sequence[Column], settings: DataConfig) -> dict[str, list[str]]:
    """Return `data.categories`, by the names that the table gives its columns."""
    names = {folded(column["name"]): column["name"] for column in columns}
    declared = {}
    for name, categories in settings.categories.items():
        if folded(name) not in names:
            hint = suggest(name, list(names.values())[:1000])
            raise ConfigError(f"data.categories: {name!r} is not among the table's features. {hint}")
        declared[names[folded(name)]] = categories
    return declared


def _refuse_many_categories(column: Column, settings: DataConfig) -> None:
    if not reason_to_leave_out(column, settings):
        raise DataError(
            f"The column {column['name']!r} has more than {MAX_CATEGORIES:,} categories. Leave it out with "
            "data.exclude, or train a language model on it with model.name=distilgpt2."
        )


def _check_declared(column: Column, declared: list[str]) -> None:
    """Refuse a list under which every row would be encoded as zeros."""
    name = column["name"]
    values = known_spellings(column["categories"] or [], declared)
    unlisted = [value for value in values if value not in declared and value != MISSING]
    if unlisted and len(unlisted) == len(column["categories"]):
        raise DataError(f"data.categories: {name!r} holds none of these, but {some(list(map(repr, unlisted)))}.")
    if unlisted:
        notify(f"data.categories: other values of {name!r} are encoded as zeros ({len(unlisted):,} of them).")


def _categories_seen(column: Column, tally: _Tally, place: int) -> list[str]:
    seen = sorted(column["categories"][code] for code in np.flatnonzero(tally.categories[place]))
    has_missing = tally.filled[place] < tally.rows
    return [*seen, MISSING] if has_missing else seen


def _one_hot(column: str, categories: list[str]) -> list[Feature]:
    return [Feature(column, category, float(category == MISSING)) for category in dict.fromkeys(categories)]
