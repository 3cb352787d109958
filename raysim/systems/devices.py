"""The simulated speed, bandwidth and availability of each client's device.

Whatever no trace gives follows from the seed and the client's number, so nothing is stored for each client.
"""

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
_IDEAL_DEVICE = {"seconds_per_example": 0.0, "up": math.inf, "down": math.inf, "availability": 1.0, "dropout": 0.0}


def nanoseconds(seconds: float) -> int:
    return round(seconds * SECOND)


@dataclass(frozen=True)
class Devices:
    """The devices of all the clients. A column of the trace takes the place of the setting with its name."""

    settings: DevicesConfig
    trace: Trace | None
    seed: int

    def value(self, key: str, client: int) -> float:
        """Return a client's value for one of the keys of `devices`."""
        if self.trace and key in self.trace.columns:
            return float(self.trace.columns[key][self._find_row(client)])
        setting = getattr(self.settings, key)
        if isinstance(setting, LogNormal):
            return setting.median * math.exp(setting.sigma * NormalDist().inv_cdf(self._draw_uniform(key, client)))
        if isinstance(setting, Between):
            return setting.low + (setting.high - setting.low) * self._draw_uniform(key, client)
        return _IDEAL_DEVICE[key] if setting is None else float(setting)

    def time(self, client: int, bytes_down: int, examples: float, bytes_up: int) -> int:
        """Return the nanoseconds that a client takes to download, process and upload so much."""
        transfer_seconds = bytes_down / self.value("down", client) + bytes_up / self.value("up", client)
        return nanoseconds(transfer_seconds + examples * self.value("seconds_per_example", client))

    def server_seconds_per_example(self) -> float:
        """Return the server's time for one example. By default it is as quick as the median device."""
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
        if self.trace and (self.trace.periods or "availability" in self.trace.columns):
            return False
        return self.settings.availability in (None, 1)

    def is_free(self, client: int, turn: int, time: int) -> bool:
        """Return whether a client is switched on at that time, and available in that turn."""
        if self.trace and self.trace.periods and self._find_time_on(self._find_row(client), time) != time:
            return False
        return self._draw_uniform("free", turn, client) < self.value("availability", client)

    def drops_out(self, client: int, turn: int) -> bool:
        return self._draw_uniform("drops", turn, client) < self.value("dropout", client)

    def find_next_switch_on(self, clients: int, time: int, besides: Collection[int] = ()) -> int | None:
        """Return when the first of the clients that are switched off comes on, leaving out those in `besides`."""
        if not (self.trace and self.trace.periods):
            return None
        rows = {self._find_row(client) for client in range(clients) if client not in besides}
        times_on = (self._find_time_on(row, time) for row in rows)
        return min((time_on for time_on in times_on if time_on is not None and time_on > time), default=None)

    def _find_time_on(self, row: int, time: int) -> int | None:
        """Return the first moment from `time` on at which a device of the trace is on. Its intervals repeat."""
        assert self.trace and self.trace.periods
        starts, ends, period = self.trace.periods[row]
        cycle_length = max(1, nanoseconds(period))
        cycle_start = time - time % cycle_length
        interval = bisect_right(ends, time - cycle_start, key=nanoseconds)  # the first that has not ended
        if interval < len(starts) and starts[interval] < period:
            return max(time, cycle_start + nanoseconds(starts[interval]))
        if starts and starts[0] < period:
            return cycle_start + cycle_length + nanoseconds(starts[0])
        return None

    def _find_row(self, client: int) -> int:
        """Return a client's row of the trace, which is drawn where the trace names no clients."""
        assert self.trace
        if self.trace.rows is None:
            return int(self._draw_uniform("row", client) * self.trace.size)
        return int(self.trace.rows[client])

    def _draw_uniform(self, *key: str | int) -> float:
        """Return a number strictly between 0 and 1, from the upper 52 bits of a 63-bit seed."""
        return ((derive_seed(self.seed, "device", *key) >> 11) + 0.5) / 2**52
