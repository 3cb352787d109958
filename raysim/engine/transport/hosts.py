"""What runs inside the actors. A host outlives runs, and builds a `Worker` or a `Coordinator` for each."""

import gc
import pickle
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from raysim.cluster.pickling import pickle_users_modules_by_value
from raysim.config.schema import ResourcesConfig
from raysim.core.environment import isolated, keep_freed_memory, release_freed_memory
from raysim.core.errors import ConfigError
from raysim.core.gpus import claim_gpu
from raysim.core.trees import nbytes, to_device
from raysim.data.clients.blocks import BlockReader
from raysim.engine.experiment import Experiment
from raysim.engine.faults import ResultsLostError
from raysim.engine.server.coordinator import Coordinator, RoundReport
from raysim.engine.server.evaluation import Indexes
from raysim.engine.transport.block_store import StoredBlocks
from raysim.engine.transport.ray_pool import RayPool
from raysim.engine.transport.retention import HeldValues
from raysim.engine.transport.serialization import Packed, pack, pack_compactly, unpack
from raysim.engine.transport.worker_monitor import WorkerHandles
from raysim.engine.work.partial_sums import PartialSum
from raysim.engine.work.pool import execute
from raysim.engine.work.worker import Worker
from raysim.runs.journal import Journal
from raysim.runs.ownership import Generation
from raysim.storage import usercode

# After a sum of this size, a worker that falls idle hands back its scratch memory, which the server's step then needs.
_LARGE_SUM_BYTES = 1 << 28
_IDLE_SECONDS = 0.3


@dataclass(frozen=True)
class PackedExperiment:
    """An experiment and the way to its data, packed for a process that may have none of the user's files."""

    experiment: Packed
    sources: tuple[usercode.ModuleSource, ...]
    search_path: list[str]
    store: ActorHandle
    worker_cache_bytes: int

    @classmethod
    def build(cls, experiment: Experiment, store: ActorHandle, worker_cache_bytes: int) -> "PackedExperiment":
        with pickle_users_modules_by_value(experiment.config.code().values()):
            packed = pack(experiment, is_read_only=True)
        return cls(packed, experiment.sources, list(sys.path), store, worker_cache_bytes)

    def load(self) -> Experiment:
        """Make the user's code importable in this process, and return the experiment."""
        sys.path += [folder for folder in self.search_path if folder not in sys.path]
        try:
            usercode.install_sources(self.sources)
            experiment: Experiment = unpack(self.experiment)
        except ImportError as error:
            raise ConfigError(f"the model, task or method cannot be loaded on the cluster: {error}.") from None
        return experiment


class PackedOutcome(NamedTuple):
    """A job's `Outcome` as its worker returns it. Ray stores each field as an object of its own."""

    answer: tuple[Packed | bytes, float] | None
    """The result, and the seconds that it took.

    None if the job did not run, because the worker lacks its experiment or a value that it was sent.
    """
    payload: Packed | bytes | None
    partial_sum: PartialSum | None


