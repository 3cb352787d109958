"""Cutting a call's clients into groups, sending the groups to workers, and adding up what comes back."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from raysim.algorithms.messages import SERVER
from raysim.core.environment import release_freed_memory
from raysim.core.weights import Weights
from raysim.engine.server.cohorts import cut_into_groups
from raysim.engine.server.round_state import RunServices
from raysim.engine.server.spool import Spool
from raysim.engine.server.sum_memory import SumMemory
from raysim.engine.server.sum_tree import SumTree
from raysim.engine.work.client_jobs import CallGroup
from raysim.engine.work.messages import ClientCall
from raysim.engine.work.pool import Outcome, WorkerJob, WorkerPool
from raysim.engine.work.results import CallResults, GroupOutput, UpdateSum
from raysim.runs.client_store import VALUE_KINDS, ValueKind
from raysim.systems.schedule import Visit
from raysim.training.workload import Workload, find_most_examples_seen
from raysim.updates.diagnostics import UpdateDiversity

# From this many parameters, a group's sums travel beside its results, and are added from the object store's memory.
_LARGE_MODEL = 1 << 20
# Where nearly every client has a version of its own, a job for each would be all messaging. So many share one.
_MOST_BUNDLED_CLIENTS = 5
# Where stale clients can start a round early, the jobs of two rounds run side by side, and each may be larger.
_MOST_BUNDLED_STALE_CLIENTS = 12

Group = list[Visit]
"""The visits that one job runs. Those of one version are next to each other."""


class ClientStates(Protocol):
    """Where clients' states are read and written. What a round has written is read back in its later jobs."""

    def read_client_values(
        self, clients: list[int], kinds: tuple[ValueKind, ...] = VALUE_KINDS
    ) -> dict[int, dict[str, np.ndarray]]: ...

    def write_pending_client_values(self, kind: ValueKind, round_number: int, values: dict[int, Any]) -> None: ...


class Wave(NamedTuple):
    """Names the groups of a call that can run at the same time. Waves run one after another, in their sorted order."""

    has_waited: bool
    """Whether a stage makes these clients wait for the others, as colluding attackers do."""
    repetition: int
    """How many visits of the same client come earlier in this call."""


class EarlyJob(NamedTuple):
    """A group's job that has started before its round."""

    call: ClientCall
    job: CallGroup
    started: WorkerJob[GroupOutput]
    """What the pool takes in the job's place."""

    def equals(self, call: ClientCall, job: CallGroup) -> bool:
        """Return whether it was sent the same as this job would be. Both must be for the same visits."""
        has_same_versions = all(
            version.weights is call.versions[number].weights and version.message is call.versions[number].message
            for number, version in self.call.versions.items()
        )
        has_same_call = replace(self.call, versions=call.versions) == call
        has_same_states = _list_stored_bytes(self.job) == _list_stored_bytes(job)
        return has_same_versions and has_same_call and has_same_states and self.job.earlier_visits == job.earlier_visits


EarlyJobs = Mapping[tuple[Visit, ...], EarlyJob]
"""By their groups."""


def _list_stored_bytes(job: CallGroup) -> list[tuple[int, str, bytes]]:
    return [(client, kind, value.tobytes()) for client, values in job.stored.items() for kind, value in values.items()]


@dataclass
class Dispatched:
    """What a call's jobs have returned."""

    results: CallResults
    sum_memory: SumMemory
    upload_refs: list[Any] = field(default_factory=list)


