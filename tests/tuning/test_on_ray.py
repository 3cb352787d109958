"""Searches and studies on a real local Ray."""

import runpy
import statistics

import optuna
import pandas as pd
import pytest
from optuna.trial import TrialState

import raysim
from tests.support import ROOT, outcome, vector_clients

pytestmark = pytest.mark.usefixtures("warm_ray")

TINY = {"base": "quickstart", "rounds": 3, "model": "linear", "resources.gpus_per_worker": 0}


@pytest.mark.slow
def test_a_search_over_a_range_that_mostly_diverges_finds_a_good_rate(tmp_path, train, monkeypatch, caplog):
    space = {"client.lr": {"log": [1e-4, 1e3]}}
    search = raysim.tune({"base": "quickstart", "trials": 12, "space": space}, ["rounds=20"], out=tmp_path / "search")
    trials = search.trials
    assert "holds out 10%" in caplog.text
    assert {"complete", "pruned", "diverged"} == set(trials.status)
    confirmed = search.confirmations.set_index("trial")
    assert set(trials[trials.status == "complete"].score.nlargest(3).index) == set(confirmed.index)
    winner = confirmed["mean"].idxmax()
    assert search.best_score == trials.score[winner] > 0.88
    assert (trials[trials.status == "pruned"]["rounds"] < 20).all()

    stored = optuna.load_study(study_name=None, storage=f"sqlite:///{search.directory.storage}")
    assert [trial.state == TrialState.PRUNED for trial in stored.trials] == (trials.status == "pruned").tolist()
    assert stored.trials[winner].params == search.best_parameters == {"client.lr": search.best_config.client.lr}
    assert not search.directory.unfinished.exists()

    monkeypatch.chdir("/")
    assert raysim.load_config(search.directory.best_file).data.validation == 0
    assert train(search.directory.best_file, {"data.validation": 0.1}).final["validation_accuracy"] == search.best_score
    again = train(search.directory.best_file, {"data.validation": 0.1, "seed": 1000})
    assert again.final["validation_accuracy"] == confirmed.score[winner]


@pytest.mark.slow
def test_a_grid_of_two_worker_trials_averages_seeds_and_outlives_a_failure(tmp_path, train):
    def broken(input_shape, num_classes):
        raise ValueError("no such model")

    space = {"model.name": {"choice": [broken, "linear"]}, "client.lr": {"choice": [0.001, 0.003, 0.01]}}
    settings = {"sampler": "grid", "asha": False, "seeds": [1, 2], "objective": {"split": "test", "metric": "loss"}}
    search = raysim.tune({"base": TINY, "space": space, **settings}, ["resources.workers=2"], out=tmp_path / "grid")
    assert search.trials.status.tolist() == ["failed"] * 3 + ["complete"] * 3
    assert "no such model" in search.trials.error[0]
    losses = [train(TINY, {"seed": seed, "client.lr": 0.01}).final["test_loss"] for seed in (1, 2)]
    assert search.best_score == statistics.fmean(losses)
    page = search.directory.report.read_text()
    assert "scored on the test set" in page
    assert "upper edge" in page


@pytest.mark.slow
def test_a_search_whose_trials_all_fail_gives_the_first_cause(tmp_path):
    objective = {"metric": "acuracy", "mode": "max"}
    with pytest.raises(raysim.RaysimError, match=r"All 2 trials failed.*Did you mean accuracy"):
        raysim.tune({"base": TINY, "trials": 2, "objective": objective, "concurrency": 1}, out=tmp_path / "out")
    assert raysim.load(tmp_path / "out").status == "failed"


