"""The type that each file's columns of text were given, in the form that a run stores, and converting cells to it."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MARKS = (".", ",")
TEXT = "text"
TRUTH = "truth"
WHOLE = "whole"
"""Numbers that show no decimal mark. The type of other numbers is their mark."""
AS_STORED = "as stored"
"""The file's own type needs no conversion."""


@dataclass(frozen=True)
class CellTypes:
    by_file: Sequence[Mapping[str, str]]
    """For each file in the source's order, the type of each column by its folded name."""
    units: Mapping[str, str]
    """The currency or % sign of each column that has one."""

    def to_stored(self) -> dict[str, Any]:
        """Return them for JSON. A table may have tens of thousands of columns, most of which have one type."""
        files = []
        for types in self.by_file:
            usual = Counter(types.values()).most_common(1)[0][0] if types else AS_STORED
            files.append({"usual": usual, "others": {name: kind for name, kind in types.items() if kind != usual}})
        return {"files": files, "units": dict(self.units)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], names: Sequence[str]) -> "CellTypes":
        by_file = [{name: file["others"].get(name, file["usual"]) for name in names} for file in stored["files"]]
        return cls(by_file, stored["units"])

    def decimal_marks(self) -> dict[str, str]:
        """Return the mark of each column whose files agree on one."""
        return agreed_marks(self.by_file)


def agreed_marks(files: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return, from each file's types, the decimal mark of each column that has only one."""
    marks: dict[str, set[str]] = {}
    for types in files:
        for name, kind in types.items():
            if kind in MARKS:
                marks.setdefault(name, set()).add(kind)
    return {name: of_column.pop() for name, of_column in marks.items() if len(of_column) == 1}


def as_names(cells: pa.Array | Sequence[str]) -> pa.Array:
    """Return texts without the spaces around them, and with one form for each accented letter."""
    return pc.utf8_normalize(pc.utf8_trim_whitespace(pa.array(cells, pa.large_string())), "NFC")


def convert_cells(cells: pa.Array, kind: str) -> pa.Array:
    """Return cells of text as normalised text, as truths or as float64."""
    if kind == TEXT:
        return as_names(cells)
    if kind == TRUTH:
        return pc.equal(pc.ascii_lower(cells), "true")
    mark = "." if kind == WHOLE else kind
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # it has thousands marks or signs
            return cells.cast(pa.float64())
    signed = pc.replace_substring_regex(cells, r"−|\(", "-")
    digits = pc.replace_substring_regex(signed, rf"^\+|[^-+\deE{mark}]", "")
    return pc.replace_substring(digits, ",", ".").cast(pa.float64())
