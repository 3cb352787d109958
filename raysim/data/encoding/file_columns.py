"""What it means when a source's files do not all have the same columns."""

from pathlib import Path

from raysim.core.errors import DataError
from raysim.core.files import UNICODE
from raysim.core.notices import notify, some
from raysim.data.encoding.columns import Columns, class_names, require_column
from raysim.storage.tables import Part, Source, folded


def check_columns_of_files(source: Source, columns: Columns) -> None:
    """Tell of the features that some files lack, which are missing values there, and refuse what cannot be that."""
    _check_class_names(source, columns)
    _check_widths(source.parts)
    _check_encodings(source.parts)
    known = set(map(folded, (*source.header.schema.names, *columns.chat_context)))
    for part in source.parts:
        if extra := [repr(name) for name in part.schema.names if folded(name) not in known]:
            notify(f"{_file_name(part)} has columns that the training data lacks, left out: {some(extra)}.")
    if columns.kind != "table":
        return
    in_all_training_files = set(columns.inputs)
    for part in source.splits["train"]:
        in_all_training_files -= set(_lacking(part, columns))
    for parts in source.splits.values():
        for part in parts:
            lacking = _lacking(part, columns)
            for name in lacking:
                # Scores without a feature that every site has would mislead. It is more likely misspelled.
                is_absent_from_split = name in in_all_training_files and not any(p.spellings_of(name) for p in parts)
                if is_absent_from_split or len(lacking) == len(columns.inputs):
                    require_column(part, "input", name)
            if lacking:
                notify(f"{_file_name(part)} lacks {some(list(map(repr, lacking)))}, read as missing values there.")


def _lacking(part: Part, columns: Columns) -> list[str]:
    return [name for name in columns.inputs if not part.spellings_of(name)]


def _file_name(part: Part) -> str:
    return Path(part.origin).name


def _check_widths(parts: list[Part]) -> None:
    """Without a header, nothing shows which column a narrower file lacks."""
    without_header = [part for part in parts if part.dialect().get("has_header") is False]
    for part in without_header[1:]:
        first = without_header[0]
        if len(part.schema) != len(first.schema):
            raise DataError(
                f"{part.origin} has {len(part.schema)} columns and {first.origin} has {len(first.schema)}. "
                "Give the files headers, so that their columns can be matched."
            )


def _check_encodings(parts: list[Part]) -> None:
    """A wrong guess for one file would make other categories of the same words."""
    by_encoding = {part.dialect().get("encoding"): part for part in parts}
    guesses = [f"{_file_name(part)} like {name}" for name, part in by_encoding.items() if name not in (None, *UNICODE)]
    if len(guesses) > 1:
        raise DataError(
            f"data.encoding: the files look different, {' and '.join(guesses)}. Set it, or save them as UTF-8."
        )


def _check_class_names(source: Source, columns: Columns) -> None:
    """The first file's names for the labels' numbers stand for all."""
    if source.format not in ("parquet", "arrow") or not columns.label:
        return
    first = source.parts[0]
    names = class_names(first.schema).get(columns.label)
    for part in source.parts[1:]:
        own_names = class_names(part.schema).get(columns.label)
        if names and own_names and own_names != names[: len(own_names)]:
            raise DataError(
                f"{part.origin} numbers the classes of {columns.label!r} otherwise than {first.origin}: "
                f"{some(own_names)}, against {some(names)}. Store the labels as text."
            )
