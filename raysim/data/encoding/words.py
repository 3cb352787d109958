"""Labelled text as ids of words or characters. The cache numbers them all, and the training rows choose among them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.core.catalog import LABELLED_TEXT_TOKENS
from raysim.core.errors import ConfigError
from raysim.core.notices import notify
from raysim.data.encoding.column_types import is_text
from raysim.data.encoding.decode import StartAgainError, Storage
from raysim.storage.tables import Place

PADDING, UNKNOWN, FIRST_WORD = 0, 1, 2
DEFAULT_VOCABULARY = 10_000
_WORD = re.compile(r"\w+(?:['’]\w+)?|[^\w\s]")


def split(text: str, unit: str) -> str | list[str]:
    return text if unit == "characters" else _WORD.findall(text.lower())


def padded(texts: Iterable[Iterable[int]], count: int, width: int) -> np.ndarray:
    """The padding comes first, so that a recurrent network's last step is the text's last."""
    rows = np.full((count, width), PADDING, np.int32)
    for row, ids in zip(rows, map(list, texts), strict=True):
        row[width - len(ids) :] = ids
    return rows


class _Numbering(dict[str, int]):
    def __missing__(self, word: str) -> int:
        return self.setdefault(word, len(self) + 1)


class WordDecoder:
    def __init__(self, unit: str, limit: int, storage: Storage) -> None:
        self.unit, self._limit, self._storage = unit, limit, storage
        self.ids = _Numbering()
        self.longest, self._count, self._cut = 1, 0, 0

    def decode(self, cells: pa.Array, place: Place) -> np.ndarray:
        place.refuse_missing(cells)
        if not is_text(cells.type):
            raise place.error(0, f"it holds {cells.type}, not text")
        texts = [split(text, self.unit) for text in cells.to_pylist()]
        self._cut += sum(len(text) > self._limit for text in texts)
        self.longest = min(self._limit, max(self.longest, *map(len, texts)))
        if self.longest > self._storage.tokens:
            self._storage = replace(self._storage, tokens=min(self._limit, max(self.longest, 2 * self._storage.tokens)))
            if self._count:
                raise StartAgainError(self._storage)
        self._count += len(texts)
        return padded(
            (map(self.ids.__getitem__, text[: self._limit]) for text in texts), len(texts), self._storage.tokens
        )

    def finish(self) -> None:
        if self._cut:
            notify(
                f"{self._cut:,} of {self._count:,} texts are cut at {self._limit:,} {self.unit}, by data.max_tokens."
            )


@dataclass(frozen=True)
class Vocabulary:
    words: list[str]
    """In the order of their ids, from `FIRST_WORD`."""
    width: int
    _ids: np.ndarray = field(repr=False)

    @classmethod
    def of(cls, words: list[str], cached_words: list[str], width: int) -> "Vocabulary":
        """Give these words their ids. `cached_words` are all the data's, which the cache numbers from 1."""
        id_of = {word: number for number, word in enumerate(words, FIRST_WORD)}
        ids = [PADDING, *(id_of.get(word, UNKNOWN) for word in cached_words)]
        return cls(words, width, np.array(ids, np.int32))

    def apply(self, raw: np.ndarray) -> np.ndarray:
        ids = np.asarray(self._ids[raw[:, -self.width :]])
        return np.pad(ids, [(0, 0), (self.width - ids.shape[1], 0)], constant_values=PADDING)


def text_limit(settings: DataConfig) -> int:
    """Return the most words, characters or tokens that are read of a labelled text."""
    return settings.max_tokens or LABELLED_TEXT_TOKENS


def commonest_words(cached_words: list[str], chunks: Iterable[np.ndarray], size: int | None) -> list[str]:
    """Return the words that these rows use most."""
    counts = np.zeros(len(cached_words) + 1, np.int64)
    for chunk in chunks:
        counts += np.bincount(chunk.ravel(), minlength=len(counts))
    counts = counts[1:]  # without the padding
    seen = sorted(np.flatnonzero(counts).tolist(), key=lambda place: (-counts[place], cached_words[place]))
    size = size or DEFAULT_VOCABULARY
    if rest := seen[size:]:
        notify(
            f"The {len(rest):,} rarest words, {counts[rest].sum() / counts.sum():.1%} of the training text, share "
            "the id of an unknown word. See data.vocabulary."
        )
    return [cached_words[place] for place in seen[:size]]


def listed_words(listed: list[str], unit: str, cached_words: list[str]) -> list[str]:
    """Return `data.words` as texts are split: in lower case, unless the unit is characters."""
    words = []
    for entry in listed:
        pieces = split(entry, unit)
        if len(pieces) != 1:
            raise ConfigError(f"data.words: texts are split into {unit}, and {entry!r} is not one of those.")
        words.append(pieces[0])
    if set(words).isdisjoint(cached_words):
        raise ConfigError("data.words: none of these occurs in the texts.")
    return list(dict.fromkeys(words))
