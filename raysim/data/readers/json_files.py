"""LEAF's JSON, and JSON Lines."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raysim.config.data_schema import DataConfig
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.readers.streams import digest_of, open_text
from raysim.storage.arrays import as_text, column_of_cells
from raysim.storage.tables import BATCH_ROWS, WHERE, Part

MAX_NESTING = 32
MAX_DOCUMENT_CHARACTERS = 2 << 30
CLIENT = "client"

_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)


def read_leaf(path: Path, data: DataConfig) -> Part:
    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for user, lists in _users(path, data).items():
            count = len(next(iter(lists.values())))
            batch = {
                name: column_of_cells(list(map(_text_of_tweet, cells)), f"{path}, user {user!r}, {name}")
                for name, cells in lists.items()
                if name in columns or not columns
            }
            names = [f"user {user!r}, row {row} (from 0)" for row in range(count)]
            if count:
                yield pa.record_batch(batch | {CLIENT: [as_text(user)] * count, WHERE: names})

    return Part(str(path), batches, digest_of([path]), [path])


def read_json_lines(path: Path, data: DataConfig) -> Part:
    def chunks() -> Iterator[list[tuple[int, str]]]:
        with open_text(path, data) as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            yield from iter(lambda: list(islice(lines, BATCH_ROWS)), [])

    def parsed(chunk: list[tuple[int, str]], columns: Sequence[str]) -> pa.RecordBatch:
        rows = [_row(line, f"{path}, row {number}") for number, line in chunk]
        keys, place = dict.fromkeys(chain.from_iterable(rows)), f"{path}, rows {chunk[0][0]} to {chunk[-1][0]}"
        if columns and (late := sorted(keys.keys() - {*first()[0].schema.names})):
            notify(f"{path.name} has keys that none of its first {BATCH_ROWS:,} rows has, left out: {some(late)}.")
        cells = {
            name: column_of_cells([row.get(name) for row in rows], f"{place}, column {name!r}")
            for name in columns or keys
        }
        return pa.record_batch(
            [*cells.values(), pa.array([number for number, _ in chunk])], [*map(as_text, cells), WHERE]
        )

    first = functools.cache(lambda: [parsed(chunk, []) for chunk in islice(chunks(), 1)])

    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        yield from first()
        yield from (parsed(chunk, columns) for chunk in islice(chunks(), 1, None))

    return Part(str(path), batches, digest_of([path]), [path])


def _text_of_tweet(cell: Any) -> Any:
    """Sent140's examples are an id, a date, a query, a user and the text; in some copies then the split."""
    is_tweet = isinstance(cell, list) and len(cell) in (5, 6) and isinstance(cell[0], str) and cell[0].isdecimal()
    return cell[4] if is_tweet and all(isinstance(field, str) for field in cell) else cell


def _row(line: str, origin: str) -> dict[str, Any]:
    if not isinstance(row := _parse(line, origin), dict):
        raise DataError(f"{origin}: each line should be a JSON object.")
    return row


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


def _users(path: Path, settings: DataConfig) -> dict[str, dict[str, list[Any]]]:
    """Each user's lists, all of one length."""
    with open_text(path, settings) as file:
        text = "".join(islice(iter(functools.partial(file.read, 1 << 20), ""), (MAX_DOCUMENT_CHARACTERS >> 20) + 1))
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise DataError(f"{path} is over the limit of 2 GiB for one JSON file. Divide its users among several.")
    document = _parse(text, str(path))
    # Without `user_data`, it is a plain mapping from clients, as in the code of Nguyen et al.
    data = document.get("user_data", document) if isinstance(document, dict) else None
    if not isinstance(data, dict) or not all(isinstance(lists, dict) and lists for lists in data.values()):
        raise DataError(f"{path} is not LEAF's JSON, whose user_data maps users to x and y. JSON Lines end in .jsonl.")
    declared = _declared_counts(document, path) if "users" in document and data is not document else {}
    if missing := sorted(declared.keys() - data.keys()):
        raise DataError(f"{path}: the user {missing[0]!r} is listed, but has no user_data.")
    for user, lists in data.items():
        if not all(isinstance(cells, list) and name.isprintable() for name, cells in lists.items()):
            raise DataError(f"{path}, user {user!r}: x and y should be lists.")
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
