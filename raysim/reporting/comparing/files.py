"""The folder beside a comparison's page, with its tables as CSV and LaTeX and its figures as PDF."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from raysim.core.files import write_atomically, write_csv
from raysim.reporting.figures import as_data_url, encoded
from raysim.reporting.latex import as_latex
from raysim.reporting.pages import Picture, Table
from raysim.storage.buckets import Remote

_CONTENTS = "contents.txt"


class ReportFiles:
    def __init__(self, page: Path) -> None:
        self.folder = page.with_name(f"{page.stem}-files")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._written: list[str] = []

    def _path_of(self, name: str) -> Path:
        """A user's metric may have any name."""
        self._written.append("".join(sign if sign.isalnum() or sign in "._-" else "-" for sign in name))
        return self.folder / self._written[-1]

    def save_text(self, name: str, text: str) -> None:
        write_atomically(self._path_of(name), text)

    def save_values(self, name: str, header: list[str], rows: list[list[object]] | list[list[str]]) -> None:
        write_csv(self._path_of(f"{name}.csv"), header, rows)

    def save_table(self, name: str, table: Table) -> Table:
        self.save_text(f"{name}.tex", as_latex(table))
        return table

    def save_figures(self, figures: Mapping[str, Figure | None]) -> list[Picture]:
        pictures = []
        for name, figure in figures.items():
            if figure:
                write_atomically(self._path_of(f"{name}.pdf"), encoded(figure, "pdf"))
                pictures.append(Picture(name, as_data_url(figure), is_narrow=True))
        return pictures

    def close(self) -> None:
        """Remove what the report before this one wrote and this one did not, since it would pass for current."""
        contents = self.folder / _CONTENTS
        listed = contents.read_text(encoding="utf-8").splitlines() if contents.exists() else []
        stale = [path for path in self.folder.iterdir() if path.name in listed and path.name not in self._written]
        if stale and (remote := Remote.of(self.folder)):
            remote.delete(remote.listing().keys() & {path.name for path in stale})
        for path in stale:
            path.unlink()
        write_atomically(contents, "".join(f"{name}\n" for name in self._written))
