"""Rounds on a simulated clock, around any schedule that chooses the clients.

tᵢ = bytes down / down + examples processed · seconds_per_example + bytes up / up

Times are whole nanoseconds, until they go into a metric or the timeline.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from raysim.config.base import multiply_exactly
from raysim.config.schema import Config
from raysim.core.errors import ConfigError
from raysim.core.timing import Cost, RoundTiming
from raysim.systems.devices import SECOND, Devices, nanoseconds
from raysim.systems.method_hooks import TimeRound
from raysim.systems.schedule import Outlook, Plan, Schedule, TimelineEntry, Visit

ARRIVED = "arrived"
DROPPED = "dropped"
LATE = "late"
_MOST_TIMELINE_ENTRIES = 300


@dataclass
class Clock:
    """The state of a timed schedule. Checkpoints store it under these field names."""

    chooser: Any
    """The state of the schedule that chooses the clients."""
    now: int = 0
    recorded: int = 0
    """The number of visits that were offered to the timeline."""

    def record(self, entries: list[TimelineEntry]) -> list[TimelineEntry]:
        """Return those of a round's entries that go into the timeline, which covers only the start of a run."""
        if self.recorded >= _MOST_TIMELINE_ENTRIES:
            return []
        self.recorded += len(entries)
        return entries[:_MOST_TIMELINE_ENTRIES]


def make_timeline_entry(client: int, start: int, end: int, outcome: str) -> TimelineEntry:
    """Return the entry of a visit whose times are in nanoseconds."""
    return TimelineEntry(client, start / SECOND, end / SECOND, outcome)


class Timed(Schedule):
    """A simulated clock around `chooser`, the schedule that chooses the clients. Subclasses say when a round ends."""

    def __init__(
        self, chooser: Schedule, devices: Devices, config: Config, time_round: TimeRound | None = None
    ) -> None:
        super().__init__(config.selection, chooser.federation)
        self._time_round = time_round
        self.chooser = chooser
        self._devices = devices
        self._server_seconds_per_example = devices.server_seconds_per_example()
        self._time_limit = nanoseconds(config.stopping.sim_seconds) if config.stopping.sim_seconds else math.inf

    @property
    def selection(self) -> Schedule:
        return self.chooser

    def close(self, outlook: Outlook, delta: Tensor, losses: Mapping[int, float], clock: Clock) -> tuple[Tensor, Clock]:
        delta, state = self.chooser.checked_close(self._add_device_times(outlook), delta, losses, clock.chooser)
        if state is not None:
            clock.chooser = state
        return delta, clock

    def _choose_clients(
        self, outlook: Outlook, clock: Clock, wanted: int, turn: int, busy: Collection[int] = ()
    ) -> Plan:
        """Return the chooser's plan. Every client whose loss it reads counts as polled, whatever the plan says."""
        polled: list[int] = []

        def is_free(client: int) -> bool:
            is_ready = client not in busy and outlook.population.is_free(client)
            return is_ready and self._devices.is_free(client, turn, clock.now)

        def record_polls(evaluate: Callable[[list[int]], Any]) -> Callable[[list[int]], Any]:
            def poll(clients: list[int]) -> Any:
                polled.extend(map(int, clients))
                return evaluate(clients)

            return poll

        is_everyone_free = not (busy or outlook.population.free_filter) and self._devices.are_always_free
        chooser_outlook = replace(
            self._add_device_times(outlook),
            wanted=wanted,
            turn=turn,
            population=replace(outlook.population, free_filter=None if is_everyone_free else is_free),
            losses=record_polls(outlook.losses),
            example_losses=record_polls(outlook.example_losses),
        )
        plan, state = self.chooser.checked_plan(chooser_outlook, clock.chooser)
        if state is not None:
            clock.chooser = state
        clients = [visit.client for visit in plan.visits]
        has_repeats = len(set(clients)) < len(clients)
        if has_repeats or plan.keep or plan.lost or not all(map(is_free, clients)):
            raise ConfigError(
                f"selection.kind: under devices or asynchrony, {self.name} may only name free clients, each once. "
                "See outlook.population."
            )
        return replace(plan, polled=list(dict.fromkeys([*plan.polled, *polled])))

    def _time_visits(self, outlook: Outlook, plan: Plan, pending: Sequence[Visit] = ()) -> dict[int, int]:
        """Return how long after the plan's start each of its clients ends.

        `pending` are earlier visits of these clients that the server has not taken yet. The new ones follow them.
        """
        costs = outlook.measure([*pending, *plan.visits])

        # The server waits for the slowest answer to its poll, and then to each call before it makes the next.
        call_start = self._time_poll(outlook, list(plan.polled))
        if self._time_round and plan.visits:
            seconds = self._ask_method_for_times(self._time_round, outlook.round, costs)
            return {client: call_start + nanoseconds(seconds[client]) for client in costs}
        call_times = {
            visit.client: self._time_calls(visit.client, costs[visit.client], has_model=visit.client in plan.polled)
            for visit in plan.visits
        }
        ends = dict.fromkeys(call_times, call_start)
        for call, times in enumerate(zip(*call_times.values(), strict=True)):
            for client, time in zip(call_times, times, strict=True):
                if any(costs[client][call]):  # which it is not in a call that leaves the client out
                    ends[client] = call_start + time
            call_start += max(times)
        return ends

    def _ask_method_for_times(
        self, time_round: TimeRound, round_number: int, costs: Mapping[int, list[Cost]]
    ) -> Mapping[int, float]:
        timing = RoundTiming(round_number, costs, lambda client, cost: self._devices.time(client, *cost) / SECOND)
        seconds = time_round(timing)
        if not (isinstance(seconds, Mapping) and all(0 <= seconds.get(client, -1) < math.inf for client in costs)):
            raise ConfigError(
                "algorithm.name: time_round must return a dict with seconds for each client of its costs."
            )
        return seconds

    def _time_poll(self, outlook: Outlook, clients: list[int]) -> int:
        """Return how long the slowest of these clients takes to download the model and evaluate it."""
        times = [
            self._devices.time(client, outlook.cost(client).bytes_down, size, 0)
            for client, size in zip(clients, outlook.sizes(clients), strict=True)
        ]
        return max(times, default=0)

    def _time_calls(self, client: int, costs: list[Cost], has_model: bool) -> list[int]:
        """Return a client's time in each call. One that has the model from a poll saves that download."""
        if has_model:
            costs = [costs[0]._replace(bytes_down=0), *costs[1:]]
        return [self._devices.time(client, *phase) for phase in costs]

    def _time_server_step(self, plan: Plan, start: int, examples: int) -> tuple[Plan, int]:
        """Return the plan and the end of the server's step. A step that would end after the time limit is cut off."""
        end = start + nanoseconds(examples * self._server_seconds_per_example)
        if end > self._time_limit:
            end = int(self._time_limit)
            plan = replace(plan, is_cut_off=True)
        return replace(plan, metrics={**plan.metrics, "sim_seconds": end / SECOND}), end

    def _add_device_times(self, outlook: Outlook) -> Outlook:
        return replace(outlook, seconds=lambda client: self._devices.time(client, *outlook.cost(client)) / SECOND)


