"""Starting the next round's stale clients early, so that workers train them while the server ends this round.

A client that was sent an old version needs nothing of the present round. A round takes only those early results that
come from the very jobs that it would send itself, so no result depends on this.
"""

import copy
from dataclasses import dataclass
from typing import Any

from raysim.engine.parts import SELECTION
from raysim.engine.server.dispatch import EarlyJobs
from raysim.engine.server.outlook import build_outlook
from raysim.engine.server.round_server import RoundServer
from raysim.engine.server.round_state import RoundState, RunServices
from raysim.systems.schedule import Plan


@dataclass(frozen=True)
class ForeseenRound:
    """A round that was planned while the one before it ran."""

    number: int
    schedule_state: Any
    """The state that it was planned from."""
    plan: Plan
    new_schedule_state: Any
    jobs: EarlyJobs

    def holds_for(self, current: RoundState) -> bool:
        """Return whether the schedule would make the same plan now."""
        has_same_state = self.schedule_state == current.part_states.get(SELECTION)
        return self.number == current.number and has_same_state and _sends_only_weights(current)


def foresee_next_round(services: RunServices, current: RoundState, plan: Plan, diagnose: bool) -> ForeseenRound | None:
    """Plan the round after `current` and start its stale clients, if nothing that they need is still open."""
    experiment = services.experiment
    schedule = experiment.parts.schedule
    is_last = current.number >= experiment.config.rounds or plan.is_cut_off
    if is_last or not (services.pool.runs_ahead and services.is_foreseeable and _sends_only_weights(current)):
        return None
    _, state = schedule.charge_server(plan, 0, copy.deepcopy(current.part_states[SELECTION]))
    versions = {number: current.versions[number] for number in plan.keep}
    # The newest model stands in for the next one, of which a schedule then reads only the size.
    versions[current.number] = current.versions[current.newest_version]
    upcoming = RoundState(current.number + 1, current.weights, versions, {}, {}, diagnose)
    outlook = build_outlook(services, upcoming, measure=lambda visits: {})
    next_plan, next_state = schedule.checked_plan(outlook, copy.deepcopy(state))
    busy_clients = {visit.client for visit in plan.visits}
    jobs = RoundServer(services, upcoming, next_plan, outlook).start_stale_clients(busy_clients)
    return ForeseenRound(upcoming.number, state, next_plan, next_state, jobs)


def _sends_only_weights(current: RoundState) -> bool:
    """Return whether clients get no message, whose next value or size might depend on this round."""
    return not current.stage_messages and all(version.message is None for version in current.versions.values())
