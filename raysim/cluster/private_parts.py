"""The parts of Ray without a public setting that a private local cluster changes. Any release may rename one.

Those that only save time are optional. Without those that keep the cluster to this machine, none is started.
"""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from raysim.cluster import forking
from raysim.core.errors import ConfigError

_CONSTANTS = "ray._private.ray_constants"
_NODE = "ray._private.node.Node"
_SETUP_SCRIPT = f"{_CONSTANTS}.SETUP_WORKER_FILENAME"


def _do_nothing(*arguments: Any, **options: Any) -> None:
    pass


# This process read the variable of that meaning when it imported Ray, perhaps long ago.
_BINDING_TO_LOOPBACK = {f"{_CONSTANTS}.ENABLE_RAY_CLUSTER": False}
# The dashboard's head would ask cloud metadata addresses where it runs, whatever the usage setting.
_CONTACTING_NOTHING = {f"{_NODE}.start_api_server": _do_nothing}
_SAVING_TIME = {
    f"{_NODE}.start_monitor": _do_nothing,  # the autoscaler
    # The dashboard's agent cannot be left out, but does little where it takes Ray for a minimal install.
    "ray._private.utils.get_dashboard_dependency_error": ImportError,
    # Under `uv run`, Ray would upload the working folder and build its environment anew, for workers on this machine.
    f"{_CONSTANTS}.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
}


@contextmanager
def binding_to_loopback() -> Iterator[None]:
    """Keep Ray to the loopback address in this block, which must last as long as the cluster."""
    _refuse_if_missing([*_BINDING_TO_LOOPBACK, *_CONTACTING_NOTHING])
    with _replacing(_BINDING_TO_LOOPBACK):
        yield


@contextmanager
def starting_privately(forks_workers: bool) -> Iterator[None]:
    """Have a Ray that starts in this block leave out the services that a private cluster has no use for."""
    forked = {_SETUP_SCRIPT: forking.__file__} if forks_workers else {}
    with _replacing(_CONTACTING_NOTHING | _SAVING_TIME | forked):
        yield


def find_setup_script() -> str | None:
    """Return the file with which Ray sets up a worker, or None if that cannot be replaced by `forking.py`."""
    if not _exists(_SETUP_SCRIPT):
        return None
    script = Path(pkgutil.resolve_name(_CONSTANTS).__file__).parent / "workers" / pkgutil.resolve_name(_SETUP_SCRIPT)
    return str(script) if script.is_file() else None


def count_cores() -> int:
    """Return the cores that Ray would count, which in a container are those of its limit."""
    counter = "ray._private.utils.get_num_cpus"
    if _exists(counter):
        return int(pkgutil.resolve_name(counter)(override_docker_cpu_warning=True))
    return os.cpu_count() or 1


def _refuse_if_missing(names: list[str]) -> None:
    for name in names:
        if not _exists(name):
            raise ConfigError(
                f"Ray {version('ray')} has no {name}, without which raysim cannot keep a local cluster to this "
                "machine. Install the Ray of tested-versions.txt, set resources.workers=0, or start Ray yourself "
                "and give its --address."
            )


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@contextmanager
def _replacing(values: dict[str, Any]) -> Iterator[None]:
    """Give each dotted name that exists a value, for this block."""
    with ExitStack() as stack:
        for name in filter(_exists, values):
            owner_name, _, attribute = name.rpartition(".")
            owner = pkgutil.resolve_name(owner_name)
            stack.callback(setattr, owner, attribute, getattr(owner, attribute))
            setattr(owner, attribute, values[name])
        yield
