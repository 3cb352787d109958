"""How a search starts, widens and picks its winner. Closed forms stand in for the runs, so nothing trains."""

import math
from types import SimpleNamespace

import pytest

import raysim
from raysim.engine.transport.backend import LocalBackend
from raysim.reporting.search_report import list_winner_warnings, write_search_report
from raysim.runs.directory import SearchDirectory
from raysim.runs.trials import quiet_optuna
from raysim.tuning.confirmation import WinnerRule
from raysim.tuning.data_cache import DataCache
from raysim.tuning.execution import execute_assignment
from raysim.tuning.search import open_search
from raysim.tuning.widening import widen_around
from raysim.tuning.work import WorkReport
from tests.tuning.plans import Pulled, plan_of

BASE = ["quickstart", {"rounds": 4, "model": "linear"}]
ONE_RATE = {"base": BASE, "without": "server.lr", "sampler": "random", "asha": False}
GRID = {"base": BASE, "sampler": "grid", "asha": False}
UNTRAINED = 0.1


@pytest.fixture(autouse=True)
def _quiet():
    with quiet_optuna():
        yield


def peak_at(rate):
    return lambda config: 0.9 - 0.01 * math.log10(config.client.lr / rate) ** 2


def outcome_of(work, score_of):
    """A run reaches its score in a straight line. A score of None stands for divergence."""
    config = work.assignment.runs[0][0]
    score = score_of(config)
    if score is None:
        return WorkReport("diverged", 1, error="It diverged.")
    for number in range(1, config.rounds):
        news = WorkReport("running", number, score * number / config.rounds)
        if work.receive_report(news):
            return WorkReport("pruned", number, news.score)
    return WorkReport("complete", config.rounds, score, initial_score=UNTRAINED)


def searched(folder, settings, score_of, is_killed=False):
    """With `is_killed`, each piece of work is handed out once in vain, before the search is opened anew."""
    directory = SearchDirectory(folder)
    plan = plan_of(settings)
    campaign = open_search(directory, plan, 1)
    while work := campaign.next_work():
        if is_killed:
            outcome_of(work, score_of)
            campaign.store.close()
            campaign = open_search(directory, plan, 1)
            work = campaign.next_work()
        work.finish(outcome_of(work, score_of))
    assert campaign.is_done
    campaign.conclude()
    return raysim.load(folder)


def starts_of(search, overrides=None):
    return [start.parameters for start in plan_of(search, overrides).starts]


def test_the_base_is_the_first_trial_where_the_space_holds_it():
    assert starts_of({}) == [{"client.lr": 0.1, "server.lr": 1}]
    assert starts_of({"start_with_base": False}) == []
    assert starts_of({"space": {"client.lr": {"log": [0.2, 1]}}}) == []
    tuning = starts_of({}, {"evaluation.finetune": {"epochs": 1}})
    assert tuning == [{"client.lr": 0.1, "server.lr": 1, "evaluation.finetune.lr": 0.1}]
    plan = plan_of(GRID | {"space": {"client.lr": {"choice": [0.01, 0.1, 1, 0.1]}}})
    assert [point["client.lr"] for point in plan.grid] == [0.1, 0.01, 1]
    assert plan.trials == 3


def test_a_default_range_stretches_to_hold_the_starting_points():
    plan = plan_of({"start_with": {"client": {"lr": 5}}}, {"client.lr": 1e-4})
    assert plan.space["client.lr"].values == (1e-4, 5)
    assert plan.starts[1].parameters == {"client.lr": 5, "server.lr": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"start_with": [{"client.lrr": 1}]}, "client.lrr is not searched. Did you mean client.lr"),
        ({"start_with": [{"client.lr": -1}]}, "start_with: client.lr"),
        ({"start_with": [{"client.lr": 5}], "space": {"client.lr": {"log": [0.1, 1]}}}, "not in its space"),
        ({"start_with": [{"client.lr": 0.5}], "trials": 1}, "trials: "),
        ({"space": {"client.lr": {"choice": [1, 2], "widen": True}}}, "widen is true or false"),
    ],
)
def test_a_bad_start_is_refused(settings, message):
    with pytest.raises(raysim.ConfigError, match=message):
        plan_of(settings)


