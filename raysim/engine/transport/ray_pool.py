"""Running jobs on worker actors that may die or hang."""

import functools
import logging
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, RayError

from raysim.cluster.worker_sizing import WorkerShape
from raysim.config.schema import Config
from raysim.core.errors import RaysimError
from raysim.core.weights import Weights
from raysim.engine.faults import MAX_ATTEMPTS, ResultsLostError
from raysim.engine.transport.deadlines import Deadlines
from raysim.engine.transport.remote_calls import get_result
from raysim.engine.transport.retention import Retention, SharedValue
from raysim.engine.transport.serialization import pack_compactly, unpack
from raysim.engine.transport.worker_monitor import WorkerHandles, WorkerMonitor
from raysim.engine.work.memory import out_of_memory
from raysim.engine.work.partial_sums import PartialSum, add_in_order
from raysim.engine.work.pool import Outcome, Result, WorkerJob

log = logging.getLogger("raysim")

# How far dispatch may run ahead of the oldest unfinished job, which bounds the results held.
WINDOW_PER_WORKER = 4
# How often the user is told that no worker is left.
NOTICE_SECONDS = 30
_LONGEST_WAIT_SECONDS = 3600
_LONGEST_QUEUE = 2

# It reserves no core, so Ray runs it where most of its arguments already are. With retries, Ray would keep
# every argument in the object store until the round's total is gone.
_add_remotely = ray.remote(num_cpus=0, max_retries=0)(add_in_order)


class _OutcomeRefs(NamedTuple):
    """References to the three fields of a job's `Outcome`, which Ray stores separately."""

    result: ray.ObjectRef
    payload: ray.ObjectRef
    partial_sum: ray.ObjectRef


@dataclass(eq=False)
class _PendingJob:
    """A job from its first dispatch until its outcome is taken."""

    job: WorkerJob[Any]
    shared: SharedValue
    payload_refs: Sequence[Any] = ()
    is_wanted: bool = True
    """Whether a `map` waits for it. Otherwise it is not retried, and its failure is no error."""
    is_dropped: bool = False
    """Whether no outcome will come, because it has failed while it was not wanted, or its outcome was taken."""
    failures: int = 0
    needs_experiment: bool = False
    """Whether a worker has answered that it has not loaded this run. Only then is the experiment's reference sent
    along, since Ray's accounting for a reference in every call would cost as much as the call."""
    outcome: Outcome[Any] | None = None
    """Its result is still packed."""
    started_at: float = field(init=False)
    refs: _OutcomeRefs = field(init=False)


