"""The style of raysim's figures, their axes and legends, and their encoding for files and pages."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter
from matplotlib.transforms import Bbox

from raysim.core.metric_names import is_share
from raysim.reporting.formatting import shorten
from raysim.reporting.pages import Picture

# Lengths are in inches.
PAGE_WIDTH = 10.6
COLUMN_WIDTH = 3.3
"""The width of a column in a two-column paper."""
LEGEND_ROW_HEIGHT = 0.17
_LEGEND_HANDLE_WIDTH = 0.5
_LEGEND_CHARACTER_WIDTH = 0.068
_PADDING = 0.08
_MAX_LABEL_LENGTH = 42
_USUAL_POSITION = (0.11, 0.15, 0.87, 0.75)
"""The left, bottom, width and height of a plot, as shares of its figure."""

GREY = "#9aa1ad"
TEXT_COLOUR = "#1d2330"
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
    "axes.titley": 1.0,  # which spares measuring the axes again for each title
    "grid.color": "#e6e6e6",
    "font.size": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,  # a class named $x$ stays text
    "axes.formatter.use_mathtext": False,
    "svg.hashsalt": "raysim",
    "pdf.fonttype": 42,
}


@contextmanager
def figure_style(for_column: bool = False) -> Iterator[None]:
    """Apply raysim's style to the figures that are drawn and saved in this block.

    With `for_column`, their type has the size of that in a paper's column.
    """
    style = _STYLE | _COLUMN_STYLE if for_column else _STYLE
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def new_axes(title: str, width: float = 5.2, height: float = 3.2) -> tuple[Figure, Axes]:
    """Return a new figure and its one plot."""
    figure = Figure((width, height), layout="constrained")
    axes = figure.add_subplot()
    axes.set_title(title)
    return figure, axes


def label_round_axes(axes: Axes, metric: str) -> None:
    """Set up the axes for a metric against the round."""
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    format_metric_axis(axes.yaxis, metric)


def label_traffic_axes(axes: Axes, metric: str) -> None:
    """Set up the axes for a metric against the bytes sent in both directions."""
    axes.set_xlabel("bytes sent, up and down")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    format_metric_axis(axes.yaxis, metric)


def label_upload_axes(axes: Axes, metric: str) -> None:
    """Set up the axes for a metric against the bytes that the clients sent, on a log scale."""
    use_log_scale_of_bytes(axes)
    axes.set_xlabel("bytes sent up")
    format_metric_axis(axes.yaxis, metric)


def use_log_scale_of_bytes(axes: Axes) -> None:
    axes.set_xscale("log", nonpositive="mask")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def label_time_axes(axes: Axes, metric: str) -> None:
    """Set up the axes for a metric against the simulated clock."""
    axes.set_xlabel("simulated seconds")
    format_metric_axis(axes.yaxis, metric)


def format_metric_axis(axis: Axis, metric: str) -> None:
    """Show the ticks as percentages if the metric is a share."""
    if is_share(metric):
        axis.set_major_formatter(PercentFormatter(1))


def choose_line_style(index: int) -> dict[str, Any]:
    """Return the colour and the dashes that the method with this index has in every figure."""
    dashes = _DASHES[(index + index // len(_COLOURS)) % len(_DASHES)]
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": dashes}


def choose_marker(index: int) -> str:
    """Return the marker that the method with this index has in every figure."""
    return _MARKERS[index % len(_MARKERS)]


def fit_to_column(figure: Figure | None) -> Figure | None:
    """Narrow a figure of a run's page to a column's width. Its type keeps its size."""
    if figure:
        figure.set_size_inches(COLUMN_WIDTH, 0.85 * figure.get_figheight())
    return figure


def count_legend_rows(labels: Sequence[str]) -> int:
    """Return the number of rows that `add_legend` needs at a column's width."""
    return math.ceil(len(labels) / _count_legend_columns(labels))


def _count_legend_columns(labels: Sequence[str]) -> int:
    """Return the fewest columns that need no more rows than the most that fit."""
    longest = max(len(shorten(label, _MAX_LABEL_LENGTH)) for label in labels)
    entry_width = _LEGEND_HANDLE_WIDTH + _LEGEND_CHARACTER_WIDTH * longest
    max_columns = max(1, int(COLUMN_WIDTH / entry_width))
    rows = math.ceil(len(labels) / max_columns)
    return math.ceil(len(labels) / rows)


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put a legend below the figure's plots."""
    shown = [shorten(label, _MAX_LABEL_LENGTH) for label in labels]
    # A label that starts with an underscore would be left out.
    shown = [f" {label}" if label.startswith("_") else label for label in shown]
    figure.legend(handles, shown, loc="outside lower center", ncols=_count_legend_columns(labels))


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return the content of a PNG, SVG or PDF file. It holds no date, so equal figures give equal bytes."""
    buffer = io.BytesIO()
    without_date: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    # `savefig` would draw the figure once more for its layout. A second format keeps this one.
    if layout := figure.get_layout_engine():
        layout.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(buffer, format=file_format, dpi=130, metadata=without_date.get(file_format))
    return buffer.getvalue()


def encode_data_url(figure: Figure, file_format: str = "svg") -> str:
    """Return the figure as a URL that holds the image itself."""
    subtype = "svg+xml" if file_format == "svg" else file_format
    content = base64.b64encode(encode_figure(figure, file_format)).decode()
    return f"data:image/{subtype};base64,{content}"


def embed_figure(figure: Figure) -> Picture:
    """Return a figure from `new_axes` as a picture that its title describes."""
    if len(figure.axes) == 1 and not figure.legends:
        _fit_margins(figure)
    return Picture(figure.axes[0].get_title("left"), encode_data_url(figure))


def _fit_margins(figure: Figure) -> None:
    """Lay out a lone plot from one measurement of its labels, in a fraction of a constrained layout's time."""
    (axes,) = figure.axes
    figure.set_layout_engine(None)
    axes.set_position(_USUAL_POSITION)  # so that the ticks are those of the final size
    plot = axes.get_position()
    labelled = axes.get_tightbbox(bbox_extra_artists=axes.child_axes, for_layout_only=True)
    assert labelled
    labelled = labelled.transformed(figure.transFigure.inverted())
    padding = _PADDING / figure.get_size_inches()
    lower_left = np.subtract(plot.p0, labelled.p0) + padding
    upper_right = 1 - np.subtract(labelled.p1, plot.p1) - padding
    axes.set_position(Bbox([lower_left, upper_right]))
