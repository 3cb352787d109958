"""Tables as booktabs tabulars that fit the width of an article."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from raysim.reporting.pages import Table

# In digits of a 10-point font.
_PAGE_WIDTH, _GAP, _HEADER_WIDTH, _LABEL_WIDTH = 69, 2.4, 12, 24
_NUMBER = re.compile(r"[-+−≤<\[ ]*\d|–$")
_UNCERTAIN = re.compile(r"([-+−]?[\d.e+-]+) (\[\S+, \S+\]|± [\d.e+-]+)(%?)")
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon varphi chi "
    "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "≤": r"$\le$",
    "±": r"$\pm$",
    "–": "--",
    "≥": r"$\ge$",
    "≈": r"$\approx$",
    "≠": r"$\ne$",
    "∞": r"$\infty$",
    "→": r"$\to$",
    "×": r"$\times$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "§": r"$\mathsection$",
    '"': r"\texttt{\char34}",
    "`": "{`}",
    **dict.fromkeys(map(chr, [*range(32), 127]), " "),
    **{letter: f"$\\{name}$" for letter, name in zip(_GREEK, _GREEK_NAMES.split(), strict=True)},
    "−": "$-$",
    "²": "$^2$",
}


@dataclass(frozen=True)
class _Column:
    cells: list[str]
    """As LaTeX, from the header down."""
    width: float
    side: str


def as_latex(table: Table) -> str:
    """A table that is too wide gets each spread below its value, and then several parts, each with the rows' names."""
    texts = list(zip(table.header, *table.rows, strict=True))
    columns = [_column(own, is_tight=False) for own in texts]
    if is_tight := sum(column.width for column in columns) > _PAGE_WIDTH:
        columns = [_column(own, is_tight=True) for own in texts]
    parts = [_tabular(part, r" \\[2pt]" if is_tight else r" \\") for part in _parts(columns, table.labels)]
    comments = [f"% {escape(text)}\n" for text in (table.caption, *table.notes) if text]
    return "".join(comments) + "\\par\\medskip\\noindent\n".join(parts)


def _parts(columns: list[_Column], labels: int) -> Iterator[list[_Column]]:
    part = columns[: labels + 1]
    for column in columns[labels + 1 :]:
        if sum(each.width for each in (*part, column)) > _PAGE_WIDTH:
            yield part
            part = columns[:labels]
        part.append(column)
    yield part


def _tabular(columns: list[_Column], end: str) -> str:
    header, *rows = (" & ".join(row) for row in zip(*(column.cells for column in columns), strict=True))
    lines = [r"\toprule", header + r" \\", r"\midrule", *(row + end for row in rows), r"\bottomrule"]
    sides = "".join(column.side for column in columns)
    return "\n".join([rf"\begin{{tabular}}{{{sides}}}", *lines, "\\end{tabular}\n"])


def _column(texts: tuple[str, ...], is_tight: bool) -> _Column:
    side = "r" if all(map(_NUMBER.match, texts[1:])) else "l"
    cells, widths = [], []
    for place, text in enumerate(texts):
        if place and is_tight and (match := _UNCERTAIN.fullmatch(text)):
            value, spread = match[1] + match[3], match[2]
            cells.append(_stacked([escape(value), rf"[-3pt]\scriptsize {escape(spread)}"], side, "t"))
            widths.append(max(len(value) + len(match[3]), 0.8 * len(spread)))
            continue
        most = _LABEL_WIDTH if place else _HEADER_WIDTH
        lines = textwrap.wrap(text, most, break_long_words=False, break_on_hyphens=False) if is_tight else []
        cells.append(_stacked(list(map(escape, lines)), side, "t" if place else "b") if lines[1:] else escape(text))
        widths.append(max(map(len, lines or [text])))
    return _Column(cells, max(widths) + _GAP, side)


def _stacked(lines: list[str], side: str, anchor: str) -> str:
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def escape(text: str) -> str:
    """Make a user's text print as it is. Two hyphens would otherwise join to a dash."""
    pieces = re.split(r"(?<=-)(?=-)", text)
    return "{}".join(piece.translate(str.maketrans(_LATEX)) for piece in pieces)
