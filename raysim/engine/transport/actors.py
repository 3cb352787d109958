"""The Ray actors. This module does not import PyTorch, so the driver can start them before it has done so itself."""

import gc
import importlib
from typing import Any

import ray


def _hosts() -> Any:
    """Importing PyTorch makes a million objects that stay. Collecting among them would take a fifth of the time."""
    gc.disable()
    hosts = importlib.import_module("raysim.engine.transport.hosts")
    gc.freeze()
    gc.enable()
    return hosts


class WorkerActor:
    def __init__(self) -> None:
        self._host = _hosts().WorkerHost()

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def prepare(self, *arguments: Any) -> None:
        self._host.prepare(*arguments)

    @ray.method(num_returns=3, enable_task_events=False)
    def run(self, *arguments: Any) -> Any:
        return self._host.run(*arguments)

    def forget(self) -> None:
        self._host.forget()


class CoordinatorActor:
    def __init__(self) -> None:
        self._host = _hosts().CoordinatorHost()

    def start(self, *arguments: Any) -> Any:
        return self._host.start(*arguments)

    def advance(self, key: str) -> Any:
        return self._host.advance(key)

    def forget(self, key: str) -> None:
        self._host.forget(key)
