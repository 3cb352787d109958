"""Running jobs on worker actors that may die, hang or be slow."""

import functools
import logging
import math
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError

from raysim.cluster.worker_sizing import WorkerShape
from raysim.config.schema import Config
from raysim.core.errors import RaysimError
from raysim.core.weights import Weights
from raysim.engine.faults import MAX_ATTEMPTS
from raysim.engine.transport.attempts import Attempt, OutcomeRefs, PendingJob
from raysim.engine.transport.deadlines import Deadlines
from raysim.engine.transport.pace import Durations, Pace
from raysim.engine.transport.remote_calls import get_result
from raysim.engine.transport.remote_values import RemoteSum, RemoteValues
from raysim.engine.transport.retention import Retention, SharedValue
from raysim.engine.transport.serialization import pack_compactly, unpack
from raysim.engine.transport.worker_monitor import WorkerHandles, WorkerMonitor
from raysim.engine.work.memory import out_of_memory
from raysim.engine.work.partial_sums import PartialSum
from raysim.engine.work.pool import Outcome, Result, WorkerJob

log = logging.getLogger("raysim")

# How far dispatch may run ahead of the oldest unfinished job, which bounds the results held.
WINDOW_PER_WORKER = 4
# How often the user is told that no worker is left.
NOTICE_SECONDS = 30
_LONGEST_WAIT_SECONDS = 3600
_LONGEST_QUEUE = 2


class _Repetition(NamedTuple):
    """A job that an idle worker is to repeat, unless its answer comes first."""

    due_at: float
    pending: PendingJob


