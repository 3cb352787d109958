"""Self-contained HTML pages, and the tables and pictures in them. Every value is escaped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader

from raysim.core.files import write_atomically


@dataclass(frozen=True)
class Picture:
    """An image that is embedded in a page as a data URL."""

    description: str
    url: str
    is_wide: bool = False
    """Whether it spans the whole page."""
    is_narrow: bool = False
    """Whether it was drawn for a paper's column."""


@dataclass(frozen=True)
class Table:
    """A table of texts, which can be shown as HTML, as LaTeX or in a terminal."""

    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    label_columns: int = 1
    """How many of the first columns name a row."""
    bold: Collection[tuple[int, int]] = ()
    """The row and the column of each cell that is shown in bold."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
    """A part of a page, under a heading. One that has no picture, table or code is left out."""

    title: str
    text: str = ""
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    code: str = ""


def write_page(
    path: Path,
    title: str,
    facts: dict[str, str],
    warnings: list[str],
    sections: list[Section],
    opening: Sequence[str] = (),
) -> None:
    """Write a page that has, in this order, the opening paragraphs, the facts as tiles, the warnings and sections."""
    shown = [section for section in sections if section.pictures or section.tables or section.code]
    page = _render_template("page.html", title=title, opening=opening, facts=facts, warnings=warnings, sections=shown)
    write_atomically(path, page)


def render_summary(title: str, paragraphs: Sequence[str], tables: Sequence[Table]) -> str:
    """Return a piece of HTML that takes its style from the notebook."""
    return _render_template("summary.html", title=title, paragraphs=paragraphs, tables=tables)


def _render_template(template: str, **values: object) -> str:
    return _load_templates().get_template(template).render(**values)


@cache
def _load_templates() -> Environment:
    return Environment(loader=PackageLoader("raysim.reporting"), autoescape=True, trim_blocks=True)
