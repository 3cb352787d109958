"""Starting a private local Ray, or joining one."""

import importlib
import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

from raysim.cluster import forking
from raysim.core.addresses import mask_secrets
from raysim.core.errors import ConfigError
from raysim.core.signals import keeping_sigterm

log = logging.getLogger("raysim")

CONNECT_SECONDS = 5

# Nothing reads a private cluster's metrics and events.
_UNWATCHED = dict.fromkeys(
    ("RAY_enable_metrics_collection", "RAY_task_events_report_interval_ms", "RAY_event_stats"), "0"
)
_LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"} | _UNWATCHED
_WORKERS_IMPORT = ("ray._private.workers.default_worker", "raysim.engine.transport.hosts")


@contextmanager
def connected(address: str | None, min_cpus: int = 0, imports: Sequence[str] = ()) -> Iterator[None]:
    """Use the Ray that is connected, the one at `address`, or a new local one. Only that last is shut down.

    A new one's workers share `imports`.
    """
    address = _chosen(address)
    if _is_connected():
        if address not in ("local", "auto", os.environ.get("RAY_ADDRESS")):
            log.warning("Ray is already connected, so the address %s is not used.", mask_secrets(address))
        yield
        return
    if address not in ("local", "auto"):
        _check_head(address)
    with _forking(address == "local", imports) as variables:
        import ray  # only now, so that a wrong address is refused at once
        from ray._private import ray_constants

        was_open = ray_constants.ENABLE_RAY_CLUSTER
        try:
            if address == "local":
                # This process read the variable of that meaning when it imported Ray, perhaps long ago.
                ray_constants.ENABLE_RAY_CLUSTER = False
                _start_local(min_cpus, variables)
            else:
                join(address)
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = was_open


@contextmanager
def _forking(is_private: bool, imports: Sequence[str]) -> Iterator[dict[str, str]]:
    """Yields the variables that lead workers to the fork server. On macOS, system libraries do not survive a fork."""
    with ExitStack() as stack:
        variables = {}
        # A socket's path has at most 107 bytes.
        if is_private and sys.platform == "linux" and len(os.fsencode(tempfile.gettempdir())) < 80:
            with environment(_LOCAL_ONLY):
                variables[forking.SOCKET_VARIABLE] = stack.enter_context(
                    forking.fork_server([*_WORKERS_IMPORT, *imports])
                )
        yield variables


def starts_own_cluster(address: str | None) -> bool:
    return _chosen(address) == "local" and not _is_connected()


def _chosen(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _start_local(min_cpus: int, variables: dict[str, str]) -> None:
    import ray
    from ray._private.utils import get_num_cpus

    cores = get_num_cpus(override_docker_cpu_warning=True)
    if min_cpus > cores:
        log.warning("The workers ask for %d cores and will share this machine's %d.", min_cpus, cores)
    forked = mock.patch("ray._private.ray_constants.SETUP_WORKER_FILENAME", forking.__file__)
    with (
        environment(_LOCAL_ONLY | variables),
        keeping_sigterm(),
        _without_services(),
        forked if variables else nullcontext(),
        ThreadPoolExecutor(1) as meanwhile,
    ):
        meanwhile.submit(importlib.import_module, "torch")  # since `ray.init` mostly waits
        ray.init("local", num_cpus=max(int(cores), min_cpus), include_dashboard=False, logging_level=logging.ERROR)


@contextmanager
def _without_services() -> Iterator[None]:
    """Ray has no setting to leave out what a private cluster has no use for: the autoscaler and the dashboard.

    The dashboard's head would ask cloud metadata addresses where it runs, whatever the usage setting. Its agent
    cannot be left out, but does little where it takes Ray for a minimal install.
    """
    with (
        mock.patch.multiple("ray._private.node.Node", start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def join(address: str) -> None:
    import ray

    try:
        with keeping_sigterm():
            ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(f"--address: cannot join Ray at {address}: {error}") from None


def _check_head(address: str) -> None:
    """Ray itself keeps trying a wrong address for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > 65_535:
        raise ConfigError(
            f"--address: {address} is not the address of a Ray head. Give HOST:PORT (the port is usually 6379) "
            "or auto, from a node of the cluster. From elsewhere, use `raysim submit` with the dashboard's URL."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--address: nothing answers at {address}: {error}.") from None


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