def test_a_trial_larger_than_the_cluster_is_refused(tmp_path):
    with pytest.raises(raysim.ConfigError, match=r"resources\.workers"):
        raysim.tune({"base": TINY}, ["resources.workers=10000"], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_studys_run_is_the_plain_run_at_the_rate_that_its_search_chose(tmp_path, train):
    search = {"sampler": "grid", "asha": False, "space": {"client.lr": {"choice": [1e-6, 0.3]}}}
    study = raysim.study({"base": TINY, "search": search, "seeds": [3]}, out=tmp_path / "study", progress=False)
    assert outcome(study.cells[0].seeds[0].run) == outcome(train(TINY, {"seed": 3, "client.lr": 0.3}))
    summary = pd.read_csv(study.path / "report-files" / "summary.csv")
    assert summary.test_accuracy_mean.tolist() == pytest.approx(study.results.test_accuracy.tolist())


@pytest.mark.slow
def test_a_study_tunes_runs_seeds_shows_a_failed_cell_and_is_extended(tmp_path, train):
    (tmp_path / "broken.py").write_text("def make(input_shape, num_classes):\n    raise ValueError('no such model')\n")
    methods = {"=A & <b>_1": {}, "Dyn": {"algorithm": "feddyn"}, "Broken": {"model": f"{tmp_path}/broken.py:make"}}
    spec = {"base": TINY, "axes": {"method": methods, "partition.kind": ["iid", "shards"]}, "seeds": [3, 4]}
    spec |= {"search": {"trials": 2, "space": {"client.lr": {"log": [0.01, 0.3]}}}, "tune_on": {"rounds": 2}}
    spec["tune_on"]["partition.kind"] = "iid"  # so each method's two cells share a search
    study = raysim.study(spec | {"target": 0.1}, out=tmp_path / "study")
    results = study.results
    assert results.status.tolist() == ["finished"] * 8 + ["failed"] * 4
    assert all("no such model" in error for error in results.error[8:])
    assert len(list(study.path.glob("cells/*/search"))) == 3
    assert study.cells[3].search.path == study.cells[2].search.path != study.cells[1].search.path
    chosen = {"algorithm": "feddyn", "partition.kind": "shards", "seed": 4, "client.lr": results["client.lr"][7]}
    assert outcome(study.path / results.directory[7]) == outcome(train(TINY, chosen))

    files = study.path / "report-files"
    summary = pd.read_csv(files / "summary.csv")
    assert (summary.method[0], results.method[0]) == ("'=A & <b>_1", "=A & <b>_1")
    assert summary.test_accuracy_mean[3] == pytest.approx(results.test_accuracy[6:8].mean())
    assert summary.test_accuracy_std[3] == pytest.approx(results.test_accuracy[6:8].std())
    assert r"=A \& \textless{}b\textgreater{}\_1 &" in (files / "summary.tex").read_text()
    assert (files / "test_accuracy.pdf").read_bytes().startswith(b"%PDF")
    assert "<b>" not in study.directory.report.read_text()
    assert pd.read_csv(files / "ranking-1.csv").iloc[2, 1].startswith("3 ")

    longer = raysim.resume(study.path, ["rounds=5"]).results
    assert longer["client.lr"].equals(results["client.lr"])
    assert outcome(study.path / longer.directory[7])[0] == outcome(train(TINY, chosen | {"rounds": 5}))[0]
    with pytest.raises(raysim.ConfigError, match=r"client\.lr: a resume cannot change"):
        raysim.resume(study.path, ["client.lr=1"])


@pytest.mark.slow
def test_a_resumed_study_follows_its_data_and_keeps_its_seeds(tmp_path, caplog):
    base = vector_clients(tmp_path / "here")[0] | {"rounds": 1, "model": "linear", "resources.gpus_per_worker": 0}
    study = raysim.study({"base": base, "seeds": [7]}, out=tmp_path / "study", progress=False)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    study = raysim.resume(study.path, {"data.source": moved, "rounds": 2, "seeds": 2}, progress=False)
    assert study.results[["seed", "status"]].values.tolist() == [[7, "finished"], [0, "finished"]]
    assert [each.run.final["round"] for each in study.cells[0].seeds] == [2, 2]
    assert raysim.resume(study.path, ["seeds=[0]"], progress=False).results.seed.tolist() == [0]
    assert "leave out 7" in caplog.text


@pytest.mark.slow
def test_the_example_with_a_plain_tuner(tmp_path):
    best = runpy.run_path(str(ROOT / "examples" / "own_tuner.py"))["main"](tmp_path)
    assert (best.config["client.lr"], best.metrics["round"]) == (0.1, 10)
    assert best.metrics["validation_accuracy"] > 0.7
