"""LEAF's JSON, and JSON with an object for each row: one on each line, or all in one array."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.data.readers.remembered import remembered
from raysim.data.readers.streams import digest_of, find_encoding, open_text
from raysim.storage.arrays import as_text, column_of_cells
from raysim.storage.tables import BATCH_ROWS, WHERE, Part

MAX_NESTING = 32
MAX_DOCUMENT_CHARACTERS = 2 << 30
CLIENT = "client"

_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


def read_leaf(path: Path, data: DataConfig, stored_dialect: Mapping[str, Any] | None = None) -> Part:
    dialect = _dialect_of(path, data, stored_dialect)

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        users = _users(path, dialect()["encoding"])
        keys = dict.fromkeys(chain.from_iterable(users.values()))
        wanted = [key for key in keys if key in columns or not columns]
        for user, lists in users.items():
            count = len(next(iter(lists.values())))
            batch = {}
            for name in wanted:
                cells = list(map(_text_of_tweet, lists.get(name, [None] * count)))
                batch[name] = column_of_cells(cells, f"{path}, user {user!r}, {name}")
            names = [f"user {user!r}, row {row} (from 0)" for row in range(count)]
            if count:
                yield pa.record_batch(batch | {CLIENT: [as_text(user)] * count, WHERE: names})

    return Part(str(path), batches, digest_of([path]), [path], dialect=dialect)


def read_json_lines(path: Path, data: DataConfig, stored_dialect: Mapping[str, Any] | None = None) -> Part:
    rows = _JsonRows(path, _dialect_of(path, data, stored_dialect))
    return Part(str(path), rows.batches, rows.digest, [path], rows.schema, dialect=rows.dialect)


def _dialect_of(path: Path, data: DataConfig, stored: Mapping[str, Any] | None) -> Callable[[], dict[str, Any]]:
    return functools.cache(lambda: dict(stored) if stored else {"encoding": find_encoding(path, data)})


class _JsonRows:
    """A file with an object for each row. Its columns are the keys of all rows, wherever they first come."""

    def __init__(self, path: Path, dialect: Callable[[], dict[str, Any]]) -> None:
        self._path = path
        self.dialect = dialect
        self.digest = digest_of([path])

    def schema(self) -> pa.Schema:
        first_rows = next(self._chunks(), None)
        if first_rows is None:
            raise DataError(f"{self._path} has no rows.")
        keys = list(dict.fromkeys(chain.from_iterable(first_rows.values())))
        types = {key: self._column(first_rows, key).type for key in keys}
        if len(first_rows) == BATCH_ROWS:
            typed_keys = {key for key, kind in types.items() if not pa.types.is_null(kind)}
            question = f"late keys {self.digest()} {self.dialect()}"
            for key, value in remembered(question, lambda: self._first_values(typed_keys)).items():
                types[key] = column_of_cells([value], f"{self._path}, column {key!r}").type
        return pa.schema([(as_text(key), kind) for key, kind in types.items()])

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for rows in self._chunks():
            arrays = [self._column(rows, name) for name in columns]
            yield pa.record_batch([*arrays, pa.array(list(rows))], [*columns, WHERE])

    def _first_values(self, known_keys: set[str]) -> dict[str, Any]:
        """Return the first value of each further key, which shows its type."""
        values: dict[str, Any] = {}
        for rows in self._chunks():
            for row in rows.values():
                if not known_keys.issuperset(row):
                    values |= {key: row[key] for key in row if key not in known_keys and values.get(key) is None}
        return values

    def _chunks(self) -> Iterator[dict[int, dict[str, Any]]]:
        """Yield some rows at a time, by the numbers of their lines or their places in the array, from 1."""
        rows = self._rows_of_lines() if self._array is None else enumerate(self._array, 1)
        while chunk := dict(islice(rows, BATCH_ROWS)):
            yield chunk

    def _rows_of_lines(self) -> Iterator[tuple[int, dict[str, Any]]]:
        with open_text(self._path, self.dialect()["encoding"]) as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    origin = f"{self._path}, row {number}"
                    yield number, _row(_parse(line, origin), origin)

    @functools.cached_property
    def _array(self) -> list[dict[str, Any]] | None:
        """The rows of a file that is one array, which is parsed once and held in memory."""
        encoding = self.dialect()["encoding"]
        with open_text(self._path, encoding) as file:
            if not file.read(1024).lstrip().startswith("["):
                return None
        items = enumerate(_document(self._path, encoding), 1)
        return [_row(item, f"{self._path}, row {number}") for number, item in items]

    def _column(self, rows: dict[int, dict[str, Any]], name: str) -> pa.Array:
        origin = f"{self._path}, rows {next(iter(rows))} to {next(reversed(rows))}, column {name!r}"
        return column_of_cells([row.get(name) for row in rows.values()], origin)


def _text_of_tweet(cell: Any) -> Any:
    """Sent140's examples are an id, a date, a query, a user and the text; in some copies then the split."""
    is_tweet = isinstance(cell, list) and len(cell) in (5, 6) and isinstance(cell[0], str) and cell[0].isdecimal()
    return cell[4] if is_tweet and all(isinstance(field, str) for field in cell) else cell


