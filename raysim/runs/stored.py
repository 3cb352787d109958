"""What a stored run, search and study have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from raysim.core.errors import DataError
from raysim.core.files import as_given
from raysim.runs.recorded import RecordedDirectory

if TYPE_CHECKING:
    import pandas as pd

Directory = TypeVar("Directory", bound=RecordedDirectory)


class Stored(Generic[Directory]):
    def __init__(self, directory: Directory) -> None:
        directory.record()
        self.directory = directory

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.location!r}, status={self.status!r})"

    def _repr_html_(self) -> str | None:
        """Return the summary that a notebook shows."""
        from raysim.reporting.notebook import summarize_as_html

        return summarize_as_html(self)

    @property
    def path(self) -> Path:
        """The directory; for a bucket, its working copy on this machine."""
        return self.directory.path

    @property
    def location(self) -> str:
        """The directory or the bucket's address."""
        return self.directory.location

    @property
    def status(self) -> str:
        """running, finished, interrupted or failed; for a run also diverged."""
        return self.directory.status()

    @property
    def record(self) -> dict[str, Any]:
        """`run.json`, `search.json` or `study.json`."""
        return self.directory.record()

    def _table(self, path: Path, text_columns: Sequence[str] = ()) -> "pd.DataFrame":
        from pyarrow import csv

        if not path.exists():
            raise DataError(f"{path} has not been written yet: the {self.directory.KIND} is {self.status}.")
        # Arrow reads floats back exactly. A client or a cell may be named NA or None.
        types = dict.fromkeys(text_columns, "string")
        cells = csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
        table = csv.read_csv(path, None, csv.ParseOptions(newlines_in_values=True), cells).to_pandas()
        for name in table.select_dtypes(["object", "string"]):
            table[name] = table[name].map(lambda cell: as_given(cell) if isinstance(cell, str) else cell)
        return table.rename(columns=as_given)