class RayPool:
    """A `WorkerPool` of worker actors.

    The jobs of a worker that dies go to the others. An idle worker repeats a job that is late, and the first answer
    counts. That changes no result, since a job is a pure function.
    """

    runs_ahead = True

    def __init__(self, handles: WorkerHandles, config: Config, count_event: Callable[[str], None]) -> None:
        self._handles = handles
        self._config = config
        self._count_event = count_event
        self._monitor = WorkerMonitor(handles, count_event)
        self._deadlines = Deadlines(config.resources.timeout)
        self._retention = Retention(len(handles.actors))
        self._early_shared: tuple[Any, SharedValue] | None = None
        """What the last early job shares with any that follow it, and its packed form."""
        self._pace = Pace()
        self._remote_values = RemoteValues(self._monitor.list_ready_by_node, self._give_up_nodes)
        self._unsent: deque[PendingJob] = deque()
        """The jobs that wait for a worker, with those to retry first."""
        self._queues: defaultdict[int, deque[Attempt]] = defaultdict(deque)
        """Each worker's jobs. It is running the first, and any second waits its turn there."""

    def map(
        self, jobs: Iterable[WorkerJob[Result]], count: int, shared: Any = None, payload_refs: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        """Yield the outcomes of the `count` jobs in the jobs' order, whatever the order in which they finish."""
        self._early_shared = None
        untaken = iter(jobs)
        untaken_count = count
        share = functools.cache(lambda: self._retention.share(shared))  # which jobs that have started do not need
        window: deque[PendingJob] = deque()
        peers = Durations()
        try:
            while window or untaken_count:
                self._send_unsent_jobs(untaken_count)
                window_size = WINDOW_PER_WORKER * len(self._monitor.ready)
                if untaken_count and not self._unsent and len(window) < window_size:
                    window.append(self._take_job(next(untaken), share, payload_refs, peers))
                    untaken_count -= 1
                elif window and window[0].outcome:
                    yield window.popleft().take_outcome()
                else:
                    self._handle_next_event()
        finally:
            for pending in window:
                pending.is_wanted = False
            self._unsent = deque(pending for pending in self._unsent if pending.is_wanted)
        self._monitor.count_lost_nodes()

    def start_early(self, job: WorkerJob[Result], shared: Any) -> WorkerJob[Result] | None:
        """Start a job if a worker has room for it, and return what a later `map` takes in its place."""
        worker = self._find_worker(_LONGEST_QUEUE)
        if worker is None:
            return None
        if self._early_shared is None or self._early_shared[0] is not shared:
            self._early_shared = (shared, self._retention.share(shared))
        pending = PendingJob(job, self._early_shared[1], is_wanted=False)
        self._send_job(pending, worker)
        return cast(WorkerJob[Result], pending)

    def retain(self, versions: Sequence[Weights]) -> None:
        """Send these weights to each worker only once, for as long as later calls name them too."""
        self._retention.retain(versions)

    def open(self, payload_ref: Any) -> Any:
        """Fetch a payload that a job left in the object store."""
        return unpack(self._remote_values.fetch(payload_ref))

    def add(self, partial_sums: Sequence[RemoteSum]) -> RemoteSum:
        """Have these partial sums added on a worker's node, and return a reference to the total."""
        return self._remote_values.add(partial_sums, len(self._monitor.ready))

    def open_sum(self, partial_sum: RemoteSum) -> PartialSum:
        """Fetch a sum from the object store."""
        total: PartialSum = self._remote_values.fetch(partial_sum.reference)
        return total

    def _take_job(
        self,
        job: WorkerJob[Any] | PendingJob,
        share: Callable[[], SharedValue],
        payload_refs: Sequence[Any],
        peers: Durations,
    ) -> PendingJob:
        """Return one of a `map`'s jobs as a pending one. Unless it has started early, it waits for a worker."""
        if isinstance(job, PendingJob) and not job.is_dropped:
            job.is_wanted = True
            job.peers = peers
            return job
        pending = PendingJob(job.job if isinstance(job, PendingJob) else job, share(), payload_refs, peers)
        self._unsent.append(pending)
        return pending

    def _send_unsent_jobs(self, untaken_count: int) -> None:
        """Give jobs to the least busy workers, until all are busy. `untaken_count` more jobs will follow these."""
        while self._unsent:
            # A second job hides the gap between jobs, but near the end it could leave another worker idle.
            is_near_end = len(self._unsent) + untaken_count <= len(self._monitor.ready)
            worker = self._find_worker(1 if is_near_end else _LONGEST_QUEUE)
            if worker is None:
                return
            self._send_job(self._unsent.popleft(), worker)

    def _find_worker(self, longest_queue: int) -> int | None:
        """Return the least busy worker, unless even that has so many jobs. No job waits its turn at a slow one."""
        for worker in self._monitor.ready:
            if not (self._queues[worker] or self._pace.is_slow(worker)):
                return worker
        ranks = {worker: (len(self._queues[worker]), self._pace.is_slow(worker)) for worker in self._monitor.ready}
        free = [worker for worker, (jobs, is_slow) in ranks.items() if jobs < (1 if is_slow else longest_queue)]
        return min(free, key=ranks.__getitem__, default=None)

    def _send_job(self, pending: PendingJob, worker: int) -> None:
        experiment_refs = [self._handles.experiment_ref] if pending.needs_experiment else None
        delivery = self._retention.deliver(pending.shared, worker)
        refs: Any = self._handles.actors[worker].run_job.remote(
            pickle.dumps((self._handles.run_key, delivery.keys, delivery.new_keys)),
            pack_compactly(pending.job),
            experiment_refs,
            list(pending.payload_refs) or None,
            *delivery.arguments,
        )
        pending.workers.append(worker)
        self._queues[worker].append(Attempt(pending, OutcomeRefs(*refs), time.monotonic()))

    def _handle_next_event(self) -> None:
        """Wait until a job ends or is late, a starting worker replies or a deadline passes, and deal with that."""
        running = {worker: queue[0] for worker, queue in self._queues.items() if queue}
        if not running:
            self._wait_for_workers()
            return
        deadlines = {worker: each.started_at + self._compute_time_limit(each) for worker, each in running.items()}
        first_due = min(deadlines, key=lambda worker: deadlines[worker])
        if deadlines[first_due] <= time.monotonic():
            # The most overdue job is looked at alone, so that a stream of other results cannot hide it.
            self._handle_overdue_job(first_due)
            return
        repetition = self._plan_repetition()
        wake_at = min(deadlines[first_due], repetition.due_at if repetition else math.inf)
        worker_of_result = {attempt.refs.result: worker for worker, attempt in running.items()}
        calls = [*self._monitor.pending_calls, *worker_of_result]
        finished_call = _wait_for_any(calls, min(max(0, wake_at - time.monotonic()), _LONGEST_WAIT_SECONDS))
        if finished_call in worker_of_result:
            self._receive_result(worker_of_result[finished_call])
        elif finished_call is not None:
            self._monitor.handle_reply(finished_call)
        elif repetition and repetition.due_at <= time.monotonic():
            self._repeat_job(repetition.pending)

    def _plan_repetition(self) -> _Repetition | None:
        """Return the job that will be late first, if a worker is idle. One on a slow worker is late from its start."""
        idle_worker = self._find_worker(1)
        if idle_worker is None:
            return None
        has_good_worker = not self._pace.is_slow(idle_worker)
        late_at = {}
        for worker, queue in self._queues.items():
            if queue:  # the jobs behind the first are late when that is
                first = queue[0]
                is_outpaced = has_good_worker and self._pace.is_slow(worker)
                patience = 0 if is_outpaced else self._pace.compute_patience(first.pending.job, first.pending.peers)
                late_at[worker] = first.started_at + patience
        repetitions = [
            _Repetition(max(late_at[worker] for worker in pending.workers), pending)
            for pending in (attempt.pending for queue in self._queues.values() for attempt in queue)
            if pending.is_wanted and pending.is_open and len(pending.workers) < MAX_ATTEMPTS
        ]
        return min(repetitions, key=lambda repetition: repetition.due_at, default=None)

    def _repeat_job(self, pending: PendingJob) -> None:
        """Send a late job to an idle worker too, if possible on another node."""
        if pending.payload_refs:  # which may be what it waits for
            self._remote_values.check_nodes_answer()
        for worker in pending.workers:
            self._pace.mark_late(worker)
        late_nodes = set(map(self._monitor.get_node, pending.workers))
        idle_workers = [worker for worker in self._monitor.ready if not self._queues[worker]]
        chosen = min(
            idle_workers, key=lambda each: (self._pace.is_slow(each), self._monitor.get_node(each) in late_nodes)
        )
        self._count_event("jobs_repeated")
        self._send_job(pending, chosen)

    def _wait_for_workers(self) -> None:
        finished_call = _wait_for_any(self._monitor.pending_calls, NOTICE_SECONDS)
        if finished_call is None:
            log.warning("No worker is left. Waiting for a node with %s.", WorkerShape.of(self._config.resources))
        else:
            self._monitor.handle_reply(finished_call)

    def _compute_time_limit(self, attempt: Attempt) -> float:
        return self._deadlines.compute_limit(attempt.pending.job, attempt.pending.failures)

    def _handle_overdue_job(self, worker: int) -> None:
        """Take the job's result if it has come after all, or else restart the worker as hung."""
        attempt = self._queues[worker][0]
        if _wait_for_any([attempt.refs.result], seconds=0) is not None:
            self._receive_result(worker)
            return
        ray.kill(self._handles.actors[worker], no_restart=False)
        message = (
            f"A worker hung {MAX_ATTEMPTS} times while {attempt.pending.job}: "
            f"it gave no answer in {self._compute_time_limit(attempt):g} s. "
            "If it was only slow, raise resources.timeout."
        )
        self._handle_failure(worker, "workers_hung", RaysimError(message))

    def _receive_result(self, worker: int) -> None:
        """Take the result of the job that a worker has just ended, or retry its jobs if the worker died."""
        attempt = self._queues[worker][0]
        pending = attempt.pending
        job = pending.job
        try:
            answer = get_result(attempt.refs.result)
        except OutOfMemoryError as error:
            final_error = out_of_memory(str(job), job.memory_setting(self._config), self._config, error)
            self._handle_failure(worker, "out_of_memory", final_error)
        except (RayActorError, NodeDiedError, ObjectLostError) as error:
            hint = f"If the system killed it for memory, lower {job.memory_setting(self._config)}."
            message = f"A worker died {MAX_ATTEMPTS} times while {job}. {hint} Ray says: {error}"
            self._handle_failure(worker, "workers_lost", RaysimError(message))
        except Exception:
            self._take_first_attempt(worker)
            self._retention.forget_worker(worker)
            if pending.is_open:
                pending.is_dropped = True
                if pending.is_wanted:
                    raise
        else:
            self._record_answer(worker, answer)

    def _record_answer(self, worker: int, answer: tuple[Any, float] | None) -> None:
        """`answer` is the packed result and the worker's seconds, or None if the worker lacked what the job needs."""
        attempt = self._take_first_attempt(worker)
        pending = attempt.pending
        if answer is None:  # the worker has restarted, or served another run
            self._retention.forget_worker(worker)
            pending.needs_experiment = True
            self._send_again(pending)
            return
        packed_result, seconds_on_worker = answer
        seconds = time.monotonic() - attempt.started_at
        self._pace.record(worker, pending.job, pending.peers, seconds_on_worker, seconds)
        if pending.is_open:
            partial_sum = RemoteSum(attempt.refs.partial_sum, self._monitor.get_node(worker))
            pending.outcome = Outcome(packed_result, attempt.refs.payload, partial_sum)
            self._pace.remember(pending.job, max(seconds, seconds_on_worker))
            self._deadlines.record_duration(pending.job, seconds)

    def _take_first_attempt(self, worker: int) -> Attempt:
        """Return the job that a worker has ended, and start the clock of its next."""
        queue = self._queues[worker]
        attempt = queue.popleft()
        attempt.pending.workers.remove(worker)
        if queue:
            queue[0].started_at = time.monotonic()
        return attempt

    def _send_again(self, pending: PendingJob) -> None:
        """Have a job wait for a worker again, unless it has its answer or another worker has it."""
        if pending.workers or not pending.is_open:
            return
        if pending.is_wanted:
            self._unsent.appendleft(pending)
        else:
            pending.is_dropped = True

    def _handle_failure(self, worker: int, event: str, final_error: Exception) -> None:
        """Give a lost worker's jobs to others, or raise `final_error` if its running job has failed too often."""
        failed = self._queues[worker][0].pending
        failed.failures += 1
        if failed.failures >= MAX_ATTEMPTS and failed.is_open and failed.is_wanted:
            if event != "out_of_memory":  # the driver counts that, wherever it ends a run
                self._count_event(event)
            raise final_error from None
        self._give_up_worker(worker, event)

    def _give_up_nodes(self, nodes: Collection[str]) -> None:
        for worker in [worker for worker in self._monitor.ready if self._monitor.get_node(worker) in nodes]:
            self._give_up_worker(worker, "workers_silent")

    def _give_up_worker(self, worker: int, event: str) -> None:
        """Take a worker out until it answers again, and give its jobs to others."""
        self._monitor.mark_lost(worker, event)
        self._retention.forget_worker(worker)
        for attempt in reversed(self._queues.pop(worker, ())):
            attempt.pending.workers.remove(worker)
            if attempt.pending.is_open:
                self._count_event("jobs_retried")
            self._send_again(attempt.pending)


def _wait_for_any(calls: list[ray.ObjectRef], seconds: float) -> ray.ObjectRef | None:
    """Return one of the calls that has finished, or None if none does in time."""
    finished, _ = ray.wait(calls, timeout=seconds)
    return finished[0] if finished else None