class WorkerHost:
    """Holds the `Worker` of one run at a time, and runs jobs on it."""

    def __init__(self) -> None:
        keep_freed_memory()
        self._run_key: str | None = None
        self._worker: Worker | None = None
        self._shared_key: str | None = None
        self._shared: Any = None
        self._held = HeldValues()
        self._idle_timer: threading.Timer | None = None

    def load_experiment(self, run_key: str, experiment_refs: list[ray.ObjectRef]) -> None:
        """Build the run's worker, unless it is here already.

        The one reference comes in a list, since Ray would fetch a bare one even when it is not needed.
        """
        if run_key == self._run_key:
            return
        self.unload_experiment()
        self._worker = _build_worker(ray.get(experiment_refs[0]))
        self._run_key = run_key
        release_freed_memory()

    def unload_experiment(self) -> None:
        had_worker = self._worker is not None
        self._run_key = None
        self._worker = None
        self._held = HeldValues()
        self._drop_shared()
        if had_worker:
            gc.collect()  # a worker's model refers to itself
            release_freed_memory()

    def run_job(
        self,
        header: bytes,
        packed_job: Packed | bytes,
        experiment_refs: list[ray.ObjectRef] | None,
        payload_refs: list[ray.ObjectRef] | None,
        *new_values: Packed | bytes,
    ) -> PackedOutcome:
        """Run one job of a run. `header` is a pickle of the run's key and of the keys of a `Delivery`.

        A worker that has restarted, or has served another run since, needs the experiment again. If `experiment_refs`
        is empty it returns no result, and the pool sends the job once more with the reference and the values.
        """
        run_key, keys, new_keys = pickle.loads(header)
        shared_key = keys[0]
        if run_key != self._run_key and not experiment_refs:
            return PackedOutcome(None, None, None)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self.load_experiment(run_key, experiment_refs or [])
        if not self._held.receive(keys, dict(zip(new_keys, new_values, strict=True))):
            return PackedOutcome(None, None, None)
        worker = self._worker
        assert worker is not None
        began = time.perf_counter()
        with isolated(worker.config.resources, worker.device):
            if shared_key != self._shared_key:
                self._drop_shared()  # frees the last round's model first
                self._shared = to_device(self._held.take_shared(shared_key), worker.device)
                self._shared_key = shared_key
            outcome = execute(unpack(packed_job), worker, self._shared, _fetch_payloads(payload_refs))
        if nbytes(outcome.partial_sum) > _LARGE_SUM_BYTES:
            self._idle_timer = threading.Timer(_IDLE_SECONDS, release_freed_memory)
            self._idle_timer.start()
        answer = (pack_compactly(outcome.result), time.perf_counter() - began)
        return PackedOutcome(answer, pack_compactly(outcome.payload_ref), outcome.partial_sum)

    def _drop_shared(self) -> None:
        self._shared_key = None
        self._shared = None


def _fetch_payloads(references: list[ray.ObjectRef] | None) -> list[Any]:
    """Fetch earlier jobs' payloads. As bare arguments, Ray would put all the small ones into one message."""
    try:
        return [unpack(packed) for packed in ray.get(references)] if references else []
    except RayError as error:
        raise ResultsLostError(str(error)) from None


def _build_worker(packed: PackedExperiment) -> Worker:
    experiment = packed.load()
    resources = experiment.config.resources
    if resources.device == "cuda":
        claim_gpu(float(resources.gpus_per_worker))
    blocks = BlockReader(StoredBlocks(packed.store), packed.worker_cache_bytes)
    return Worker(experiment, blocks)


class CoordinatorHost:
    """Holds a `Coordinator` for each run. There are several only for a trial that is the mean of several seeds."""

    def __init__(self) -> None:
        keep_freed_memory()
        self._runs: dict[str, tuple[ResourcesConfig, Coordinator]] = {}

    def start(
        self, packed: PackedExperiment, indexes: Indexes, handles: WorkerHandles, generation: Generation
    ) -> RoundReport:
        """Build a run's coordinator, and have it begin the run or resume it."""
        experiment = packed.load()
        resources = experiment.config.resources
        with isolated(resources):
            journal = Journal(generation)
            pool = RayPool(handles, experiment.config, journal.count_event)
            coordinator = Coordinator(experiment, indexes, pool, journal)
            self._runs[handles.run_key] = (resources, coordinator)
            del experiment  # frees its copy of the weights
            step = coordinator.start()
        release_freed_memory()
        return step

    def advance(self, run_key: str) -> RoundReport:
        """Run the next round of a run."""
        resources, coordinator = self._runs[run_key]
        with isolated(resources):
            step = coordinator.advance()
        if step.is_checkpoint or coordinator.model_bytes > _LARGE_SUM_BYTES:  # the workers' activations need the room
            release_freed_memory()
        return step

    def unload_run(self, run_key: str) -> None:
        self._runs.pop(run_key, None)
        gc.collect()  # its pool refers to itself, and holds actors and objects of Ray's
        release_freed_memory()
