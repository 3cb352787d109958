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
from raysim.core.signals import preserve_sigterm_handler

log = logging.getLogger("raysim")

CONNECT_SECONDS = 5
MESSAGE_BYTES_VARIABLE = "RAY_max_direct_call_object_size"
"""Sets the size up to which Ray sends a value inside a call's message."""
_LARGEST_PORT = 65_535
# A socket's path has at most 107 bytes, and the fork server's lies in a new folder in the temporary one.
_TEMPORARY_PATH_LIMIT = 80

# Nothing reads a private cluster's metrics and events.
_NO_MONITORING = dict.fromkeys(
    ("RAY_enable_metrics_collection", "RAY_task_events_report_interval_ms", "RAY_event_stats"), "0"
)
_PRIVATE_CLUSTER_VARIABLES = _NO_MONITORING | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # A small model travels inside a call's message, at a third of the cost of an object in the store.
    MESSAGE_BYTES_VARIABLE: str(1 << 20),
    # Ray would free objects once a second. Until then, a large model's sums would go into memory that is touched anew.
    "RAY_free_objects_period_milliseconds": "0",
}
_WORKER_MODULES = ("ray._private.workers.default_worker", "raysim.engine.transport.hosts")


@contextmanager
def connect_to_ray(address: str | None, min_cpus: int = 0, imports: Sequence[str] = ()) -> Iterator[None]:
    """Use the Ray that is connected, the one at `address`, or a new local one. Only that last is shut down.

    A new one has at least `min_cpus` logical cores, and its workers share one import of each module in `imports`.
    """
    address = _choose_address(address)
    if _is_connected():
        if address not in ("local", "auto", os.environ.get("RAY_ADDRESS")):
            log.warning("Ray is already connected, so the address %s is not used.", mask_secrets(address))
        yield
        return
    if address not in ("local", "auto"):
        _check_head_answers(address)
    with ExitStack() as stack:
        fork_socket = None
        if address == "local" and _can_fork_workers():
            with set_environment(_PRIVATE_CLUSTER_VARIABLES):
                fork_socket = stack.enter_context(forking.start_fork_server([*_WORKER_MODULES, *imports]))
        import ray  # only now, so that a wrong address is refused at once
        from ray._private import ray_constants

        was_cluster_enabled = ray_constants.ENABLE_RAY_CLUSTER
        try:
            if address == "local":
                # This process read the variable of that meaning when it imported Ray, perhaps long ago.
                ray_constants.ENABLE_RAY_CLUSTER = False
                _start_private_cluster(min_cpus, fork_socket)
            else:
                join(address)
            yield
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = was_cluster_enabled


def _can_fork_workers() -> bool:
    """Return whether workers can be forked here. On macOS, system libraries do not survive a fork."""
    return sys.platform == "linux" and len(os.fsencode(tempfile.gettempdir())) < _TEMPORARY_PATH_LIMIT


def starts_own_cluster(address: str | None) -> bool:
    """Return whether `connect_to_ray` would start a private Ray for this address."""
    return _choose_address(address) == "local" and not _is_connected()


def _choose_address(address: str | None) -> str:
    return address or os.environ.get("RAY_ADDRESS") or "local"


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _start_private_cluster(min_cpus: int, fork_socket: str | None) -> None:
    """Start a Ray that only this machine can reach. Its workers come from the fork server, if there is one."""
    import ray
    from ray._private.utils import get_num_cpus

    cores = get_num_cpus(override_docker_cpu_warning=True)
    if min_cpus > cores:
        log.warning("The workers ask for %d cores and will share this machine's %d.", min_cpus, cores)
    with (
        set_environment(_PRIVATE_CLUSTER_VARIABLES),
        preserve_sigterm_handler(),
        _omit_unused_services(),
        _use_fork_server(fork_socket) if fork_socket else nullcontext(),
        ThreadPoolExecutor(1) as background,
    ):
        background.submit(importlib.import_module, "torch")  # since `ray.init` mostly waits
        ray.init("local", num_cpus=max(int(cores), min_cpus), include_dashboard=False, logging_level=logging.ERROR)


@contextmanager
def _use_fork_server(fork_socket: str) -> Iterator[None]:
    """Have a Ray that starts in this block run `forking.py` in place of its script that sets up a worker."""
    with (
        set_environment({forking.SOCKET_VARIABLE: fork_socket}),
        mock.patch("ray._private.ray_constants.SETUP_WORKER_FILENAME", forking.__file__),
    ):
        yield


@contextmanager
def _omit_unused_services() -> Iterator[None]:
    """Keep Ray from starting the autoscaler and the dashboard. A private cluster needs neither, and Ray has no setting.

    The dashboard's head would ask cloud metadata addresses where it runs, whatever the usage setting. Its agent
    cannot be left out, but does little where it takes Ray for a minimal install.
    """
    with (
        mock.patch.multiple("ray._private.node.Node", start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT),
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        yield


def join(address: str) -> None:
    """Connect this process to a running cluster."""
    import ray

    try:
        with preserve_sigterm_handler():
            ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise ConfigError(f"--address: cannot join Ray at {address}: {error}") from None


def _check_head_answers(address: str) -> None:
    """Refuse an address at which no Ray head can be, which Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdecimal() or int(port) > _LARGEST_PORT:
        raise ConfigError(
            f"--address: {address} is not the address of a Ray head. Give HOST:PORT (the port is usually 6379) "
            "or auto, from a node of the cluster. From elsewhere, use `raysim submit` with the dashboard's URL."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--address: nothing answers at {address}: {error}.") from None


@contextmanager
def set_environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for this block, and restore them afterwards."""
    saved = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