def _row(value: Any, origin: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise DataError(f'{origin}: each row should be a JSON object, such as {{"text": ...}}.')
    return value


def _parse(text: str, origin: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        brackets = np.frombuffer(_NOT_A_BRACKET.sub("", text).encode(), np.uint8)
        if np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_NESTING:
            raise DataError(f"{origin} is nested more than {MAX_NESTING} deep, which is over the limit.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" * (error.lineno > 1)
        raise DataError(f"{origin}{line}: cut off or not valid JSON, at column {error.colno}: {error.msg}.") from None
    except ValueError as error:  # a number of thousands of digits
        raise DataError(f"{origin}: {str(error).partition(';')[0]}.") from None


def _document(path: Path, encoding: str) -> Any:
    with open_text(path, encoding) as file:
        text = "".join(islice(iter(functools.partial(file.read, 1 << 20), ""), (MAX_DOCUMENT_CHARACTERS >> 20) + 1))
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise DataError(f"{path} is over the limit of 2 GiB for one JSON file. Divide it, or save it as JSON Lines.")
    return _parse(text, str(path))


def _users(path: Path, encoding: str) -> dict[str, dict[str, list[Any]]]:
    """Each user's lists, all of one length."""
    document = _document(path, encoding)
    # Without `user_data`, it is a plain mapping from clients, as in the code of Nguyen et al.
    data = document.get("user_data", document) if isinstance(document, dict) else None
    if not isinstance(data, dict) or not all(isinstance(lists, dict) and lists for lists in data.values()):
        raise DataError(
            f"{path} is not LEAF's JSON, whose user_data maps users to x and y. Nor is it a table, which is an array "
            "with an object for each row, or has one on each line."
        )
    declared = _declared_counts(document, path) if "users" in document and data is not document else {}
    if missing := sorted(declared.keys() - data.keys()):
        raise DataError(f"{path}: the user {missing[0]!r} is listed, but has no user_data.")
    for user, lists in data.items():
        if not all(isinstance(cells, list) and name.isprintable() for name, cells in lists.items()):
            raise DataError(f"{path}, user {user!r}: x and y should be lists. Save a frame with orient='records'.")
        lengths = {name: len(cells) for name, cells in lists.items()}
        if (count := declared.get(user)) is not None:
            lengths["num_samples"] = count
        if len(set(lengths.values())) > 1:
            raise DataError(f"{path}, user {user!r}: the numbers of examples differ: {lengths}.")
    return data


def _declared_counts(document: dict[str, Any], path: Path) -> dict[str, int | None]:
    users = document["users"]
    counts: Any = document.get("num_samples", [None] * len(users) if isinstance(users, list) else None)
    are_lists = isinstance(users, list) and isinstance(counts, list) and len(users) == len(counts)
    if not are_lists or not all(count is None or isinstance(count, int | float) for count in counts):
        raise DataError(f"{path}: users and num_samples should be lists of one length, the second of numbers.")
    return dict(zip(map(str, users), counts, strict=True))