def test_starting_points_are_never_stopped_early(tmp_path):
    space = {"client.lr": {"choice": [1e-5, 1e-4, 0.1]}}
    settings = GRID | {"asha": True, "space": space, "start_with": [{"client.lr": 1e-5}], "confirm": 0}
    trials = searched(tmp_path, settings, peak_at(0.1)).trials
    assert trials["client.lr"].tolist() == [0.1, 1e-5, 1e-4]
    assert trials.status.tolist() == ["complete", "complete", "pruned"]


def test_a_base_with_a_zero_and_a_null_is_tried_as_it_is(tmp_path):
    base = [*BASE, {"algorithm": {"name": Pulled, "pull": 0}}]
    search = searched(tmp_path, {"base": base, "trials": 2}, lambda config: 0.5 if config.algorithm.pull else 0.9)
    assert (search.best_parameters["algorithm.pull"], search.best_parameters["algorithm.mix"]) == (0, None)
    assert search.left_alone["algorithm.temperature"] == 2


def test_a_default_range_widens_to_a_peak_outside_it_and_a_users_does_not(tmp_path):
    search = searched(tmp_path / "default", ONE_RATE | {"trials": 8, "start_with": {"client.lr": 1}}, peak_at(10))
    (tuned,) = search.tuned
    assert (tuned.origin, tuned.first.values, tuned.searched.values) == ("default", (1e-3, 1), (1e-3, 100))
    assert (tuned.winner, tuned.end, len(search.trials)) == (10, None, 8)
    assert search.left_alone["server.lr"] == 1

    own = ONE_RATE | {"trials": 6, "start_with": {"client.lr": 1}, "space": {"client.lr": {"log": [1e-3, 1]}}}
    (tuned,) = searched(tmp_path / "own", own, peak_at(10)).tuned
    assert (tuned.origin, tuned.was_widened, tuned.winner, tuned.end) == ("user", False, 1, "upper")


@pytest.mark.parametrize(
    ("key", "form", "best", "ends"),
    [
        ("client.momentum", {"uniform": [0.3, 0.9]}, 0.9, (0.3, 0.999)),
        ("client.momentum", {"uniform": [0.1, 0.9]}, 0.1, (0, 0.9)),
        ("client.lr_decay", {"uniform": [0.5, 0.9]}, 0.9, (0.5, 1)),
        ("client.lr_decay", {"uniform": [0.5, 1]}, 1, None),
        ("client.epochs", {"log": [1, 8]}, 8, (1, 16)),
        ("client.epochs", {"log": [1, 8]}, 1, None),
        ("server.cohort", {"log": [2, 18]}, 18, (2, 20)),  # there are 20 clients
    ],
)
def test_a_range_widens_only_to_valid_values(key, form, best, ends):
    plan = plan_of({"space": {key: form | {"widen": True}}, "start_with_base": False})
    widening = widen_around({key: best}, plan.space, plan)
    assert (widening and widening.space[key].values) == ends


def on_the_edge(new_seed_score):
    """The higher the learning rate the better, but above 0.25 only on the search's own seed."""
    return lambda config: new_seed_score if config.seed and config.client.lr > 0.25 else 0.8 + config.client.lr / 10


@pytest.mark.parametrize(("new_seed_score", "status"), [(None, "diverged"), (UNTRAINED, "collapsed")])
def test_a_learning_rate_on_the_edge_of_divergence_does_not_win(tmp_path, new_seed_score, status):
    settings = GRID | {"space": {"client.lr": {"choice": [0.01, 0.02, 0.1, 0.2, 0.3, 0.4, 0.5]}}}
    search = searched(tmp_path, settings, on_the_edge(new_seed_score))
    assert search.best_config.client.lr == search.best_parameters["client.lr"] == 0.2
    assert search.best_score == pytest.approx(0.82)
    assert search.confirmations.status.tolist() == ["complete"] * 3 + [status] * 3
    assert set(search.confirmations.seed) == {1000}
    assert not list_winner_warnings(search)


