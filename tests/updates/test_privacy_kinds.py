"""Adaptive clipping, the tree, DP-SGD and secure aggregation."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional

import raysim
from raysim.updates.stages.accounting import _accountant
from tests.support import MODELS, flat, vector_clients
from tests.updates.points import aggregates, sending

ZEROS = [0] * 6000


def epsilon_at(slope, delta=1e-5):
    """For the Rényi divergence slope·α, by Balle et al.'s conversion, over a fine grid."""
    orders = np.linspace(1.01, 64, 20_000)
    return (slope * orders - (math.log(delta) + np.log(orders)) / (orders - 1) + np.log1p(-1 / orders)).min()


@pytest.mark.slow
def test_an_adaptive_norm_moves_by_the_formula_and_settles_on_the_quantile(train, tmp_path):
    config = sending(tmp_path, [(0.05 if at < 20 else at / 10, 0) for at in range(100)])
    run = train(
        config,
        {
            "privacy": {"clip": "adaptive", "noise_multiplier": 0, "initial_clip": 1, "seed": 0},
            "rounds": 70,
            "checkpoint.every": 0,
        },
    )
    steps = np.diff(np.log(run.metrics["clip"][1:8]))
    assert run.metrics["clip"][1] == 1 and steps.mean() == pytest.approx(math.log(1.06184), abs=0.012)
    assert steps.std() == pytest.approx(0.2 * 5 / 100, rel=0.6)
    assert run.metrics["clip"][-10:].mean() == pytest.approx(5, rel=0.1)


def test_an_adaptive_norms_count_is_paid_for_by_more_noise(train, tmp_path):
    config = sending(tmp_path, [ZEROS] * 4) | {"privacy.noise_multiplier": 2, "privacy.seed": 1}
    run, fixed = train(config, {"privacy.clip": "adaptive"}), train(config, {"privacy.clip": 0.1})
    np.testing.assert_allclose(aggregates(run), aggregates(fixed) * math.sqrt(4 / 3))
    assert run.final["epsilon"] == fixed.final["epsilon"]


def test_the_trees_noise_and_its_epsilon(train, tmp_path):
    config = sending(tmp_path, [ZEROS] * 17) | {"server.cohort": 2, "rounds": 19}
    run = train(config, {"privacy": {"mechanism": "tree", "noise_multiplier": 4, "clip": 0.5, "seed": 1}})
    for start in (0, 8):
        assert len({client for cohort in run.metrics.cohort[1 + start : 9 + start] for client in cohort}) == 16
        totals = aggregates(run)[start : start + 8].cumsum(axis=0)
        np.testing.assert_allclose(totals.var(axis=1), [t.bit_count() for t in range(1, 9)], rtol=0.07)
    assert abs(np.corrcoef(aggregates(run)[[0, 8]])[0, 1]) < 0.05
    for number, touched in ((1, 1), (7, 3), (8, 4), (19, 10)):
        assert run.metrics.epsilon[number] == pytest.approx(epsilon_at(touched / 32), rel=2e-3)
    aimed = train(config, {"privacy": {"mechanism": "tree", "epsilon": 3}, "checkpoint.every": 0})
    assert 2.99 < aimed.final["epsilon"] <= 3


def test_noise_at_the_client_also_states_epsilon_between_any_two_updates(train, tmp_path):
    config = sending(tmp_path, [(1, 0)] * 2) | {"privacy": {"noise_at": "client", "noise_multiplier": 4}}
    final = train(config).final
    assert (final["epsilon"], final["epsilon_any_two"]) == pytest.approx(
        (epsilon_at(1 / 32), epsilon_at(1 / 8)), rel=2e-3
    )


def test_colluders_see_only_what_honest_clients_have_added_noise_to(train, tmp_path):
    config = sending(tmp_path, [[1] * 50] * 2) | {"privacy": {"noise_at": "client", "noise_multiplier": 1}}
    assert not aggregates(train(config, {"adversary": {"kind": "ipm", "scale": 1, "share": 0.5}})).any()


