"""raysim as Ray Tune trainables: the one behind searches and studies, and one for a user's own `Tuner`."""

import contextlib
import gc
import logging
import os
import signal
import sys
import uuid
from collections.abc import Generator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray import tune

from raysim.cluster import worker_sizing
from raysim.cluster.nodes import get_capacity, get_own_node_resource
from raysim.cluster.pickling import pickle_users_modules_by_value
from raysim.config.layers import ConfigLike, Overrides, make_layer, parse_overrides, read_layers
from raysim.config.loading import load_layers
from raysim.config.overriding import override
from raysim.config.schema import Config
from raysim.core.environment import keep_freed_memory
from raysim.core.notices import silence_notices
from raysim.core.outages import set_patient
from raysim.data.readers.hub import keep_to_downloads
from raysim.engine.transport.backend import Backend, TrialBackend
from raysim.engine.transport.ray_backend import RayBackend, SharedDataBackend
from raysim.engine.transport.serialization import Packed, StoredDatasets, pack, unpack
from raysim.tuning.data_cache import DataCache
from raysim.tuning.execution import SteppedRun, execute_assignment
from raysim.tuning.work import AssignedRun, WorkAssignment

_NODE_PIN_SHARE = 0.001
"""Asking for so little of a node's own resource pins a process to that node, and leaves room for others."""


@dataclass(frozen=True)
class TrialResources:
    """All that a trial needs. It is reserved at once, so that no two trials each wait for what the other holds."""

    shape: worker_sizing.WorkerShape
    workers: int
    """The number of worker processes. It is 0 where the trial's own process trains."""
    driver_node: str | None
    """The Ray resource that pins the trial's process to the driver's node, whose disk it uses."""

    @classmethod
    def for_config(cls, config: Config) -> "TrialResources":
        shape = worker_sizing.WorkerShape.of(config.resources)
        workers = max(1, config.resources.min_workers)
        cluster = get_capacity()
        if len(cluster.fixed) != 1 or cluster.can_grow:
            return cls(shape, workers, get_own_node_resource())
        # With one worker on one machine, a second process would only pass messages.
        return cls(shape, 0 if workers == 1 else workers, None)

    def make_placement_group(self) -> tune.PlacementGroupFactory:
        """Return the request for Tune, whose first bundle is that of the trial's own process."""
        worker = {"CPU": float(self.shape.cpus), "GPU": self.shape.gpus}
        if not self.workers:
            return tune.PlacementGroupFactory([worker])
        coordinator = {self.driver_node: _NODE_PIN_SHARE} if self.driver_node else {}
        return tune.PlacementGroupFactory([coordinator, *[worker] * self.workers])


@dataclass(frozen=True)
class PackedAssignment:
    """An assignment as Tune carries it, with all that another process needs to train it."""

    assignment: Packed
    resources: TrialResources
    store_name: str
    """The name of the actor that holds the data for all trials."""
    working_directory: str
    python_path: list[str]
    credentials: ray.ObjectRef
    """The buckets' credentials. They go by reference, because Tune writes a trial's config to disk."""

    @classmethod
    def pack(
        cls, assignment: WorkAssignment, store_name: str, credentials: ray.ObjectRef, stored_datasets: StoredDatasets
    ) -> "PackedAssignment":
        with silence_notices():
            configs = [worker_sizing.fit_to_cluster(run.config, get_capacity()) for run in assignment.runs]
        resources = TrialResources.for_config(configs[0])
        runs = [
            AssignedRun(override(config, {"resources.workers": resources.workers}), run.path)
            for config, run in zip(configs, assignment.runs, strict=True)
        ]
        with pickle_users_modules_by_value(configs[0].code().values()):
            packed = pack(replace(assignment, runs=runs), stored_datasets)
        return cls(packed, resources, store_name, str(Path.cwd()), list(sys.path), credentials)


class TrialCoordinator(tune.Trainable):
    """The process of a trial. Tune hands it one assignment after another, and its workers stay warm in between."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        packed: PackedAssignment = config["assignment"]
        return packed.resources.make_placement_group()

    def setup(self, config: dict[str, Any]) -> None:
        logging.getLogger("raysim").setLevel(logging.ERROR)  # the driver has given the notices once
        keep_freed_memory()
        set_patient(True)  # the driver has reached any bucket already
        keep_to_downloads()
        packed: PackedAssignment = config["assignment"]
        os.chdir(packed.working_directory)
        os.environ.update(ray.get(packed.credentials))
        sys.path += [folder for folder in packed.python_path if folder not in sys.path]
        store = ray.get_actor(packed.store_name)
        self._backend: Backend = RayBackend(store) if packed.resources.workers else SharedDataBackend(store)
        self._data_cache = DataCache()
        gc.freeze()  # what the imports have made stays, and each full collection would go through it
        self._work_reports = execute_assignment(unpack(packed.assignment), self._backend, self._data_cache)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._work_reports.close()
        self._free_last_models()
        packed: PackedAssignment = new_config["assignment"]
        self._work_reports = execute_assignment(unpack(packed.assignment), self._backend, self._data_cache)
        return True

    def step(self) -> dict[str, Any]:
        report = next(self._work_reports)
        return {"report": report, "done": report.status != "running"}

    def cleanup(self) -> None:
        self._work_reports.close()
        if isinstance(self._backend, RayBackend):
            self._backend.close()
        # Ray signals the process soon after, and its handler's SystemExit is printed if it lands in a finaliser.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _free_last_models(self) -> None:
        """A worker's model refers to itself, and Python's collector does not see how much memory waits for it."""
        if not isinstance(self._backend, RayBackend):
            gc.collect()


def trainable(base: ConfigLike, overrides: Overrides = None) -> type[tune.Trainable]:
    """Return a trainable for your own ``Tuner``. Its parameters are config keys, dotted or nested.

    It reports each evaluated round's metrics, and keeps its run in the trial's folder. Ray must be connected.
    """
    folder = Path.cwd()
    layers = [*read_layers(base, folder), make_layer(parse_overrides(overrides), folder)]
    load_layers(layers)  # so that a mistake in the base shows now, and not in each trial

    def build_config(parameters: Mapping[str, Any]) -> Config:
        return worker_sizing.fit_to_cluster(load_layers([*layers, make_layer(parameters, folder)]), get_capacity())

    class Raysim(tune.Trainable):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            return TrialResources.for_config(build_config(config)).make_placement_group()

        def setup(self, config: dict[str, Any]) -> None:
            self._rows = _yield_evaluated_rows(build_config(config), Path(self.logdir, f"run-{uuid.uuid4().hex[:6]}"))

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.cleanup()
            self.setup(new_config)
            return True

        def step(self) -> dict[str, Any]:
            return next(self._rows)

        def cleanup(self) -> None:
            self._rows.close()

    return Raysim


def _yield_evaluated_rows(config: Config, path: Path) -> Generator[dict[str, Any], None, None]:
    """Train a run, and yield the metrics of each evaluated round. The last of them tells Tune that it is done."""
    workers = TrialResources.for_config(config).workers
    config = override(config, {"resources.workers": workers})
    with contextlib.ExitStack() as stack:
        backend: Backend = stack.enter_context(contextlib.closing(RayBackend())) if workers else TrialBackend()
        run = stack.enter_context(contextlib.closing(SteppedRun(config, path, backend, DataCache())))
        for number in range(1, config.rounds):
            row = run.advance_to(number)
            if run.ends_by(number):
                break
            if "evaluation_seconds" in row:
                yield dict(row)
        last_row = run.advance_to(config.rounds)
        run.finish()
    yield last_row | {"done": True}