def test_the_winner_has_the_best_mean_over_all_its_seeds(tmp_path):
    """Means of two seeds and one more: 0.88 against 0.87. The new seed alone would choose the other."""
    scores = {0.2: (0.9, 0.84), 0.3: (0.86, 0.89)}
    settings = GRID | {"space": {"client.lr": {"choice": [0.2, 0.3]}}, "seeds": [1000, 5]}
    search = searched(tmp_path, settings, lambda config: scores[config.client.lr][config.seed == 1001])
    assert search.confirmations["mean"].tolist() == pytest.approx([0.88, 0.87])
    assert search.best_parameters == {"client.lr": 0.2}


def test_a_winner_that_nothing_confirms_is_marked(tmp_path):
    search = searched(tmp_path, GRID | {"space": {"client.lr": {"choice": [0.3, 0.4]}}}, on_the_edge(None))
    assert "The winner is not confirmed: on another seed it diverged" in list_winner_warnings(search)[-1]


def test_no_trial_is_confirmed_while_another_still_runs(tmp_path):
    plan = plan_of(GRID | {"space": {"client.lr": {"choice": [0.2, 0.3, 0.4]}}})
    campaign = open_search(SearchDirectory(tmp_path), plan, 3)
    *quick, slow = (campaign.next_work() for _ in range(3))
    for work in quick:
        work.finish(outcome_of(work, peak_at(1)))
    assert campaign.has_more and campaign.next_work() is None
    slow.finish(outcome_of(slow, peak_at(1)))
    assert campaign.next_work().assignment.runs[0][0].client.lr == 0.4


@pytest.mark.slow
def test_kills_and_more_trials_change_nothing(tmp_path):
    settings = {"base": BASE, "start_with": {"client.lr": 1}, "trials": 12}
    straight = searched(tmp_path / "straight", settings, peak_at(10))
    searched(tmp_path / "killed", settings | {"trials": 8}, peak_at(10), is_killed=True)
    killed = searched(tmp_path / "killed", settings, peak_at(10), is_killed=True)
    assert set(straight.trials.status) == {"complete", "pruned"}
    assert straight.tuned[0].was_widened
    assert killed.trials.drop(columns="seconds").equals(straight.trials.drop(columns="seconds"))
    assert (killed.tuned, killed.record["best"]) == (straight.tuned, straight.record["best"])

    write_search_report(killed)
    page = killed.directory.report.read_text()
    assert all(text in page for text in ("Confirming the winner", "widening", "client.epochs = 1"))


def test_a_lone_trial_that_was_stopped_early_is_confirmed():
    stopped = SimpleNamespace(number=1, status="pruned", score=0.5, rounds=1, confirmation=None)
    diverged = SimpleNamespace(number=0, status="diverged", score=None, rounds=2, confirmation=None)
    assert WinnerRule(3, maximize=True, seeds=1).choose_finalists([diverged, stopped]) == [stopped]


def test_a_search_among_methods_scores_a_global_model_on_the_clients_own_rows(tmp_path):
    base = [*BASE, {"rounds": 1, "partition.rotation": 2, "resources.workers": 0}]
    space = {"algorithm.name": {"choice": ["fedopt", "local"]}}
    campaign = open_search(SearchDirectory(tmp_path / "search"), plan_of(GRID | {"base": base, "space": space}), 1)
    assignment = campaign.next_work().assignment
    score = list(execute_assignment(assignment, LocalBackend(), DataCache()))[-1].score
    final = raysim.load(assignment.runs[0][1]).metrics.iloc[-1]
    campaign.store.close()
    assert score == final["own_validation_accuracy"] != final["validation_accuracy"]
