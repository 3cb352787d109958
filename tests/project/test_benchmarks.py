"""What the benchmarks work out, on sizes too small to time."""

import json
import os
import subprocess
import sys

import pytest
from arithmetic import operations_per_unit

import raysim
from raysim.engine.launch.planning import draft_plan
from raysim.engine.preparation import prepare_data
from tests.support import ROOT


def test_the_count_of_operations_is_that_of_the_products():
    config = raysim.load_config({"model": "linear", "resources": {"path": "plain", "gpus_per_worker": 0}})
    data = prepare_data(config)
    experiment = draft_plan(config, data).experiment
    # A multiplication and an addition for each weight, forwards and for its gradient.
    assert operations_per_unit(experiment, data) == pytest.approx(2 * 2 * 64 * 10)


@pytest.mark.slow
def test_the_proof_of_a_gpu_runs_small_on_a_cpu_and_without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray')")
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--device", "cpu", "--out", tmp_path / "gpu.json"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    parts = json.loads((tmp_path / "gpu.json").read_text())["parts"]
    assert len(parts["paths"]["differences"]) == 7
    assert all(parts[name]["speed_over"]["plain loop"] > 0 for name in ("mlp", "small_cnn", "resnet18", "vit", "lora"))
