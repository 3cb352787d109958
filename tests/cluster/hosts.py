"""A head and workers as hosts of their own, joined by a bridge with no route out.

Each is a set of Linux namespaces, with its own network, processes, home, cache and scratch disk. They share only the
installed packages. The bridge lies in a further one, from which jobs are submitted.
"""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import wait_until

BIN = Path(sys.executable).parent
HEAD = "10.77.0.10"
_NAMESPACES = ["--net", "--mount", "--pid", "--uts"]


class Host:
    def __init__(self, name, private_folders, variables):
        self.name = name
        self._variables = variables
        command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c", "sleep 1d & wait"]
        self._process = psutil.Popen(command)
        wait_until(lambda: len(self._process.children(recursive=True)) == 2, seconds=10)
        self.pid = self._process.children()[0].pid
        self.run("hostname", name)
        self.run("ip", "link", "set", "lo", "up")
        for folder in private_folders:
            self.run("mount", "-t", "tmpfs", "tmpfs", folder)

    def run(self, *command):
        """Returns what the command prints. What it leaves running ends with the host."""
        entering = ["nsenter", f"--target={self.pid}", *_NAMESPACES]
        with tempfile.TemporaryFile("w+") as output:  # a daemon would hold a pipe open
            options = {"env": self._variables, "stdout": output, "stderr": output, "timeout": 600}
            status = subprocess.run([*entering, *map(str, command)], **options).returncode
            output.seek(0)
            printed = output.read()
        assert status == 0, printed
        return printed

    def see(self, path):
        """Returns where the tests find a path of this host."""
        return Path(f"/proc/{self.pid}/root{path}")

    def end(self):
        self._process.kill()
        self._process.wait()


class Hosts:
    url = f"http://{HEAD}:8265"

    def __init__(self, stack, workers, hidden_folder):
        self.disk = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="h")))  # short, for Ray's sockets
        variables = {"PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": str(self.disk), "TMPDIR": str(self.disk)}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}

        def start(name, private_folders):
            host = Host(name, private_folders, variables)
            stack.callback(host.end)
            return host

        self.laptop = start("laptop", [self.disk])
        self.laptop.run("ip", "link", "add", "bridge", "type", "bridge")
        self.laptop.run("ip", "address", "add", "10.77.0.1/24", "dev", "bridge")
        self.laptop.run("ip", "link", "set", "bridge", "up")
        names = ["head", *(f"worker{number}" for number in range(workers))]
        self.head, *self.workers = nodes = [start(name, [self.disk, "/dev/shm", hidden_folder]) for name in names]
        for number, node in enumerate(nodes, 10):
            self._connect(node, f"10.77.0.{number}")
            options = [f"--node-ip-address=10.77.0.{number}", f"--object-store-memory={300 << 20}"]
            if node is self.head:
                options += ["--head", "--num-cpus=0", f"--dashboard-host={HEAD}", "--disable-usage-stats"]
            else:
                options += [f"--address={HEAD}:6379", "--num-cpus=1"]
            node.run(BIN / "ray", "start", "--num-gpus=0", *options)

    def _connect(self, node, address):
        subprocess.run(
            f"ip link add to-{node.name} netns {self.laptop.pid} type veth peer name eth0 netns {node.pid}".split(),
            check=True,
        )
        node.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        node.run("ip", "link", "set", "eth0", "up")
        self.laptop.run("ip", "link", "set", f"to-{node.name}", "up")
        self.mend(node)

    def cut(self, node):
        """Its packets vanish, and nobody is told."""
        self.laptop.run("ip", "link", "set", f"to-{node.name}", "nomaster")

    def mend(self, node):
        self.laptop.run("ip", "link", "set", f"to-{node.name}", "master", "bridge")

    def raysim(self, *arguments):
        """Runs the command on the laptop, against the cluster."""
        return self.laptop.run(BIN / "raysim", *arguments, "--address", self.url)


@contextlib.contextmanager
def start_hosts(workers, hidden_folder):
    """Only the laptop sees `hidden_folder`."""
    has_tools = sys.platform == "linux" and all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not has_tools or os.geteuid() or subprocess.run(["unshare", *_NAMESPACES, "--fork", "true"]).returncode:
        pytest.skip("needs Linux, iproute2, and root or a user namespace")
    with contextlib.ExitStack() as stack:
        yield Hosts(stack, workers, hidden_folder)
