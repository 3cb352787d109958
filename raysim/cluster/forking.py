"""A private cluster's workers are forked from one process that has imported Ray and PyTorch for them all.

Each would otherwise spend seconds on those imports, and hold its own copy of them. Ray runs this file in place of its
script that sets up a worker. That process is the proxy: it asks the fork server for a worker, and lives as long as the
worker does, so that Ray has a child to watch and to kill. It imports nothing but the standard library.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

SOCKET_VARIABLE = "RAYSIM_FORK_SERVER"
SCRIPT_VARIABLE = "RAYSIM_SETUP_SCRIPT"
"""Names Ray's own script, which starts a worker that cannot be forked."""
_STANDARD_STREAMS = (0, 1, 2)
# Ray writes a worker's title over the command line, which must have room for it.
_ROOM_FOR_TITLE = " " * 100
_SERVER_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from raysim.cluster.forking import serve; serve()"


@contextmanager
def start_fork_server(modules: Sequence[str]) -> Iterator[str]:
    """Start a server that imports these modules, and yield its socket's path. It ends with this block or process."""
    with tempfile.TemporaryDirectory(prefix="raysim") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"{folder}/socket"
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        package_parent = str(Path(__file__).parents[2])
        program = _SERVER_PROGRAM + _ROOM_FOR_TITLE
        server = subprocess.Popen(
            [sys.executable, "-P", "-c", program, package_parent, str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env={"OMP_NUM_THREADS": "1"} | dict(os.environ),  # as Ray sets it for a worker, before its imports
            start_new_session=True,  # Ctrl-C is for the driver
        )
        listener.close()  # so that a proxy is refused, and does not wait, should the server die
        with server:
            try:
                yield address
            finally:
                server.kill()


def serve() -> None:
    """Be the fork server: import the modules on the command line, and then fork a worker for each proxy."""
    _, _, listener_descriptor, *modules = sys.argv
    listener = socket.socket(fileno=int(listener_descriptor))
    gc.disable()
    for module in modules:
        with suppress(ImportError):  # a worker imports what it needs anyway
            importlib.import_module(module)
    with suppress(AttributeError):
        sys.modules["ray"]._raylet.setproctitle("raysim::ForkServer")
    gc.freeze()  # a collection would write to every object, and so copy its page
    gc.set_threshold(20_000)  # as in raysim's other processes; a small client's round makes hundreds of objects
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # workers that end then leave no zombies
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        if sys.stdin in readable:  # the driver has ended
            return
        proxy, _ = listener.accept()
        with proxy:
            is_child = os.fork() == 0
            if is_child:
                listener.close()
                _become_worker(proxy)


def _become_worker(proxy: socket.socket) -> None:
    """Take over a proxy's streams, arguments, environment and folder, and run Ray's worker. It never returns."""
    import fcntl  # which Windows lacks

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(proxy, 1, len(_STANDARD_STREAMS))
    for descriptor, stream in zip(descriptors, _STANDARD_STREAMS, strict=True):
        os.dup2(descriptor, stream)
        os.close(descriptor)
    launch = json.loads(proxy.makefile().readline())
    sys.argv = launch["arguments"]
    os.environ.clear()
    os.environ.update(launch["environment"])
    os.chdir(launch["folder"])
    # Otherwise all forks would draw the same numbers.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    proxy.sendall(b"!")
    # If Ray kills the proxy, SIGIO ends this process too.
    fcntl.fcntl(proxy, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(proxy, fcntl.F_SETFL, os.O_ASYNC)
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


def _run_as_proxy(arguments: list[str]) -> bool:
    """Ask the fork server for a worker, and wait until that worker ends. Return False if none was forked."""
    with socket.socket(socket.AF_UNIX) as server:
        try:
            server.connect(os.environ[SOCKET_VARIABLE])
            socket.send_fds(server, [b"!"], _STANDARD_STREAMS)
            launch = {"arguments": arguments, "environment": dict(os.environ), "folder": str(Path.cwd())}
            server.sendall(json.dumps(launch).encode() + b"\n")
            return bool(server.makefile("rb").read())
        except OSError:
            return False


def _set_up_worker() -> None:
    """Get a forked worker if this one can be forked, or else hand over to Ray's own script."""
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--language=")]
    # An environment of the user's own may name another Python, or other packages.
    has_runtime_environment = any(argument.startswith("--serialized-runtime-env") for argument in arguments)
    can_fork = arguments[0].endswith(".py") and not has_runtime_environment
    if can_fork and _run_as_proxy(arguments):
        return
    os.execv(sys.executable, [sys.executable, "-P", os.environ[SCRIPT_VARIABLE], *sys.argv[1:]])


if __name__ == "__main__":
    _set_up_worker()
