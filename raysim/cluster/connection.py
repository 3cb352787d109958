"""Starting a private local Ray, or joining one."""

import importlib
import logging
import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from raysim.cluster import forking, private_parts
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

        if address == "local":
            stack.enter_context(private_parts.binding_to_loopback())
        stack.callback(ray.shutdown)
        if address == "local":
            _start_private_cluster(min_cpus, fork_socket)
        else:
            join(address)
        yield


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

    cores = private_parts.count_cores()
    if min_cpus > cores:
        log.warning("The workers ask for %d cores and will share this machine's %d.", min_cpus, cores)
    variables = dict(_PRIVATE_CLUSTER_VARIABLES)
    setup_script = private_parts.find_setup_script()
    if fork_socket and setup_script:
        variables |= {forking.SOCKET_VARIABLE: fork_socket, forking.SCRIPT_VARIABLE: setup_script}
    with (
        set_environment(variables),
        preserve_sigterm_handler(),
        private_parts.starting_privately(forks_workers=forking.SOCKET_VARIABLE in variables),
        ThreadPoolExecutor(1) as background,
    ):
        background.submit(importlib.import_module, "torch")  # since `ray.init` mostly waits
        ray.init("local", num_cpus=max(cores, min_cpus), include_dashboard=False, logging_level=logging.ERROR)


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
