"""`metrics.jsonl`: one line of strict JSON a round."""

import json
import math
from pathlib import Path
from typing import Any

from raysim.core.errors import DataError
from raysim.core.files import flush_file, write_atomically

Row = dict[str, Any]
"""The metrics of one round, by name."""


class MetricsLog:
    """The file of a run's metrics, whose first line is round 0."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: Row) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_format_line(row))

    def sync(self) -> None:
        """Flush the file to disk."""
        flush_file(self.path)

    def read(self) -> list[Row]:
        """Return the rows. A last line that a crash cut short is left out."""
        rows = []
        for number, line in enumerate(self._read_whole_lines(), start=1):
            try:
                rows.append(json.loads(line))
            except ValueError:
                raise DataError(f"{self.path}, line {number}: not valid JSON.") from None
        return rows

    def count(self) -> int:
        """Return the number of rows, without parsing them."""
        return len(self._read_whole_lines())

    def keep_first(self, row_count: int) -> None:
        """Cut the file back to so many rows."""
        size = sum(len(line) + 1 for line in self._read_whole_lines()[:row_count])
        with self.path.open("ab") as file:
            file.truncate(size)

    def rewrite(self, rows: list[Row]) -> None:
        write_atomically(self.path, "".join(map(_format_line, rows)))

    def _read_whole_lines(self) -> list[bytes]:
        return self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []


def replace_non_finite(row: Row) -> Row:
    """Return a row with None in place of NaN and infinity, which JSON does not have."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def _format_line(row: Row) -> str:
    return json.dumps(replace_non_finite(row), allow_nan=False) + "\n"
