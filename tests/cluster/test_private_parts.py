"""A release of Ray may rename any of the private parts that a local cluster changes."""

import subprocess
import sys

import pytest

import raysim
from raysim.cluster import private_parts
from tests.support import ROOT

PROGRAM = """
import sys, ray, raysim
from raysim.cluster import private_parts
needed = {*private_parts._BINDING_TO_LOOPBACK, *private_parts._CONTACTING_NOTHING}
private_parts._exists = needed.__contains__
with raysim.session():
    run = raysim.run("quickstart", {"rounds": 1}, out=sys.argv[1], progress=False, report=False)
    print(run.status, ray.nodes()[0]["NodeManagerAddress"])
"""


def test_the_tested_ray_has_them_all():
    names = private_parts._BINDING_TO_LOOPBACK | private_parts._CONTACTING_NOTHING | private_parts._SAVING_TIME
    assert [name for name in names if not private_parts._exists(name)] == []
    assert private_parts.find_setup_script()


@pytest.mark.slow
def test_without_the_optional_ones_a_plain_ray_starts_on_loopback(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path / "run"], text=True)
    assert printed.splitlines()[-1] == "finished 127.0.0.1"


def test_without_one_that_keeps_it_private_no_cluster_starts(monkeypatch):
    monkeypatch.delattr("ray._private.node.Node.start_api_server")
    with (
        pytest.raises(raysim.ConfigError, match=r"start_api_server.*resources\.workers=0"),
        private_parts.binding_to_loopback(),
    ):
        pass


def test_under_uv_run_nothing_is_uploaded(monkeypatch):
    from ray._private import worker
    from ray._private.runtime_env import uv_runtime_env_hook

    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "raysim"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda environment: {"working_dir": "."})
    with private_parts.starting_privately(forks_workers=False):
        assert worker._maybe_modify_runtime_env(None, False) is None
    assert worker._maybe_modify_runtime_env(None, False) == {"working_dir": "."}


def test_the_product_uses_no_mock():
    assert [path for path in (ROOT / "raysim").rglob("*.py") if "unittest" in path.read_text(encoding="utf-8")] == []