class Synchronous(Timed):
    """A round ends at the cohort's last arrival, at the deadline, or when all that were asked have ended."""

    metric_titles = {"dropped_clients": "Clients that dropped out", "late_clients": "Clients that were late"}

    def init(self) -> Clock:
        return Clock(self.chooser.init())

    def plan(self, outlook: Outlook, clock: Clock) -> tuple[Plan, Clock]:
        plan, durations = self._start_round(outlook, clock)
        start = clock.now
        dropped = {client for client in durations if self._devices.drops_out(client, outlook.round)}
        length, arrived = self._wait_for_arrivals(durations, dropped)
        is_cut_off = start + length > self._time_limit
        if is_cut_off:
            length = int(self._time_limit - start)
            arrived = set()
        clock.now = start + length

        lost = [client for client in durations if client not in arrived]
        metrics = {
            **plan.metrics,
            "sim_seconds": clock.now / SECOND,
            "dropped_clients": len(dropped),
            "late_clients": len(lost) - len(dropped),
            "wasted_examples": sum(outlook.cost(client).examples for client in lost),
        }
        outcomes = dict.fromkeys(arrived, ARRIVED) | dict.fromkeys(dropped, DROPPED)
        entries = [
            make_timeline_entry(client, start, start + min(duration, length), outcomes.get(client, LATE))
            for client, duration in durations.items()
        ]
        visits = [visit for visit in plan.visits if visit.client in arrived]
        timeline = clock.record(entries)
        return replace(plan, visits=visits, lost=lost, metrics=metrics, timeline=timeline, is_cut_off=is_cut_off), clock

    def charge_server(self, plan: Plan, examples: int, clock: Clock) -> tuple[Plan, Clock]:
        plan, clock.now = self._time_server_step(plan, clock.now, examples)
        return plan, clock

    def _start_round(self, outlook: Outlook, clock: Clock) -> tuple[Plan, dict[int, int]]:
        """Return the chooser's plan and its clients' durations. If nobody is free, wait for a client to come on."""
        federation = self.federation
        wanted = min(federation.clients, math.ceil(multiply_exactly(self.settings.over, federation.cohort)))
        plan = self._choose_clients(outlook, clock, wanted, outlook.round)
        durations = self._time_visits(outlook, plan)
        if durations or federation.is_private:
            return plan, durations
        switch_on = self._devices.find_next_switch_on(federation.clients, clock.now)
        if switch_on is None:
            return plan, durations
        clock.now = int(min(switch_on, self._time_limit))
        plan = self._choose_clients(outlook, clock, wanted, outlook.round)
        return plan, self._time_visits(outlook, plan)

    def _wait_for_arrivals(self, durations: dict[int, int], dropped: set[int]) -> tuple[int, set[int]]:
        """Return the length of the round, and the clients whose updates the server takes."""
        # Without over-selection nobody is cut, however many the chooser asks.
        quota = self.federation.cohort if self.settings.over > 1 else len(durations)
        by_arrival = sorted((duration, client) for client, duration in durations.items() if client not in dropped)
        if 0 < quota <= len(by_arrival):
            length, _ = by_arrival[quota - 1]
        else:
            length = max(durations.values(), default=0)
        if self.settings.deadline:
            length = min(length, nanoseconds(self.settings.deadline))
        return length, {client for duration, client in by_arrival[:quota] if duration <= length}
