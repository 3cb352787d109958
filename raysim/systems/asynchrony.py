"""FedBuff (Nguyen et al. 2022) and FedAsync (Xie et al. 2019), as a discrete-event simulation.

s(τ) = (1 + τ)^−staleness, for an update that is τ steps old
fedbuff    G = Σ s(τᵢ)·Δᵢ / buffer
fedasync   x ← (1 − a)·x + a·yᵢ, with a = mixing·s(τ)

Times need only counts, so a client trains in the round that its update arrives, from the version that it was sent.
There are `asynchrony.concurrency` slots, and a client holds one while it trains.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from raysim.config.effects import Declaration, Effect
from raysim.config.schema import Config
from raysim.config.time_schema import AsynchronyConfig
from raysim.core.errors import ConfigError
from raysim.systems.devices import SECOND, Devices
from raysim.systems.events import ANSWERED, Event, EventClock
from raysim.systems.schedule import REFUSED_BY_STALE_UPDATES, Outlook, Plan, Schedule, Visit
from raysim.systems.timed import ARRIVED, DROPPED, Clock, Timed, make_timeline_entry
from raysim.systems.uniform import BySize, Uniform

# A round gives up after so many dropouts, or waits in which nobody trains, for each slot.
_MOST_FAILURES_PER_SLOT = 100
_MOST_UPDATES_PER_SLOT = 100


@dataclass
class _RoundLog:
    """What happened while a round waited for its buffer to fill."""

    dropouts: list[Event] = field(default_factory=list)
    polled: list[int] = field(default_factory=list)
    """The clients that reported a loss and were not chosen."""
    chooser_metrics: dict[str, float] = field(default_factory=dict)
    is_cut_off: bool = False
    """The simulated time ran out before the buffer was full."""


class Asynchronous(Timed):
    """The server steps whenever its buffer of updates is full, while a fixed number of clients train."""

    metric_titles = {"staleness": "Mean staleness of a step's updates", "dropped_clients": "Clients that dropped out"}

    def __init__(self, chooser: Schedule, devices: Devices, config: Config, server_trains: bool) -> None:
        """Where the server trains, a client keeps its slot until the server has answered."""
        super().__init__(chooser, devices, config)
        clients = chooser.federation.clients
        self._asynchrony = config.asynchrony
        self._server_trains = server_trains
        self._is_fedasync = config.asynchrony.kind == "fedasync"
        self._buffer_size = config.cohort_size(clients)
        self._slots = config.asynchrony.slots(clients)
        if config.asynchrony.server_seconds_per_example is not None:
            self._server_seconds_per_example = config.asynchrony.server_seconds_per_example
        self._check_sizes(clients)

    def _check_sizes(self, clients: int) -> None:
        if self._slots > clients:
            raise ConfigError(f"asynchrony.concurrency: {self._slots} is above the population of {clients} clients.")
        if self._server_trains and self._buffer_size > self._slots:
            raise ConfigError(
                "asynchrony.buffer: clients wait for this method's server, so it cannot exceed the concurrency."
            )
        largest_buffer = max(clients, _MOST_UPDATES_PER_SLOT * self._slots)
        if self._buffer_size > largest_buffer:
            raise ConfigError(
                f"asynchrony.buffer: {self._buffer_size:,} updates a step is too many for {clients:,} clients, of "
                f"which {self._slots:,} train at a time. Set it to at most {largest_buffer:,}."
            )

    @classmethod
    def declare_clock(cls, settings: AsynchronyConfig) -> Declaration:
        """Return what asynchrony does, and what it refuses."""
        key = "asynchrony.kind"
        effects = {Effect.ASYNCHRONY: key}
        if settings.kind == "fedbuff" and settings.buffer > 1:
            effects[Effect.REPEATED_CLIENTS] = "an asynchrony.buffer above 1"
        else:
            effects[Effect.SINGLE_ARRIVALS] = key
        refuses = {
            Effect.OWN_SERVER_STEP: "{} has a server step of its own, which assumes that all updates are fresh.",
            Effect.STEP_COUNTS: "{} rescales a round's mean by its step counts, which assumes fresh updates.",
        }
        for effect in (Effect.GATHERS, Effect.CUSTOM_CALLS, Effect.DESTINATIONS):
            refuses[effect] = REFUSED_BY_STALE_UPDATES[effect]
        if settings.kind == "fedasync":
            refuses[Effect.NO_DELTA] = "fedasync mixes weights, and {} sends none."
        return Declaration(key, effects, refuses)

    @property
    def is_foreseeable(self) -> bool:
        is_by_chance = type(self.chooser) in (Uniform, BySize)
        return is_by_chance and self._slots > self._buffer_size and not self._server_trains

    def init(self) -> EventClock:
        return EventClock(self.chooser.init())

    def plan(self, outlook: Outlook, clock: EventClock) -> tuple[Plan, EventClock]:
        newest = outlook.round - 1
        log = self._fill_buffer(outlook, clock)
        is_ready = len(clock.waiting) >= self._buffer_size and not log.is_cut_off
        arrivals = clock.take_arrivals(self._buffer_size) if is_ready else []
        clock.server_done = int(self._time_limit) if log.is_cut_off else max(clock.now, clock.server_done)

        visits = [
            Visit(event.client, event.version, self._compute_discount(newest - event.version)) for event in arrivals
        ]
        first_version = arrivals[0].version if arrivals else newest
        first_discount = visits[0].discount if arrivals else 0.0
        clock.last = (first_version, first_discount)
        entries = [
            make_timeline_entry(event.client, event.start, event.time, event.outcome)
            for event in (*arrivals, *log.dropouts)
        ]
        plan = Plan(
            visits,
            keep=clock.find_needed_versions(),
            lost=[event.client for event in log.dropouts],
            metrics=_measure_round(outlook, clock, log, arrivals),
            polled=log.polled,
            timeline=clock.record(entries),
            statistics_share=first_discount if self._is_fedasync else 1,
            asked=len(visits),
            is_cut_off=log.is_cut_off,
        )
        return plan, clock

    def charge_server(self, plan: Plan, examples: int, clock: EventClock) -> tuple[Plan, EventClock]:
        start = clock.server_done
        plan, clock.server_done = self._time_server_step(plan, start, examples)
        if self._server_trains:
            for visit in plan.visits:
                clock.add_event(Event(clock.server_done, visit.client, visit.version or 0, start, ANSWERED))
        return plan, clock

    def close(self, outlook: Outlook, delta: Tensor, losses: Mapping[int, float], clock: Any) -> tuple[Tensor, Clock]:
        if self._is_fedasync:  # from a·(start − y) to a·(x − y)
            version, share = clock.last
            newest = outlook.versions[outlook.round - 1].parameters
            start = outlook.versions[version].parameters
            delta = delta.add(newest - start, alpha=share)
        return super().close(outlook, delta, losses, clock)

    def _compute_discount(self, staleness: int) -> float:
        """Return the factor on an update that is so many steps old: s(τ), or under FedAsync a."""
        share = self._asynchrony.mixing if self._is_fedasync else 1
        return float(share * (1 + staleness) ** -self._asynchrony.staleness)

    def _fill_buffer(self, outlook: Outlook, clock: EventClock) -> _RoundLog:
        """Advance the clock until the buffer is full, nobody will fill it, or the simulated time runs out."""
        log = _RoundLog()
        patience = _MOST_FAILURES_PER_SLOT * self._slots
        idle_waits = 0
        while len(clock.waiting) < self._buffer_size and len(log.dropouts) < patience and idle_waits < patience:
            # All the arrivals of one instant come before any slot is filled.
            if clock.next_event_time != clock.now:
                self._fill_slots(outlook, clock, log)
            idle_waits = 0 if clock.events else idle_waits + 1
            moment = self._find_next_moment(clock)
            if moment is None:
                break
            if moment > self._time_limit:
                log.is_cut_off = True
                break
            clock.now = moment
            if clock.next_event_time == moment:
                _handle_next_event(clock, log)
        return log

    def _find_next_moment(self, clock: EventClock) -> int | None:
        """Return the time of the next event, or the earlier one at which a client comes on for a free slot."""
        event_time = clock.next_event_time
        if event_time == clock.now:
            return event_time
        busy = clock.find_busy_clients(count_waiting=self._server_trains)
        if len(busy) == self._slots:
            return event_time
        switch_on = self._devices.find_next_switch_on(self.federation.clients, clock.now, besides=busy)
        return min((time for time in (event_time, switch_on) if time is not None), default=None)

    def _fill_slots(self, outlook: Outlook, clock: EventClock, log: _RoundLog) -> None:
        """Send the newest model to a client for each free slot, and add the event that ends its visit."""
        busy = clock.find_busy_clients(count_waiting=self._server_trains)
        free_slots = self._slots - len(busy)
        if not free_slots:
            return
        clock.turns += 1
        newest = outlook.round - 1
        plan = self._choose_clients(outlook, clock, free_slots, clock.turns, busy)
        self._check_choice(plan, free_slots, newest)
        chosen = {visit.client for visit in plan.visits}
        pending = [Visit(event.client, event.version) for event in clock.list_arrivals_from(chosen)]
        durations = self._time_visits(outlook, plan, pending)
        log.polled += [client for client in plan.polled if client not in durations]
        log.chooser_metrics |= plan.metrics
        for client, duration in durations.items():
            outcome = DROPPED if self._devices.drops_out(client, clock.turns) else ARRIVED
            clock.add_event(Event(clock.now + duration, client, newest, clock.now, outcome))

    def _check_choice(self, plan: Plan, free_slots: int, newest: int) -> None:
        if len(plan.visits) > free_slots:
            raise ConfigError(
                f"selection.kind: {self.name} named {len(plan.visits)} clients, and outlook.wanted is {free_slots}."
            )
        if any(visit.discount != 1 or visit.version != newest for visit in plan.visits):
            raise ConfigError(
                f"selection.kind: under asynchrony, raysim sets each visit's version and discount, so {self.name} may "
                "only name clients, as in raysim.Plan.of(clients)."
            )


def _handle_next_event(clock: EventClock, log: _RoundLog) -> None:
    """Take the earliest event off the clock. An answer from the server does no more than free its client's slot."""
    event = clock.pop_event()
    if event.outcome == ARRIVED:
        clock.add_arrival(event)
    elif event.outcome == DROPPED:
        log.dropouts.append(event)


def _measure_round(outlook: Outlook, clock: EventClock, log: _RoundLog, arrivals: list[Event]) -> dict[str, float]:
    """Return the round's metrics."""
    newest = outlook.round - 1
    # Until a client's visit is measured, `outlook.cost` gives only a forecast.
    outlook.measure([Visit(client, newest) for client in sorted({event.client for event in log.dropouts})])
    metrics = log.chooser_metrics | {
        "sim_seconds": clock.server_done / SECOND,
        "dropped_clients": len(log.dropouts),
        "wasted_examples": sum(outlook.cost(event.client).examples for event in log.dropouts),
    }
    if arrivals:
        staleness = [newest - event.version for event in arrivals]
        metrics["staleness"] = sum(staleness) / len(staleness)
        metrics["staleness_most"] = max(staleness)
    return metrics