@pytest.mark.parametrize("path", ["plain", "compiled", "vmap"])
def test_dp_sgd_without_noise_takes_opacuss_steps(train, tmp_path, path):
    with _accountant():
        from opacus import GradSampleModule
        from opacus.optimizers import DPOptimizer

    def net(input_shape, num_classes):
        return torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.ReLU(), torch.nn.Linear(5, 3)).double()

    config, ((inputs, labels),) = vector_clients(tmp_path / "data", sizes=(12,))
    config |= {
        "model": net,
        "client": {"batch_size": 50, "epochs": 3, "lr": 0.5, "momentum": 0.5},
        "resources.path": path,
    }
    run = train(config, {"rounds": 1, "privacy": {"unit": "example", "noise_multiplier": 0, "clip": 0.9}})
    model = GradSampleModule(train(config, {"rounds": 0}).model().train())
    optimizer = DPOptimizer(
        torch.optim.SGD(model.parameters(), 0.5, 0.5), noise_multiplier=0, max_grad_norm=0.9, expected_batch_size=12
    )
    for _ in range(3):
        optimizer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    assert run.settings["resources"]["path"] == path
    torch.testing.assert_close(flat(run.model()), flat(model), rtol=0, atol=1e-5)


def test_dp_sgd_takes_vmap_for_a_model_that_only_it_can_batch(train, tmp_path):
    class Waves(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).cumsum(dim=1).sinc()

    config, _ = vector_clients(tmp_path / "data")
    config |= {"model": lambda input_shape, num_classes: Waves(4, 3).double(), "rounds": 1, "client.batch_size": 4}
    config |= {"privacy": {"unit": "example", "noise_multiplier": 0.5, "clip": 0.1, "seed": 3}}
    fast, plain = train(config), train(config, {"resources.path": "plain"})
    assert fast.settings["resources"]["path"] == "vmap"
    torch.testing.assert_close(flat(fast.model()), flat(plain.model()), rtol=0, atol=1e-9)


def test_a_stage_of_the_users_can_clip_each_example_as_dp_sgd_does(train, tmp_path):
    class Clipping(raysim.Stage):
        def on_request(self, request, at):
            return dataclasses.replace(request, gradient_source=raysim.ClippedGradients(0.1, 0.5))

    config, _ = vector_clients(tmp_path / "data")
    config |= {"model": "linear", "rounds": 1, "client.batch_size": 4, "server.weighting": "uniform"}
    own = train(config, {"stages": [{"kind": Clipping}]})
    built_in = train(config, {"privacy": {"unit": "example", "noise_multiplier": 0.5, "clip": 0.1, "seed": 0}})
    assert own.settings["resources"]["path"] == "compiled"
    torch.testing.assert_close(flat(own.model()), flat(built_in.model()), rtol=0, atol=0)


def test_dp_sgd_samples_each_example_by_chance_and_adds_noise_even_to_an_empty_batch(train, tmp_path):
    config = sending(tmp_path, [[5, *ZEROS]], sizes=[20]) | {
        "client": {"lr": 1, "batch_size": 2, "steps": 1},
        "rounds": 150,
    }
    steps = (
        2
        * aggregates(train(config, {"privacy": {"unit": "example", "noise_multiplier": 0.01, "clip": 3, "seed": 0}}))
        / 3
    )
    joined = steps[:, 0].round()
    np.testing.assert_allclose(steps[:, 0], joined, atol=0.05)
    assert (joined.mean(), joined.var()) == pytest.approx((2, 1.8), rel=0.2) and joined.min() == 0
    np.testing.assert_allclose(steps[:, 1:].std(axis=1), 0.01, rtol=0.05)


