"""The interface through which the coordinator has jobs run, and the pool that runs them in the calling process."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from raysim.config.schema import Config
from raysim.core.environment import find_out_of_memory_error, find_unrepeatable_operation
from raysim.core.errors import ConfigError
from raysim.core.trees import to_device
from raysim.core.weights import Weights
from raysim.engine.work.memory import out_of_memory
from raysim.engine.work.partial_sums import PartialSum, add_in_order
from raysim.engine.work.worker import Worker

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Outcome(Generic[Result]):
    """What a job returns. Only `result` travels to the coordinator, which gets references to the rest."""

    result: Result
    payload_ref: Any = None
    """Bulky values, such as uploads, for `WorkerPool.open` or for another job."""
    partial_sum: Any = None
    """Model-sized sums, for `WorkerPool.add` or `WorkerPool.open_sum`."""


class WorkerJob(Protocol[Result]):
    """Work for a worker. It is a pure function of its fields and its arguments, so it is always safe to run again."""

    def run(self, worker: Worker, shared: Any, payloads: Sequence[Any]) -> Outcome[Result]:
        """Do the work. `shared` is the same for all jobs of one `map`, and `payloads` are earlier jobs'."""
        ...

    @property
    def size(self) -> int:
        """A count, such as of examples, that the job's time is roughly in proportion to."""
        ...

    def memory_setting(self, config: Config) -> str:
        """Return the key to lower when the job runs out of memory."""
        ...


class WorkerPool(Protocol):
    """A run's workers."""

    runs_ahead: bool
    """Whether its jobs run while the caller goes on."""

    def map(
        self, jobs: Iterable[WorkerJob[Result]], count: int, shared: Any = None, payload_refs: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        """Yield the outcomes of the `count` jobs, in their order. Jobs are taken as workers come free."""
        ...

    def start_early(self, job: WorkerJob[Result], shared: Any) -> WorkerJob[Result] | None:
        """Start a job if a worker has room for it, and return what a later `map` takes in its place."""
        ...

    def retain(self, versions: Sequence[Weights]) -> None:
        """Name the weights that later rounds will send again, with the likeliest first. This only saves copies."""
        ...

    def open(self, payload_ref: Any) -> Any:
        """Fetch a job's payload."""
        ...

    def add(self, partial_sums: Sequence[Any]) -> Any:
        """Have these partial sums added, and return a reference to the total, which is itself a partial sum."""
        ...

    def open_sum(self, partial_sum: Any) -> PartialSum:
        """Fetch a partial sum."""
        ...


def execute(job: WorkerJob[Result], worker: Worker, shared: Any, payloads: Sequence[Any]) -> Outcome[Result]:
    """Run a job, whose `shared` is on the worker's device already, and return its outcome on the CPU."""
    try:
        outcome = job.run(worker, shared, to_device(list(payloads), worker.device))
        on_cpu: Outcome[Result] = to_device(outcome, "cpu")
    except Exception as error:
        cause = find_out_of_memory_error(error)
        if cause:
            raise out_of_memory(str(job), job.memory_setting(worker.config), worker.config, cause) from None
        if operation := find_unrepeatable_operation(error):
            raise ConfigError(
                f"resources.deterministic: PyTorch has no repeatable kernel for {operation}. Use another layer, or set "
                "resources.deterministic=false and accept that two runs differ in their last digits."
            ) from None
        raise
    return on_cpu


class LocalPool:
    """The pool of `resources.workers: 0`. Its references are the values themselves."""

    runs_ahead = False

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def map(
        self, jobs: Iterable[WorkerJob[Result]], count: int, shared: Any = None, payload_refs: Sequence[Any] = ()
    ) -> Iterator[Outcome[Result]]:
        shared = to_device(shared, self._worker.device)
        for job in jobs:
            yield execute(job, self._worker, shared, payload_refs)

    def start_early(self, job: WorkerJob[Result], shared: Any) -> None:
        return None

    def retain(self, versions: Sequence[Weights]) -> None:
        pass

    def open(self, payload_ref: Any) -> Any:
        return payload_ref

    def add(self, partial_sums: Sequence[PartialSum]) -> PartialSum:
        return add_in_order(*partial_sums)

    def open_sum(self, partial_sum: PartialSum) -> PartialSum:
        return partial_sum
