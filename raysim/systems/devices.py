"""Each client's device. All but a trace follows from the seed and the client's number, so nothing is held."""

import math
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from statistics import NormalDist, median

from raysim.config.time_schema import Between, DevicesConfig, LogNormal
from raysim.core.randomness import derive_seed
from raysim.data.description import Trace

SECOND = 10**9
"""Times are whole nanoseconds, so that equal ones compare equal."""
_FREE = {"seconds_per_example": 0.0, "up": math.inf, "down": math.inf, "availability": 1.0, "dropout": 0.0}


def nanoseconds(seconds: float) -> int:
    return round(seconds * SECOND)


@dataclass(frozen=True)
class Devices:
    settings: DevicesConfig
    trace: Trace | None
    seed: int

    def value(self, key: str, client: int) -> float:
        if self.trace and key in self.trace.columns:
            return float(self.trace.columns[key][self._row(client)])
        if isinstance(given := getattr(self.settings, key), LogNormal):
            return given.median * math.exp(given.sigma * NormalDist().inv_cdf(self._uniform(key, client)))
        if isinstance(given, Between):
            return given.low + (given.high - given.low) * self._uniform(key, client)
        return _FREE[key] if given is None else float(given)

    def time(self, client: int, down: int, examples: int, up: int) -> int:
        sending = down / self.value("down", client) + up / self.value("up", client)
        return nanoseconds(sending + examples * self.value("seconds_per_example", client))

    def server_seconds_per_example(self) -> float:
        """Unless the config says otherwise, the server is as quick as the median device."""
        if self.settings.server_seconds_per_example is not None:
            return self.settings.server_seconds_per_example
        if self.trace and "seconds_per_example" in self.trace.columns:
            return float(median(self.trace.columns["seconds_per_example"]))
        speed = self.settings.seconds_per_example
        if isinstance(speed, LogNormal):
            return speed.median
        if isinstance(speed, Between):
            return (speed.low + speed.high) / 2
        return speed or 0.0

    @property
    def are_always_free(self) -> bool:
        has_gaps = self.trace and (self.trace.periods or "availability" in self.trace.columns)
        return self.settings.availability in (None, 1) and not has_gaps

    def is_free(self, client: int, turn: int, clock: int) -> bool:
        is_on = not (self.trace and self.trace.periods) or self._next_on(self._row(client), clock) == clock
        return is_on and self._uniform("free", turn, client) < self.value("availability", client)

    def drops_out(self, client: int, turn: int) -> bool:
        return self._uniform("drops", turn, client) < self.value("dropout", client)

    def next_on(self, clients: int, clock: int, besides: Collection[int] = ()) -> int | None:
        """Return when the first of the clients that are switched off comes on, leaving out those in `besides`."""
        if not (self.trace and self.trace.periods):
            return None
        rows = {self._row(client) for client in range(clients) if client not in besides}
        times = (self._next_on(row, clock) for row in rows)
        return min((time for time in times if time is not None and time > clock), default=None)

    def _next_on(self, row: int, clock: int) -> int | None:
        assert self.trace and self.trace.periods
        starts, ends, period = self.trace.periods[row]
        began = clock - clock % (length := max(1, nanoseconds(period)))
        later = bisect_right(ends, clock - began, key=nanoseconds)
        if later < len(starts) and starts[later] < period:
            return max(clock, began + nanoseconds(starts[later]))
        return began + length + nanoseconds(starts[0]) if starts and starts[0] < period else None

    def _row(self, client: int) -> int:
        assert self.trace
        return int(
            self._uniform("row", client) * self.trace.size if self.trace.rows is None else self.trace.rows[client]
        )

    def _uniform(self, *key: str | int) -> float:
        return ((derive_seed(self.seed, "device", *key) >> 11) + 0.5) / 2**52