class Dispatcher:
    """Has the workers run a call's clients.

    Clients are grouped by wave, then by the model that they start from, and then by size. Neither the groups nor the
    order in which they are added depend on the workers.
    """

    def __init__(self, services: RunServices, states: ClientStates, newest_version: int, early_jobs: EarlyJobs) -> None:
        self._pool = services.pool
        self._index = services.clients
        self._stages = services.experiment.parts.stages.values()
        self._resources = services.experiment.config.resources
        self._workload = Workload.of(services.experiment.config)
        self._states = states
        self._open_scratch_file = services.journal.open_scratch_file
        self._is_foreseeable = services.is_foreseeable
        self._newest_version = newest_version
        self._early_jobs = early_jobs

    def train(
        self,
        call: ClientCall,
        visits: list[Visit],
        earlier_visits: Mapping[int, int],
        like: Weights,
        spool: Spool | None,
        brief: Callable[[CallResults], dict[str, Any]],
    ) -> Dispatched:
        """Run a call of `Server.train`.

        `earlier_visits` counts each client's in the round's earlier calls. `like` is shaped like an update. `spool`
        takes the single updates, for a rule that reads them. `brief` gives what stages tell the clients that wait.
        """
        waves = self._cut_into_waves(visits)
        tree = SumTree(self._pool, int(self._resources.fan_in)) if self._adds_in_tree(waves) else None
        collector = _Collector(self._pool, self._states, call, like, spool, tree, SumMemory(self._open_scratch_file))
        detaches_vectors = _is_large(like) or tree is not None
        for wave, groups in waves.items():
            wave_call = replace(_with_versions_of(call, groups), detaches_vectors=detaches_vectors)
            if wave.has_waited:
                results = collector.dispatched.results
                briefings = brief(results)
                notes = {stage: notes for stage, notes in results.stage_notes.items() if stage not in briefings}
                wave_call = replace(wave_call, stage_notes=notes, stage_briefings=briefings)
            jobs = (self._find_job(wave_call, group, earlier_visits, wave.repetition) for group in groups)
            for outcome in self._pool.map(jobs, len(groups), wave_call):
                collector.add(outcome)
                del outcome  # before the next one is unpacked
                collector.trim_heap()
        return collector.finish()

    def start_groups_early(
        self, call: ClientCall, visits: list[Visit], like: Weights, busy: set[int], has_newest_version: bool
    ) -> EarlyJobs:
        """Start the first jobs of a later `train`, but none that needs a missing model or a `busy` client's state."""
        waves = self._cut_into_waves(visits)
        call = replace(call, detaches_vectors=_is_large(like) or self._adds_in_tree(waves))
        early_jobs = {}
        last_call: ClientCall | None = None
        for group in waves.get(Wave(has_waited=False, repetition=0), []):
            if group[-1].version == self._newest_version and not has_newest_version:
                break
            job = self._make_job(group, {}, 0, True)
            if job.stored and not busy.isdisjoint(job.clients):
                continue
            group_call = _with_versions_of(call, [group])
            if last_call and last_call.versions.keys() == group_call.versions.keys():
                group_call = last_call  # so that the pool packs it only once
            last_call = group_call
            started = self._pool.start_early(job, group_call)
            if started is None:
                break
            early_jobs[tuple(group)] = EarlyJob(group_call, job, started)
        return early_jobs

    def gather(self, call: ClientCall, visits: list[Visit]) -> Dispatched:
        """Run a call of `Server.gather`, whose answers come back as uploads."""
        groups = self._cut_into_groups(list({visit.client: visit for visit in visits}.values()))
        dispatched = Dispatched(CallResults(), SumMemory(self._open_scratch_file))
        if not groups:
            return dispatched
        jobs = (self._make_job(group, {}, 0, False) for group in groups)
        for outcome in self._pool.map(jobs, len(groups), _with_versions_of(call, groups)):
            output: GroupOutput = outcome.result
            dispatched.results.reports.add(output.results.reports)
            dispatched.upload_refs.append(outcome.payload_ref)
        return dispatched

    def _adds_in_tree(self, waves: dict[Wave, list[Group]]) -> bool:
        return 0 < int(self._resources.fan_in) < sum(len(groups) for groups in waves.values())

    def _cut_into_waves(self, visits: list[Visit]) -> dict[Wave, list[Group]]:
        clients = {visit.client for visit in visits}
        waiting = {client for stage in self._stages for client in clients if stage.waits(client)}
        repetitions = dict.fromkeys(clients, 0)
        visits_by_wave: dict[tuple[bool, int], list[Visit]] = defaultdict(list)
        for visit in visits:
            visits_by_wave[visit.client in waiting, repetitions[visit.client]].append(visit)
            repetitions[visit.client] += 1
        return {Wave(*key): self._cut_into_groups(visits_by_wave[key]) for key in sorted(visits_by_wave)}

    def _cut_into_groups(self, visits: list[Visit]) -> list[Group]:
        """Group visits of different clients by their version, and then by size."""
        visits_by_version: dict[Any, dict[int, Visit]] = defaultdict(dict)
        for visit in visits:
            visits_by_version[visit.version][visit.client] = visit
        groups: list[Group] = []
        for version, visits_by_client in sorted(visits_by_version.items()):
            for clients in cut_into_groups(sorted(visits_by_client), self._index, self._resources):
                group = [visits_by_client[client] for client in clients]
                if groups and groups[-1][-1].version != version and self._may_bundle(groups[-1] + group):
                    groups[-1] += group
                else:
                    groups.append(group)
        return groups

    def _may_bundle(self, group: Group) -> bool:
        most_clients = _MOST_BUNDLED_CLIENTS
        if self._is_foreseeable:
            if group[-1].version == self._newest_version:  # which would hold up the others
                return False
            most_clients = _MOST_BUNDLED_STALE_CLIENTS
        if len(group) > min(most_clients, int(self._resources.group_clients)):
            return False
        return sum(self._index.client_sizes([visit.client for visit in group])) <= int(self._resources.group_examples)

    def _find_job(
        self, call: ClientCall, group: Group, earlier_visits: Mapping[int, int], repetition: int
    ) -> WorkerJob[GroupOutput]:
        """Return a group's job of training, or the same one that has started early."""
        job = self._make_job(group, earlier_visits, repetition, True)
        early = self._early_jobs.get(tuple(group)) if self._early_jobs else None
        return early.started if early and early.equals(call, job) else job

    def _make_job(
        self, group: Group, earlier_visits: Mapping[int, int], repetition: int, is_training: bool
    ) -> CallGroup:
        """Return a group's job. This reads the clients' states, so it is called only shortly before it is sent."""
        clients = [visit.client for visit in group]
        sizes = Counter(self._index.client_sizes(clients))
        return CallGroup(
            clients=clients,
            spans=self._index.client_spans(clients),
            discounts=[visit.discount for visit in group],
            versions=[visit.version or 0 for visit in group],
            earlier_visits=[earlier_visits.get(client, 0) + repetition for client in clients],
            stored=self._states.read_client_values(clients),
            size=sum(count * find_most_examples_seen(self._workload, size) for size, count in sizes.items()),
            is_training=is_training,
        )


