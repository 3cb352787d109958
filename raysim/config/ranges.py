"""The range over which a default search tunes a setting, declared where the setting is defined."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, Literal, get_args

from raysim.config.base import Settings
from raysim.config.effects import Effect
from raysim.core.errors import ConfigError


@dataclass(frozen=True)
class Range:
    """Marks a setting as one that a search with no `space` tunes, and says where the search starts.

    Write `pull: Annotated[raysim.NonNegative, raysim.Range(1e-3, 3)] = 0.1` in the `Settings` of a method, a client
    selection, a compressor or an aggregation rule. A setting of type `int` takes whole numbers.
    """

    low: float
    high: float
    _: KW_ONLY
    scale: Literal["log", "uniform"] = "log"
    """Whether trials are spread evenly over the logarithm of the setting, or over the setting itself."""
    needs: Effect | None = None
    """The setting is tuned only if one of the run's parts has this effect, such as `Effect.COMPRESSES`."""

    def __post_init__(self) -> None:
        if self.scale not in ("log", "uniform"):
            raise ConfigError(f'{self}: the scale should be "log" or "uniform".')
        if not all(isinstance(end, Real) and math.isfinite(end) for end in (self.low, self.high)):
            raise ConfigError(f"{self}: both ends should be finite numbers.")
        if self.low >= self.high:
            raise ConfigError(f"{self}: the range is reversed or empty; the low end comes first.")
        if self.scale == "log" and self.low <= 0:
            raise ConfigError(f'{self}: a log range must stay above zero. Raise its low end, or give scale="uniform".')


def find_declared_ranges(settings: type[Settings]) -> dict[str, Range]:
    """Return the range of each setting that declares one, by the setting's name."""
    ranges = {}
    for name, field in settings.model_fields.items():
        markers = _find_ranges([field.annotation, *field.metadata])
        if markers:
            ranges[name] = markers[-1]
    return ranges


def _find_ranges(annotations: Iterable[Any]) -> list[Range]:
    """Look inside unions too, where pydantic leaves the marker of `Annotated[float, Range(...)] | None`."""
    markers = []
    for annotation in annotations:
        if isinstance(annotation, Range):
            markers.append(annotation)
        else:
            markers += _find_ranges(get_args(annotation))
    return markers
