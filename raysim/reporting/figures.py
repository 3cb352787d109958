"""The look of raysim's figures, and their way into files and pages."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from raysim.reporting.pages import is_share

_DASHES = ("-", "--", ":", "-.")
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
def styled() -> Iterator[None]:
    """Draw and save inside this block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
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
    return {"color": matplotlib.colormaps["tab10"](place % 10), "linestyle": _DASHES[place // 10 % 4]}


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
