"""Searches for another metric than the task's own."""

import pytest

import raysim
from tests.hospitals import hospitals


@pytest.mark.slow
def test_a_search_tunes_for_auc_and_its_trials_may_stop(warm_ray, tmp_path):
    config = hospitals(tmp_path, **{"rounds": 30, "data.validation": 0.3, "stopping.patience": 1})[0]
    search = {"base": config, "trials": 2, "asha": False, "objective": {"metric": "auc"}, "concurrency": 1}
    found = raysim.tune(search, out=tmp_path / "search", progress=False)
    again = raysim.run(found.best_config, out=tmp_path / "again", progress=False, report=False)
    assert found.best_score == pytest.approx(again.final["validation_auc"])
    assert again.final["round"] < 30 and found.trials.rounds.max() < 30
