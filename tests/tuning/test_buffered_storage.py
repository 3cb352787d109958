"""What a search saves is what Optuna's own storage would have held."""

import optuna
from optuna.trial import TrialState

from raysim.runs.trials import STUDY_NAME, open_storage, quiet_optuna
from raysim.tuning.buffered_storage import BufferedStorage


def open_study(storage):
    return optuna.create_study(
        storage=storage,
        study_name=STUDY_NAME,
        direction="maximize",
        sampler=optuna.samplers.QMCSampler(scramble=True, seed=0, warn_independent_sampling=False),
        pruner=optuna.pruners.SuccessiveHalvingPruner(1, 2),
        load_if_exists=True,
    )


def run_trials(study, save):
    study.enqueue_trial({"rate": 0.5, "kind": "b"}, user_attrs={"origin": "base"})
    save()
    for _ in range(3):
        trial = study.ask()
        rate = trial.suggest_float("rate", 0.1, 1, log=True)
        save()
        trial.suggest_categorical("kind", ["b"])
        trial.report(rate, 1)
        is_weak = trial.should_prune()
        trial.set_user_attr("status", "running")
        save()
        trial.set_user_attr("status", "ended")
        study.tell(trial, None if is_weak else rate, TrialState.PRUNED if is_weak else None)
        study.set_user_attr("last", trial.number)
        save()


def describe_file(path):
    storage = open_storage(path)
    study = optuna.load_study(study_name=STUDY_NAME, storage=storage)
    fields = (
        "number",
        "state",
        "values",
        "params",
        "distributions",
        "user_attrs",
        "system_attrs",
        "intermediate_values",
    )
    trials = [[getattr(trial, field) for field in fields] for trial in study.trials]
    return trials, study.direction, study.user_attrs, storage.get_study_system_attrs(study._study_id)


def test_a_resumed_search_leaves_the_file_that_optuna_would_without_what_was_not_saved(tmp_path):
    with quiet_optuna():
        for _ in range(2):
            run_trials(open_study(open_storage(tmp_path / "direct.db")), save=lambda: None)
            storage = BufferedStorage(tmp_path / "buffered.db")
            study = open_study(storage)
            run_trials(study, storage.save)
            study.ask()
        expected = describe_file(tmp_path / "direct.db")
        assert describe_file(tmp_path / "buffered.db") == expected
    assert [state for _, state, *_ in expected[0]].count(TrialState.PRUNED) in range(1, 6)
