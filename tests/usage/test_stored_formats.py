"""What earlier releases stored must open and resume. The files in tests/stored are never rewritten."""

import shutil

import pytest
import torch
from torch.nn import functional

import raysim
from raysim.engine.experiment import prepare_data
from tests.support import ROOT, flat

VERSIONS = sorted(path.name for path in (ROOT / "tests" / "stored").glob("version-*"))
QUIET = {"progress": False, "report": False}


@pytest.fixture(params=VERSIONS)
def stored(request, tmp_path):
    shutil.copy(ROOT / "tests" / "stored" / "stateful_parts.py", tmp_path)
    return shutil.copytree(ROOT / "tests" / "stored" / request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", ["run", "stateful", "parts"])
def test_a_stored_run_opens_and_resumes_to_the_model_of_a_fresh_one(stored, train, name):
    if not (stored / name).exists():
        pytest.skip("this format had no such run")
    run = raysim.load(stored / name)
    # The stored weights still score what was recorded for them, which the untrained ones do not.
    number, tested = run.directory.newest_checkpoint(), prepare_data(run.config).evaluation["test"].block(0)
    logits = run.model(number)(run.preprocess(tested.inputs))
    loss, recorded = functional.cross_entropy(logits, torch.tensor(tested.labels)).item(), run.metrics["test_loss"]
    assert loss == pytest.approx(recorded[number], rel=1e-5)
    assert loss < 0.9 * recorded[0]
    assert not any(run.events.values())
    fresh = train(run.config, {"rounds": 6})
    resumed = raysim.resume(run.path, {"rounds": 6}, **QUIET)
    # Not bit for bit: the first rounds ran on another processor.
    torch.testing.assert_close(flat(resumed.model()), flat(fresh.model()))
    assert resumed.metrics["round"].tolist() == list(range(7))


def test_a_stored_search_and_study_open(stored):
    assert raysim.load(stored / "study").results["status"].tolist() == ["finished"]
    search = raysim.load(stored / "search")
    assert search.best_config.client.lr == search.best_parameters["client.lr"]
    assert "client.lr" in raysim.report(stored / "search").read_text()


@pytest.mark.slow
def test_a_stored_search_goes_on(warm_ray, stored):
    before = raysim.load(stored / "search").trials["score"]
    after = raysim.resume(stored / "search", ["trials=4"], progress=False).trials["score"]
    assert len(after) == 4
    assert after[:3].equals(before)
