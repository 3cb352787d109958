"""Numbers of one column, written with the same number of decimals."""

import math
import statistics
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from raysim.reporting.comparing.comparison import mean_and_std
from raysim.reporting.pages import is_share

MISSING = "–"
_MOST_DECIMALS = 8
# Larger values come from runs on the verge of diverging.
_LARGEST_IN_FULL = 1e9


@dataclass(frozen=True)
class Digits:
    decimals: int
    is_percentage: bool = False

    @classmethod
    def of(cls, metric: str, samples: Iterable[Collection[float]]) -> "Digits":
        """Give a typical value three or four significant digits."""
        if is_share(metric):
            return cls(2, is_percentage=True)
        values = [value for sample in samples for value in sample]
        typical = statistics.median([abs(value) for value in values if value] or [1])
        magnitude = math.floor(math.log10(typical))
        decimals = 2 - magnitude if magnitude < 0 else 3 - magnitude
        return cls(min(max(decimals, 0), _MOST_DECIMALS))

    @classmethod
    def of_rounds(cls, samples: Iterable[Collection[float]]) -> "Digits":
        return cls(1 if any(len(sample) > 1 for sample in samples) else 0)

    def write(self, value: float | None, sign: str = "") -> str:
        """Write a number without its unit. `sign` is `+` to show that sign too."""
        if value is None:
            return MISSING
        scaled = 100 * value if self.is_percentage else value
        form = f"{self.decimals}f" if abs(scaled) < _LARGEST_IN_FULL else "1e"
        return f"{scaled:{sign}z.{form}}".replace("-", "−")

    def write_spread(self, sample: Collection[float]) -> str:
        """Write the mean ± the sample standard deviation."""
        mean, std = mean_and_std(sample)
        text = self.write(mean) if std is None else f"{self.write(mean)} ± {self.write(std)}"
        return f"{text}%" if self.is_percentage and sample else text
