"""Ray's real autoscaler and Jobs API on one machine, with the node types of cluster.yaml.

Nodes are processes, and their GPUs are only numbers. Everything binds to loopback.
"""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import requests
import yaml

CLUSTER_FILE = Path(__file__).resolve().parent.parent / "cluster.yaml"
_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_ID = "f" * 51 + "00000"  # the id that this provider expects
_STORE_BYTES = 300 << 20
_COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
_MARK = "RAYSIM_LOCAL_CLUSTER"


@dataclass(frozen=True)
class LocalCluster:
    url: str
    address: str
    token: str
    folder: Path

    @property
    def client_environment(self) -> dict[str, str]:
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}

    def state(self, kind: str) -> list[dict[str, Any]]:
        """The live nodes or actors."""
        headers = {"Authorization": f"Bearer {self.token}"}
        query = {"filter_keys": "state", "filter_predicates": "=", "filter_values": "ALIVE", "limit": 1000}
        answer = requests.get(f"{self.url}/api/v0/{kind}", query, headers=headers, timeout=60)
        return answer.json()["data"]["result"]["result"]

    def worker_nodes(self) -> list[str]:
        return [node["node_id"] for node in self.state("nodes") if not node["is_head_node"]]

    def actors(self, name: str) -> list[dict[str, Any]]:
        return [actor for actor in self.state("actors") if name in actor["class_name"]]

    def kill_node(self, node_id: str) -> None:
        """As abruptly as a spot instance goes: its raylet and all that it started."""
        for raylet in self.processes():
            with contextlib.suppress(psutil.Error):
                if raylet.name() == "raylet" and f"--node_id={node_id}" in raylet.cmdline():
                    _kill([raylet, *raylet.children(recursive=True)])

    def processes(self) -> list[psutil.Process]:
        """Those of this cluster and of no other: the ones that carry its mark, and what they started."""
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_MARK) == str(self.folder):
                    found |= {process, *process.children(recursive=True)}
        return list(found)


@contextlib.contextmanager
def autoscaling_cluster(
    max_workers: int, idle_seconds: float = 3, cpus: int | None = None, environment: dict[str, str] | None = None
) -> Iterator[LocalCluster]:
    folder = Path(tempfile.mkdtemp(prefix="ray-"))  # short, for the sockets in it
    port, dashboard_port = free_ports(2)
    cluster = LocalCluster(f"http://127.0.0.1:{dashboard_port}", f"127.0.0.1:{port}", secrets.token_hex(16), folder)
    (folder / "cluster.yaml").write_text(yaml.safe_dump(_settings(cluster.address, max_workers, idle_seconds, cpus)))
    variables = os.environ | cluster.client_environment | (environment or {})
    variables |= {
        _MARK: str(folder),
        "HOME": str(folder),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": _HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_failure_threshold": "3",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # The head asks cloud metadata addresses where it runs. This proxy is closed.
        "http_proxy": "http://127.0.0.1:9",
        "no_proxy": "127.0.0.1,localhost",
    }
    command = [str(Path(sys.executable).with_name("ray")), "start", "--head", "--num-cpus=0", "--num-gpus=0"]
    command += [f"--port={port}", f"--dashboard-port={dashboard_port}", "--dashboard-agent-listen-port=0"]
    command += [f"--temp-dir={folder}", f"--object-store-memory={_STORE_BYTES}", "--disable-usage-stats"]
    command += [f"--autoscaling-config={folder / 'cluster.yaml'}", "--min-worker-port=0", "--max-worker-port=0"]
    try:
        with (folder / "start.log").open("w") as log:
            if subprocess.run(command, env=variables, cwd=folder, stdout=log, stderr=log).returncode:
                raise RuntimeError((folder / "start.log").read_text())
        yield cluster
    finally:
        while processes := cluster.processes():
            _kill(processes)
            time.sleep(0.1)
        shutil.rmtree(folder, ignore_errors=True)


def _settings(address: str, max_workers: int, idle_seconds: float, cpus: int | None) -> dict[str, Any]:
    real = yaml.safe_load(CLUSTER_FILE.read_text())
    types = {}
    for name, kind in real["available_node_types"].items():
        resources = kind["resources"] | {"object_store_memory": _STORE_BYTES}
        resources["CPU"] = resources["CPU"] and (cpus or resources["CPU"])
        types[name] = {"resources": resources, "node_config": {}, "max_workers": min(kind["max_workers"], max_workers)}
    provider = {"type": "external", "module": _PROVIDER, "gcs_address": address, "head_node_id": _HEAD_ID}
    switches = ("launch_multiple", "use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check")
    return {
        **{key: real[key] for key in ("cluster_name", "head_node_type", "upscaling_speed")},
        "max_workers": max_workers,
        "idle_timeout_minutes": idle_seconds / 60,
        "provider": provider | dict.fromkeys(switches, True),
        "available_node_types": types,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        **{f"{kind}_commands": [] for kind in _COMMANDS},
    }


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
