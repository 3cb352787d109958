"""The Python API as a script or a notebook uses it."""

import subprocess
import sys

import pytest
import torch
from sklearn.datasets import load_digits

from tests.support import real_data, write_splits

REPEATED_RUNS = """
import time, ray, raysim
ray.init(num_cpus=2, include_dashboard=False)
for attempt in range(2):
    raysim.run("quickstart", {"rounds": 1, "resources.workers": 1}, report=False)
    assert ray.is_initialized()
deadline = time.time() + 20
while {actor["State"] for actor in ray._private.state.actors().values()} != {"DEAD"}:
    assert time.time() < deadline, "an actor was left alive"
    time.sleep(0.1)
print(sorted({actor["ActorClassName"] for actor in ray._private.state.actors().values()}))
"""


def test_runs_on_the_callers_ray_leave_it_up_and_leave_no_actor(tmp_path):
    done = subprocess.run([sys.executable, "-c", REPEATED_RUNS], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "['BlockStore', 'CoordinatorActor', 'WorkerActor']"


def test_the_saved_model_classifies_raw_images(train):
    rows = []
    run = train("quickstart", {"rounds": 20}, callback=rows.append)
    digits = load_digits()
    predictions = run.model()(run.preprocess(digits.images[:, None])).argmax(dim=1)
    assert (predictions == torch.tensor(digits.target)).float().mean() > 0.9
    assert [row["round"] for row in rows] == run.metrics["round"].tolist() == list(range(21))


def test_users_text_stays_text_in_the_report(train, tmp_path):
    columns = {"<script>x": [[1.0], [2.0]] * 5, "label": ["$a^$", "b"] * 5}
    source = write_splits(tmp_path / "data", train=columns, test=columns)
    run = train({"rounds": 1, "data": source}, out=tmp_path / "<img src=x>", report=True)
    page = run.directory.report.read_text()
    assert "<script" not in page
    assert "&lt;img src=x&gt;" in page


def test_mnist_reaches_97_percent_within_the_published_87_rounds(train):
    class ReachedError(Exception):
        pass

    def stop_at_97(row):
        if row["test_accuracy"] >= 0.97:
            raise ReachedError

    with pytest.raises(ReachedError):
        train("mnist", {"data.source": real_data("mnist"), "evaluation.train_limit": 0}, callback=stop_at_97)
