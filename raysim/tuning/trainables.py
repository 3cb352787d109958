"""raysim as Ray Tune trainables: the one behind searches and studies, and one for a user's own `Tuner`."""

import contextlib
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

from raysim.cluster import plan
from raysim.cluster.nodes import capacity, own_node_resource
from raysim.cluster.pickling import carrying_modules_of
from raysim.config.layers import ConfigLike, Overrides, as_layer, layers_of, parse_overrides
from raysim.config.loading import merge
from raysim.config.schema import Config
from raysim.core.environment import keep_freed_memory
from raysim.core.notices import silenced
from raysim.engine.transport.backend import Backend, TrialBackend
from raysim.engine.transport.ray_backend import RayBackend, SharedDataBackend
from raysim.engine.transport.wire import Packed, pack, unpack
from raysim.tuning.execution import Follower, carry_out
from raysim.tuning.work import Assignment, News


@dataclass(frozen=True)
class Placement:
    """All that a trial needs, taken at once, so that trials never wait on each other's halves."""

    shape: plan.WorkerShape
    workers: int
    """0 where the trial's own process trains."""
    home: str | None
    """Pins the trial's process to the driver's node, whose disk it uses."""

    @classmethod
    def of(cls, config: Config) -> "Placement":
        """With one worker on one machine, a second process would only pass messages."""
        count, cluster = max(1, config.resources.min_workers), capacity()
        is_alone = len(cluster.fixed) == 1 and not cluster.can_grow
        shape = plan.WorkerShape.of(config.resources)
        return cls(shape, 0 if count == 1 and is_alone else count, None if is_alone else own_node_resource())

    def request(self) -> tune.PlacementGroupFactory:
        worker = {"CPU": float(self.shape.cpus), "GPU": self.shape.gpus}
        coordinator = {self.home: 0.001} if self.home else {}
        return tune.PlacementGroupFactory([coordinator, *[worker] * self.workers] if self.workers else [worker])


@dataclass(frozen=True)
class Order:
    """An assignment as Tune carries it."""

    assignment: Packed
    placement: Placement
    store_name: str
    folder: str
    search_path: list[str]
    credentials: ray.ObjectRef
    """By reference, because Tune writes an order to disk."""

    @classmethod
    def of(cls, assignment: Assignment, store_name: str, credentials: ray.ObjectRef) -> "Order":
        with silenced():
            configs = [plan.fitted_to(config, capacity()) for config, _ in assignment.runs]
        placement = Placement.of(configs[0])
        runs = [
            (config.filled("resources", workers=placement.workers), path)
            for config, (_, path) in zip(configs, assignment.runs, strict=True)
        ]
        with carrying_modules_of(configs[0].code().values()):
            packed = pack(replace(assignment, runs=runs))
        return cls(packed, placement, store_name, str(Path.cwd()), list(sys.path), credentials)


class TrialCoordinator(tune.Trainable):
    """Tune hands one process trial after trial, and its workers stay warm in between."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        order: Order = config["order"]
        return order.placement.request()

    def setup(self, config: dict[str, Any]) -> None:
        logging.getLogger("raysim").setLevel(logging.ERROR)  # the driver has given the notices once
        keep_freed_memory()
        order: Order = config["order"]
        os.chdir(order.folder)
        os.environ.update(ray.get(order.credentials))
        sys.path += [folder for folder in order.search_path if folder not in sys.path]
        store = ray.get_actor(order.store_name)
        self._backend: Backend = RayBackend(store) if order.placement.workers else SharedDataBackend(store)
        self._news = carry_out(unpack(order.assignment), self._backend)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._news.close()
        self._news = carry_out(unpack(new_config["order"].assignment), self._backend)
        return True

    def step(self) -> dict[str, Any]:
        news: News = next(self._news)
        return {"news": news, "done": news.status != "running"}

    def cleanup(self) -> None:
        self._news.close()
        if isinstance(self._backend, RayBackend):
            self._backend.close()
        # Ray signals the process soon after, and its handler's SystemExit is printed if it lands in a finaliser.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def trainable(base: ConfigLike, overrides: Overrides = None) -> type[tune.Trainable]:
    """A trainable for your own ``Tuner``. Its parameters are config keys, dotted or nested.

    It reports each evaluated round's metrics, and keeps its run in the trial's folder. Ray must be connected.
    """
    here = Path.cwd()
    layers = [*layers_of(base, here), as_layer(parse_overrides(overrides), here)]
    merge(layers)

    def config_of(parameters: Mapping[str, Any]) -> Config:
        return plan.fitted_to(merge([*layers, as_layer(parameters, here)]), capacity())

    class Raysim(tune.Trainable):
        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
            return Placement.of(config_of(config)).request()

        def setup(self, config: dict[str, Any]) -> None:
            self._rows = _evaluated_rows(config_of(config), Path(self.logdir, f"run-{uuid.uuid4().hex[:6]}"))

        def reset_config(self, new_config: dict[str, Any]) -> bool:
            self.cleanup()
            self.setup(new_config)
            return True

        def step(self) -> dict[str, Any]:
            return next(self._rows)

        def cleanup(self) -> None:
            self._rows.close()

    return Raysim


def _evaluated_rows(config: Config, path: Path) -> Generator[dict[str, Any], None, None]:
    workers = Placement.of(config).workers
    with contextlib.ExitStack() as stack:
        backend: Backend = stack.enter_context(contextlib.closing(RayBackend())) if workers else TrialBackend()
        run = stack.enter_context(
            contextlib.closing(Follower(config.filled("resources", workers=workers), path, backend))
        )
        for number in range(1, config.rounds):
            row = run.row(number)
            if run.ends_by(number):
                break
            if "evaluation_seconds" in row:
                yield dict(row)
        last = run.row(config.rounds)
        run.finish()
    yield last | {"done": True}
