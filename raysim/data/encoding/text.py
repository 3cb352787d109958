"""Texts as rows of token ids, through a Hugging Face tokenizer."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raysim.core.catalog import TEXT_WINDOW
from raysim.core.errors import DataError
from raysim.core.notices import notify
from raysim.data.encoding.column_types import is_text
from raysim.storage.hub_files import TOKENIZER, files_in, model_folder
from raysim.storage.hub_models import first_line
from raysim.storage.tables import Place

PAD = -1
MARK = 1 << 24
"""Added to an id: in a pair of texts, for each step of its token type; in a chat, where it is no part of an answer."""
# Runs store a digest of these files, so the lists must stay as they are.
_USUAL_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "merges.txt", "chat_template.*")

Column = tuple[pa.Array, Place]


class Tokenizer:
    """For sentences. transformers is imported only when there is text to tokenise, and not for data in the cache."""

    default_window = TEXT_WINDOW

    def __init__(
        self,
        name: str,
        max_tokens: int | None,
        positions: int | None = None,
        window: int | None = None,
        embeddings: int | None = None,
    ) -> None:
        """Texts are cut at `max_tokens`, or else split into windows. No row is longer than the model's `positions`."""
        wanted = max_tokens or window or self.default_window
        self.limit = min(wanted, positions or wanted)
        self._name = name
        self._embeddings = embeddings
        self._cuts = max_tokens is not None
        self._cause = "data.max_tokens" if self.limit == wanted else "the model's positions"
        self._count = 0
        self._cut = 0
        self._further_windows: list[tuple[int, Any]] = []
        self._folder: Path = model_folder(name, "data.tokenizer", TOKENIZER)

    def digest(self) -> str:
        """Return what a run knows its tokenizer by."""
        if not any((self._folder / name).exists() for name in _USUAL_VOCABULARIES):
            return self.digest_of_all_files()
        patterns = (*_USUAL_VOCABULARIES, *_SETTINGS_FILES)
        return _digest_of(sorted(file for pattern in patterns for file in self._folder.glob(pattern)))

    def digest_of_all_files(self) -> str:
        return _digest_of(files_in(self._folder, TOKENIZER))

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
        except Exception as error:  # the Rust library raises plain Exception
            raise DataError(f"data.tokenizer: cannot load {self._name}: {first_line(error)}") from None
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        names = [name for name in tokenizer.vocab_files_names.values() if name != "tokenizer_config.json"]
        if names and not any((self._folder / name).exists() for name in (*names, "tokenizer.json")):
            raise DataError(f"data.tokenizer: {self._name} has no {' or '.join(names)}.")
        return tokenizer

    @cached_property
    def vocabulary(self) -> int:
        """Some models have no embedding for their tokenizer's last added tokens, such as that of an image."""
        size = len(self.loaded)
        if self._embeddings and set(range(self._embeddings, size)) <= self.loaded.added_tokens_decoder.keys():
            return min(size, self._embeddings)
        return size

    def facts(self) -> dict[str, Any]:
        """As fields of a `Decoded`."""
        return {"vocabulary": self.vocabulary}

    def rows(self, columns: Sequence[Column], context: Sequence[Column] = ()) -> np.ndarray:
        """Return each text's first window, of a begin token, the text and an end token.

        `context` has the columns of a chat's system message and tools.
        """
        begin, end = self._ends()
        cut = {"truncation": True, "max_length": self.limit} if self._cuts else {}
        encoded = self.loaded(texts_of(*columns[0]), add_special_tokens=False, verbose=False, **cut)
        return self._first_windows([[begin, *ids, end] for ids in encoded["input_ids"]])

    def take_further_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the later windows of the texts since the last call: the number of each one's text, and its ids."""
        sources = np.array([source for source, _ in self._further_windows], np.int64)
        windows = self._padded([ids for _, ids in self._further_windows])
        self._further_windows = []
        return sources, windows

    def _first_windows(self, texts: Sequence[Any]) -> np.ndarray:
        firsts = []
        for ids in texts:
            windows = self._windows(ids)
            firsts.append(next(windows))
            if self._cuts:
                self._cut += len(ids) > self.limit
            else:
                self._further_windows += [(self._count, window) for window in windows]
            self._count += 1
        return self._padded(firsts)

    def _windows(self, ids: Any) -> Iterator[Any]:
        """Each begins with the last token of the one before, so that every token is predicted exactly once."""
        for start in range(0, len(ids) - 1, self.limit - 1):
            yield ids[start : start + self.limit]

    def finish(self) -> None:
        if self._cut:
            notify(f"{self._cut:,} of {self._count:,} texts are cut at {self.limit:,} tokens, by {self._cause}.")

    def _ends(self) -> tuple[int, int]:
        if (end := self.loaded.eos_token_id) is None:
            raise DataError(f"data.tokenizer: {self._name} has no end token to put around sentences.")
        return end if self.loaded.bos_token_id is None else self.loaded.bos_token_id, end

    def _padded(self, texts: Sequence[Any]) -> np.ndarray:
        rows = np.full((len(texts), self.limit), PAD, np.int32)
        for row, ids in zip(rows, texts, strict=True):
            row[: len(ids)] = ids
        largest = int((rows[rows != PAD] % MARK).max(initial=0))
        if largest >= self.vocabulary:
            token = self.loaded.convert_ids_to_tokens(largest)
            raise DataError(f"data.tokenizer: a text has the token {token!r}, for which the model has no embedding.")
        return rows


class LabelledTokenizer(Tokenizer):
    """For a classifier: a text or a pair, with whatever tokens the tokenizer puts around them."""

    @property
    def padding(self) -> int:
        ids = (self.loaded.pad_token_id, self.loaded.eos_token_id)
        if (found := next((each for each in ids if each is not None), None)) is None:
            raise DataError(f"data.tokenizer: {self._name} has neither a padding token nor an end token to pad with.")
        return int(found)

    def facts(self) -> dict[str, Any]:
        return {"tokenizer": {"digest": self.digest(), "padding": self.padding, "vocabulary": self.vocabulary}}

    def rows(self, columns: Sequence[Column], context: Sequence[Column] = ()) -> np.ndarray:
        texts = [texts_of(*column) for column in columns]
        if self.limit < self.loaded.num_special_tokens_to_add(len(texts) > 1) + len(texts):
            raise DataError(f"data.max_tokens: {self.limit} leaves no room beside the tokenizer's own tokens.")
        longer = self.loaded(*texts, truncation=True, max_length=self.limit + 1)["input_ids"]
        self._count += len(longer)
        self._cut += sum(len(ids) > self.limit for ids in longer)
        encoded = self.loaded(*texts, truncation=True, max_length=self.limit)
        kinds = encoded.get("token_type_ids") or [0] * len(longer)
        marked = [
            np.array(ids, np.int32) + MARK * np.array(own) for ids, own in zip(encoded["input_ids"], kinds, strict=True)
        ]
        return self._padded([ids if len(ids) else [self.padding] for ids in marked])


def _digest_of(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def texts_of(cells: pa.Array, place: Place) -> list[str]:
    place.refuse_missing(cells)
    if not is_text(cells.type):
        raise place.error(0, f"it holds {cells.type}, not text")
    return list(cells.to_pylist())


def targets_in(rows: np.ndarray) -> np.ndarray:
    """How many tokens of each row a language model is to predict."""
    return np.asarray(((rows[:, 1:] != PAD) & (rows[:, 1:] < MARK)).sum(axis=1))
