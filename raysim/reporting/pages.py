"""Self-contained HTML pages. Every value is escaped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader

from raysim.core.files import write_atomically

_SPELLINGS = {
    "auc": "AUC",
    "f1": "F1",
    "ece": "ECE",
    "r2": "R²",
    "rmse": "RMSE",
    "top5": "top-5",
    "worst": "worst tenth",
}


@dataclass(frozen=True)
class Picture:
    description: str
    url: str
    wide: bool = False
    is_narrow: bool = False
    """Whether it was drawn for a paper's column."""


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    labels: int = 1
    """How many of the first columns name a row."""
    bold: Collection[tuple[int, int]] = ()
    """Cells, by row and column."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Section:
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
    shown = [section for section in sections if section.pictures or section.tables or section.code]
    page = _render("page.html", title=title, opening=opening, facts=facts, warnings=warnings, sections=shown)
    write_atomically(path, page)


def render_summary(title: str, paragraphs: Sequence[str], tables: Sequence[Table]) -> str:
    """Return a piece of HTML that takes its style from the notebook."""
    return _render("summary.html", title=title, paragraphs=paragraphs, tables=tables)


def _render(template: str, **values: object) -> str:
    environment = Environment(loader=PackageLoader("raysim.reporting"), autoescape=True, trim_blocks=True)
    return environment.get_template(template).render(**values)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def number(value: object, metric: str = "") -> str:
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "–" if value is None else str(value)
    if is_share(metric):
        return f"{value:.2%}"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def is_share(metric: str) -> bool:
    """Whether it is shown as a percentage."""
    return "accuracy" in metric or metric.endswith("attack_success")


def title_of(metric: str, is_first: bool = True) -> str:
    text = " ".join(_SPELLINGS.get(word, word) for word in metric.split("_"))
    return text[:1].upper() + text[1:] if is_first else text