def test_dp_sgd_reports_the_client_that_has_spent_most(train, tmp_path):
    config, clients = vector_clients(tmp_path / "data")
    config |= {"rounds": 6, "model": "linear", "server.cohort": 2, "client.batch_size": 4, "algorithm": "ditto"}
    run = train(config, {"privacy": {"unit": "example", "noise_multiplier": 2}})
    with _accountant() as opacus:
        accountants = [opacus.RDPAccountant() for _ in clients]
        for cohort, reported in zip(run.metrics.cohort[1:], run.metrics.epsilon[1:], strict=True):
            for client in cohort:
                for _ in range(2 * math.ceil((size := len(clients[client][1])) / 4)):
                    accountants[client].step(noise_multiplier=2, sample_rate=min(1, 4 / size))
            assert reported == pytest.approx(max(each.get_epsilon(1e-5) for each in accountants))
    aimed = train(config, {"privacy": {"unit": "example", "epsilon": 5}, "algorithm": "local", "server.cohort": 4})
    assert 4.99 < aimed.final["epsilon"] <= 5


def test_the_secure_sums_test_point_and_bytes(train, tmp_path):
    config = sending(tmp_path, [(0.5, 0), (-0.25, 0), (-1.7, 0)])
    run = train(config, {"secure": {"bits": 16, "range": 1}})
    assert 3 * aggregates(run)[0, 0] == pytest.approx(-0.749954, abs=6e-7)
    assert run.final["clamped_share"] == pytest.approx(1 / 6)
    assert (run.final["bytes_up"], run.final["bytes_down"]) == (3 * (4 + 96 * 3), 3 * (16 + 128 * 2))


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_the_secure_sum_is_weighted_and_cannot_overflow(train, tmp_path, bits):
    config = sending(tmp_path, [(99, -99, 1), (99, -99, 4)], sizes=[1, 3])
    np.testing.assert_allclose(
        aggregates(train(config, {"secure": {"bits": bits, "range": 8}})),
        [(8, -8, 3.25)],
        atol=max(32 / 2**bits, 1e-12),
    )


def test_secure_aggregation_is_close_to_the_mean_and_hides_the_diagnostics(train):
    config = {"rounds": 2, "model": f"{MODELS}:Noisy", "data.limit": 100, "partition.kind": "quantity"}
    run = train(config, {"secure": True})
    torch.testing.assert_close(run.model().state_dict(), train(config).model().state_dict(), rtol=0, atol=1e-4)
    assert "pairwise_cosine" not in run.final and "secure" in run.settings


def test_too_few_survivors_leave_the_model(train, tmp_path):
    class Losing(raysim.Schedule):
        def plan(self, outlook, state):
            return raysim.Plan(list(map(raysim.Visit, range(outlook.round, 6))), lost=range(outlook.round)), None

    run = train(sending(tmp_path, [(1, 0)] * 6), {"secure": {}, "selection": Losing, "rounds": 3})
    np.testing.assert_allclose(aggregates(run)[:, 0], [1, 1, 0], atol=1e-6)
    assert run.final["bytes_up"] > 0


def test_under_the_servers_noise_rounding_never_lengthens_an_update(train, tmp_path):
    config = sending(tmp_path, [[0.7] * 50]) | {"secure": {"bits": 4, "range": 1}}
    noisy = {"privacy": {"noise_multiplier": 1e-9, "clip": 99}}
    np.testing.assert_allclose(aggregates(train(config, noisy)), 2 / 3, atol=1e-5)
    config = sending(tmp_path, [[0.6] * 50]) | {"secure": {"bits": 4, "range": 1}}
    np.testing.assert_allclose(aggregates(train(config, noisy)), 1 / 3, atol=1e-5)


@pytest.mark.parametrize("steps", [None, 2])
@pytest.mark.slow
def test_the_attack_meets_dp_sgds_noise_and_an_adaptive_norm(train, steps):
    config = {"base": "lenet_zhu", "data.source": "digits", "data.limit": 30, "evaluation.limit": 5}
    quiet, loud, adaptive = (
        raysim.attack(
            train(config, {"privacy": privacy | {"seed": 0}}), images=1, iterations=60, steps=steps, workers=0
        )
        for privacy in (
            {"unit": "example", "noise_multiplier": 0},
            {"unit": "example", "noise_multiplier": 1},
            {"clip": "adaptive", "noise_multiplier": 1},
        )
    )
    objectives = [found.record["victims"][0]["objective"] for found in (quiet, adaptive, loud)]
    assert max(objectives[:2]) < 0.2 < 0.8 < objectives[2]