class RayPool:
    """A `WorkerPool` of worker actors. The jobs of a worker that dies or hangs go to the others."""

    runs_ahead = True

    def __init__(self, handles: WorkerHandles, config: Config, count_event: Callable[[str], None]) -> None:
        self._handles = handles
        self._config = config
        self._count_event = count_event
        self._monitor = WorkerMonitor(handles, count_event)
        self._deadlines = Deadlines(config.resources.timeout)
        self._retention = Retention(len(handles.actors))
        self._pending_sums: list[ray.ObjectRef] = []
        self._unsent: deque[_PendingJob] = deque()
        """The jobs that wait for a worker, with those to retry first."""
        self._queues: defaultdict[int, deque[_PendingJob]] = defaultdict(deque)
        """Each worker's jobs. It is running the first, and any second waits its turn there."""

    def map(
        self, jobs: Iterable[WorkerJob[Result]], count: int, shared: Any = None, payload_refs: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        """Yield the outcomes of the `count` jobs in the jobs' order, whatever the order in which they finish."""
        untaken = iter(jobs)
        untaken_count = count
        share = functools.cache(lambda: self._retention.share(shared))  # which jobs that have started do not need
        window: deque[_PendingJob] = deque()
        try:
            while window or untaken_count:
                self._send_unsent_jobs(untaken_count)
                window_size = WINDOW_PER_WORKER * len(self._monitor.ready)
                if untaken_count and not self._unsent and len(window) < window_size:
                    window.append(self._take_job(next(untaken), share, payload_refs))
                    untaken_count -= 1
                elif window and window[0].outcome:
                    yield _unpack_outcome(window.popleft())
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
        pending = _PendingJob(job, self._retention.share(shared), is_wanted=False)
        self._send_job(pending, worker)
        return cast(WorkerJob[Result], pending)

    def retain(self, versions: Sequence[Weights]) -> None:
        """Send these weights to each worker only once, for as long as later calls name them too."""
        self._retention.retain(versions)

    def open(self, payload_ref: Any) -> Any:
        """Fetch a payload that a job left in the object store."""
        return unpack(_fetch_object(payload_ref))

    def add(self, partial_sums: Sequence[Any]) -> Any:
        """Start a Ray task that adds these partial sums, and return a reference to its result."""
        # Were sums to fall behind training, their inputs would fill the object store.
        if len(self._pending_sums) > len(self._monitor.ready):
            _, self._pending_sums = ray.wait(self._pending_sums, fetch_local=False)
        total_ref = _add_remotely.remote(*partial_sums)
        self._pending_sums.append(total_ref)
        return total_ref

    def open_sum(self, partial_sum: Any) -> PartialSum:
        """Fetch a sum from the object store."""
        self._pending_sums = []
        total: PartialSum = _fetch_object(partial_sum)
        return total

    def _take_job(
        self, job: WorkerJob[Any] | _PendingJob, share: Callable[[], SharedValue], payload_refs: Sequence[Any]
    ) -> _PendingJob:
        """Return one of a `map`'s jobs as a pending one. Unless it has started early, it waits for a worker."""
        if isinstance(job, _PendingJob) and not job.is_dropped:
            job.is_wanted = True
            return job
        pending = _PendingJob(job.job if isinstance(job, _PendingJob) else job, share(), payload_refs)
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
        """Return the least busy worker, unless even that has so many jobs."""
        worker = min(self._monitor.ready, key=lambda worker: len(self._queues[worker]), default=None)
        return worker if worker is not None and len(self._queues[worker]) < longest_queue else None

    def _send_job(self, pending: _PendingJob, worker: int) -> None:
        experiment_refs = [self._handles.experiment_ref] if pending.needs_experiment else None
        delivery = self._retention.deliver(pending.shared, worker)
        pending.started_at = time.monotonic()
        refs: Any = self._handles.actors[worker].run_job.remote(
            pickle.dumps((self._handles.run_key, delivery.keys, delivery.new_keys)),
            pack_compactly(pending.job),
            experiment_refs,
            list(pending.payload_refs) or None,
            *delivery.arguments,
        )
        pending.refs = _OutcomeRefs(*refs)
        self._queues[worker].append(pending)

    def _handle_next_event(self) -> None:
        """Wait until a job ends, a starting worker replies or a deadline passes, and deal with that."""
        running = {worker: queue[0] for worker, queue in self._queues.items() if queue}
        if not running:
            self._wait_for_workers()
            return
        deadlines = {worker: job.started_at + self._compute_time_limit(job) for worker, job in running.items()}
        first_due = min(deadlines, key=lambda worker: deadlines[worker])
        seconds_left = deadlines[first_due] - time.monotonic()
        if seconds_left <= 0:
            # The most overdue job is looked at alone, so that a stream of other results cannot hide it.
            self._handle_overdue_job(first_due)
            return
        worker_of_result = {job.refs.result: worker for worker, job in running.items()}
        calls = [*self._monitor.pending_calls, *worker_of_result]
        finished_call = _wait_for_any(calls, min(seconds_left, _LONGEST_WAIT_SECONDS))
        if finished_call is None:
            return
        if finished_call in worker_of_result:
            self._receive_result(worker_of_result[finished_call])
        else:
            self._monitor.handle_reply(finished_call)

    def _wait_for_workers(self) -> None:
        finished_call = _wait_for_any(self._monitor.pending_calls, NOTICE_SECONDS)
        if finished_call is None:
            log.warning("No worker is left. Waiting for a node with %s.", WorkerShape.of(self._config.resources))
        else:
            self._monitor.handle_reply(finished_call)

    def _compute_time_limit(self, pending: _PendingJob) -> float:
        return self._deadlines.compute_limit(pending.job, pending.failures)

    def _handle_overdue_job(self, worker: int) -> None:
        """Take the job's result if it has come after all, or else restart the worker as hung."""
        pending = self._queues[worker][0]
        if _wait_for_any([pending.refs.result], seconds=0) is not None:
            self._receive_result(worker)
            return
        ray.kill(self._handles.actors[worker], no_restart=False)
        message = (
            f"A worker hung {MAX_ATTEMPTS} times while {pending.job}: "
            f"it gave no answer in {self._compute_time_limit(pending):g} s. "
            "If it was only slow, raise resources.timeout."
        )
        self._retry_jobs(worker, "workers_hung", RaysimError(message))

    def _receive_result(self, worker: int) -> None:
        """Take the result of the job that a worker has just ended, or retry its jobs if the worker died."""
        pending = self._queues[worker][0]
        job = pending.job
        try:
            packed_result = get_result(pending.refs.result)
        except OutOfMemoryError as error:
            final_error = out_of_memory(str(job), job.memory_setting(self._config), self._config, error)
            self._retry_jobs(worker, "out_of_memory", final_error)
        except (RayActorError, NodeDiedError, ObjectLostError) as error:
            hint = f"If the system killed it for memory, lower {job.memory_setting(self._config)}."
            message = f"A worker died {MAX_ATTEMPTS} times while {job}. {hint} Ray says: {error}"
            self._retry_jobs(worker, "workers_lost", RaysimError(message))
        except Exception:
            self._take_first_job(worker).is_dropped = True
            self._retention.forget_worker(worker)
            if pending.is_wanted:
                raise
        else:
            self._record_result(worker, packed_result)

    def _record_result(self, worker: int, packed_result: Any) -> None:
        pending = self._take_first_job(worker)
        if packed_result is None:  # the worker has restarted, or served another run
            self._retention.forget_worker(worker)
            pending.needs_experiment = True
            self._send_again(pending)
        else:
            pending.outcome = Outcome(packed_result, pending.refs.payload, pending.refs.partial_sum)
            self._deadlines.record_duration(pending.job, time.monotonic() - pending.started_at)

    def _take_first_job(self, worker: int) -> _PendingJob:
        """Return the job that a worker has ended, and start the clock of its next."""
        queue = self._queues[worker]
        pending = queue.popleft()
        if queue:
            queue[0].started_at = time.monotonic()
        return pending

    def _send_again(self, pending: _PendingJob) -> None:
        if pending.is_wanted:
            self._unsent.appendleft(pending)
        else:
            pending.is_dropped = True

    def _retry_jobs(self, worker: int, event: str, final_error: Exception) -> None:
        """Give a lost worker's jobs to others, or raise `final_error` if its running job has failed too often."""
        queue = self._queues.pop(worker)
        failed = queue[0]
        failed.failures += 1
        if failed.failures == MAX_ATTEMPTS:
            if event != "out_of_memory":  # the driver counts that, wherever it ends a run
                self._count_event(event)
            raise final_error from None
        self._monitor.mark_lost(worker, event)
        self._retention.forget_worker(worker)
        for pending in reversed(queue):
            self._count_event("jobs_retried")
            self._send_again(pending)


def _unpack_outcome(pending: _PendingJob) -> Outcome[Any]:
    """Return a job's outcome. The job lets go of it, since whoever started it early may still hold the job."""
    outcome = pending.outcome
    assert outcome
    pending.outcome = None
    pending.is_dropped = True
    del pending.refs
    return Outcome(unpack(outcome.result), outcome.payload_ref, outcome.partial_sum)


def _wait_for_any(calls: list[ray.ObjectRef], seconds: float) -> ray.ObjectRef | None:
    """Return one of the calls that has finished, or None if none does in time."""
    finished, _ = ray.wait(calls, timeout=seconds)
    return finished[0] if finished else None


def _fetch_object(reference: ray.ObjectRef) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        raise ResultsLostError(str(error)) from None