def _with_versions_of(call: ClientCall, groups: list[Group]) -> ClientCall:
    """Return the call with only those versions of the model that these groups start from."""
    needed = {visit.version or 0 for group in groups for visit in group}
    return replace(call, versions={number: call.versions[number] for number in sorted(needed)})


def _is_large(like: Weights) -> bool:
    return like.parameters.is_cpu and len(like.parameters) >= _LARGE_MODEL


class _Collector:
    """Adds up the groups of a call of `Server.train` as they come back, and writes what they leave on disk."""

    def __init__(
        self,
        pool: WorkerPool,
        states: ClientStates,
        call: ClientCall,
        like: Weights,
        spool: Spool | None,
        tree: SumTree | None,
        sum_memory: SumMemory,
    ) -> None:
        self._pool = pool
        self._states = states
        self._round = call.round
        self._spool = spool
        self._tree = tree
        self._is_large = _is_large(like)
        # A tree adds the vectors elsewhere, so the coordinator needs no room for them until it has their total.
        self._like = like.with_parameters(like.parameters[:0]) if tree else like
        self._whole = like
        results = CallResults(UpdateDiversity.like(self._like.parameters) if call.diagnose else None)
        self.dispatched = Dispatched(results, sum_memory)

    def add(self, outcome: Outcome[GroupOutput]) -> None:
        output = outcome.result
        self._make_room_for_sums(output.results)
        self.dispatched.results.add(output.results, self._like)
        if self._tree:
            self._tree.include(outcome.partial_sum)
        elif self._is_large:
            self.dispatched.results.add_vectors(self._pool.open_sum(outcome.partial_sum))
        if output.has_uploads:
            self.dispatched.upload_refs.append(outcome.payload_ref)
        for kind in VALUE_KINDS:
            self._states.write_pending_client_values(kind, self._round, output.new_states.get(kind, {}))
        while self._spool and output.single_updates:
            self._spool.append(output.single_updates.pop(0))

    def _make_room_for_sums(self, results: CallResults) -> None:
        update_sums = self.dispatched.results.update_sums
        for destination in results.update_sums:
            if destination not in update_sums:
                delta = self.dispatched.sum_memory.allocate_sum(self._like.parameters)
                update_sums[destination] = UpdateSum.zero(self._like, delta)

    def trim_heap(self) -> None:
        if self._spool and self._is_large:  # the little that is kept of each update would leave holes in the heap
            release_freed_memory()

    def finish(self) -> Dispatched:
        results = self.dispatched.results
        if self._tree:
            results.attach_vectors(self._tree.total(), self._whole.parameters.dtype)
        results.sum_at(SERVER, self._whole)
        return self.dispatched
