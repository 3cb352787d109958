"""Jobs on a head and two workers that share no network, disk or cache."""

import re

import pytest
import yaml

import raysim
from tests import tiny
from tests.cluster.hosts import start_hosts
from tests.support import lines_in, outcome, wait_until

pytestmark = pytest.mark.slow

NETWORK = """
from torch import nn

def make(input_shape, num_classes):
    return nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, num_classes))
"""
# In round 4, the second worker stops in its second job and says so. By then it holds the sum of its first.
SLEEPING = """
import os, pathlib, socket, time
import raysim

class Sleeping(raysim.Algorithm):
    def train_client(self, client, state):
        host = socket.gethostname()
        if host.startswith("worker"):
            time.sleep(0.1)
        if host == "worker1" and client.round == 4:
            log = pathlib.Path.home() / f"jobs-of-{os.getpid()}"
            with log.open("a") as file:
                file.write("a job\\n")
            if len(log.read_text().splitlines()) == 2:
                (pathlib.Path.home() / "cut-now").touch()
                time.sleep(3)
        return raysim.ClientUpdate(client.train())
"""
GROUPS = {"resources": {"workers": 2, "group_clients": 1}}


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with start_hosts(2, hidden_folder=tmp_path_factory.getbasetemp()) as started:
        yield started


def submit(hosts, folder, command, config, *options):
    (folder / "work.yaml").write_text(yaml.safe_dump(config))
    return re.search(r"raysim-[0-9a-f]{10}", hosts.raysim("submit", command, folder / "work.yaml", *options))[0]


def fetch(hosts, job, folder):
    hosts.raysim("jobs", "fetch", job, folder / "fetched")
    return raysim.load(folder / "fetched")


def test_the_hosts_share_no_files_and_have_no_route_out(hosts, tmp_path):
    (tmp_path / "mine").touch()
    hosts.head.run("touch", hosts.disk / "the-heads")
    assert hosts.laptop.see(tmp_path / "mine").exists() and not hosts.head.see(tmp_path / "mine").exists()
    assert not hosts.workers[0].see(hosts.disk / "the-heads").exists()
    assert hosts.workers[0].run("ip", "route").split()[0::9] == ["10.77.0.0/24"]


def test_a_users_model_trains_compiled_under_a_stateful_method(hosts, train, tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    config = {"base": "quickstart", "rounds": 3, "model": f"{tmp_path}/net.py:make", "algorithm": "scaffold"} | GROUPS
    run = fetch(hosts, submit(hosts, tmp_path, "run", config, "--wait"), tmp_path)
    assert run.config.resources.path == "compiled"
    assert outcome(run) == outcome(train(config))


def test_lora(hosts, train, tmp_path):
    model = {"name": str(tiny.save(tmp_path / "model", "bert")["name"]), "lora": {"rank": 2}}
    config = tiny.config(model, tiny.labelled(tmp_path / "data")[0]) | GROUPS
    assert outcome(fetch(hosts, submit(hosts, tmp_path, "run", config, "--wait"), tmp_path)) == outcome(train(config))


def test_a_search(hosts, train, tmp_path):
    spec = {"base": ["quickstart", {"rounds": 2, "model": "linear", "resources.path": "plain"}], "trials": 2}
    search = fetch(hosts, submit(hosts, tmp_path, "tune", spec, "--wait"), tmp_path)
    assert search.status == "finished" and search.trials.score.nunique() > 1


def test_a_cut_link_holds_no_round_up_and_changes_no_bit(hosts, train, tmp_path):
    """The cut node has a job of the round, and holds a sum that the round needs."""
    (tmp_path / "method.py").write_text(SLEEPING)
    config = {"base": "quickstart", "rounds": 12, "algorithm": f"{tmp_path}/method.py:Sleeping"}
    config |= {"server.cohort": 8, "resources": GROUPS["resources"] | {"path": "plain", "fan_in": 4}}
    out = hosts.disk / "cut"
    job = submit(hosts, tmp_path, "run", config, "--out", out)
    metrics = hosts.head.see(out / "metrics.jsonl")
    worker = hosts.workers[1]

    wait_until(worker.see(hosts.disk / "cut-now").exists)
    hosts.cut(worker)
    worker.see(hosts.disk / "cut-now").unlink()
    rounds_before = lines_in(metrics)
    wait_until(lambda: lines_in(metrics) >= rounds_before + 3, seconds=100)
    hosts.mend(worker)
    wait_until(lambda: lines_in(metrics) == 13)
    wait_until(lambda: "succeeded" in hosts.raysim("jobs", "status", job))

    run = fetch(hosts, job, tmp_path)
    print(f"The longest round took {run.metrics.seconds[3:].max():.1f} s.", run.events)
    assert outcome(run) == outcome(train(config))
    assert run.events["jobs_repeated"] and run.events["rounds_repeated"]
    assert not run.events.get("workers_lost"), "the rounds waited until Ray gave the node up"
