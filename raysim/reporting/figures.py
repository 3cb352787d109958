"""The look of raysim's figures, and their way into files and pages."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from raysim.reporting.pages import is_share

COLUMN_WIDTH = 3.3
"""In inches, that of a column in a two-column paper."""

# Neighbours differ in their dashes and their markers too, so that they can be told apart in grey.
_COLOURS = (
    "#0b5394",
    "#e08a00",
    "#1b9e77",
    "#b2182b",
    "#8e6bbf",
    "#222222",
    "#56a8dd",
    "#8c564b",
    "#d36fae",
    "#7f7f1f",
)
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2, 2)))
_LONGEST_LABEL = 42
_MARKERS = "os^Dv<P>X*p"
_COLUMN_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "figure.titlesize": 9,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "legend.handlelength": 3,
    "legend.columnspacing": 1,
}
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "grid.color": "#e6e6e6",
    "font.size": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,  # a class named $x$ stays text
    "axes.formatter.use_mathtext": False,
    "svg.hashsalt": "raysim",
    "pdf.fonttype": 42,
}


@contextmanager
def styled(for_column: bool = False) -> Iterator[None]:
    """Draw and save inside this block. Figures for a paper's column have its size of type."""
    with matplotlib.rc_context(_STYLE | _COLUMN_STYLE if for_column else _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def new_axes(title: str, width: float = 5.2, height: float = 3.2) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title)
    return figure, axes


def by_round(axes: Axes, metric: str) -> None:
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    scale_for(axes.yaxis, metric)


def by_bytes(axes: Axes, metric: str) -> None:
    axes.set_xlabel("bytes sent, up and down")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    scale_for(axes.yaxis, metric)


def by_uploads(axes: Axes, metric: str) -> None:
    axes.set_xscale("log", nonpositive="mask")
    axes.set_xlabel("bytes sent up")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    scale_for(axes.yaxis, metric)


def by_time(axes: Axes, metric: str) -> None:
    axes.set_xlabel("simulated seconds")
    scale_for(axes.yaxis, metric)


def scale_for(axis: Axis, metric: str) -> None:
    if is_share(metric):
        axis.set_major_formatter(PercentFormatter(1))


def line_style(place: int) -> dict[str, Any]:
    """How the method at this place is drawn in every figure."""
    dashes = _DASHES[(place + place // len(_COLOURS)) % len(_DASHES)]
    return {"color": _COLOURS[place % len(_COLOURS)], "linestyle": dashes}


def marker_of(place: int) -> str:
    return _MARKERS[place % len(_MARKERS)]


def fitted_to_column(figure: Figure | None) -> Figure | None:
    """Narrow a figure of a run's page to a column's width. Its type keeps its size."""
    if figure:
        figure.set_size_inches(COLUMN_WIDTH, 0.85 * figure.get_figheight())
    return figure


def legend_rows(labels: Sequence[str]) -> int:
    """Return the rows that `add_legend` needs at a column's width."""
    return math.ceil(len(labels) / _legend_columns(labels))


def _legend_columns(labels: Sequence[str]) -> int:
    longest = max(len(shortened(label, _LONGEST_LABEL)) for label in labels)
    fitting = max(1, int(COLUMN_WIDTH / (0.5 + 0.068 * longest)))
    return math.ceil(len(labels) / math.ceil(len(labels) / fitting))


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    shown = [shortened(label, _LONGEST_LABEL) for label in labels]
    # A label that starts with an underscore would be left out.
    shown = [f" {label}" if label.startswith("_") else label for label in shown]
    figure.legend(handles, shown, loc="outside lower center", ncols=_legend_columns(labels))


def shortened(name: str, most: int = 24) -> str:
    return name if len(name) <= most else f"{name[: most - 1]}…"


def encoded(figure: Figure, file_format: str) -> bytes:
    buffer = io.BytesIO()
    dates: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    figure.savefig(buffer, format=file_format, dpi=130, metadata=dates.get(file_format))
    figure.set_layout_engine(None)  # a second format keeps this layout, which takes longer than the drawing
    return buffer.getvalue()


def as_data_url(figure: Figure, file_format: str = "svg") -> str:
    kind = "svg+xml" if file_format == "svg" else file_format
    return f"data:image/{kind};base64,{base64.b64encode(encoded(figure, file_format)).decode()}"
