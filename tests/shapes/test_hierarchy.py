import pandas as pd
import pytest
import torch

import raysim
from tests.algorithms import loops
from tests.support import MODELS, flat

EDGE_OF = [0, 0, 1, 1, 1, 2]
MODEL_BYTES = 43 * 8


@pytest.mark.parametrize(("edge_rounds", "expected"), [(1, 1.961525), (2, 1.939092)])
def test_the_worked_example(train, quadratic, edge_rounds, expected):
    config = quadratic([0, 1, 4, 3], steps=[1, 4, 1, 2])
    run = train(config, {"rounds": 1, "hierarchy": {"edges": 2, "assign": "ordered", "rounds": edge_rounds}})
    assert run.model().x.item() == pytest.approx(expected, abs=6e-7)


@pytest.mark.parametrize(
    "overrides", [{}, {"server.optimizer": "adam"}, {"compression": "randk"}, {"algorithm": "fedper"}]
)
def test_one_edge_round_is_the_flat_run(train, vectors, overrides):
    config, _ = vectors()
    overrides = overrides | {"server.cohort": 4, "client.batch_size": 3}
    assert flat(train(config, overrides | {"hierarchy": 3}).model()).equal(flat(train(config, overrides).model()))


def test_one_edge_takes_as_many_rounds_of_fedavg_with_the_running_statistics(train, vectors):
    config, _ = vectors()
    config["model"] = f"{MODELS}:batch_norm64"
    nested = train(config, {"rounds": 1, "hierarchy": {"edges": 1, "rounds": 3}})
    torch.testing.assert_close(nested.model().state_dict(), train(config).model().state_dict(), rtol=0, atol=1e-12)


def take_median(clients, models):
    return torch.stack(list(models.values())).quantile(0.5, dim=0)


@pytest.mark.parametrize(
    ("edge_rounds", "rule", "combine"),
    [(3, "mean", loops.mean), (1, "median", take_median), (2, "median", take_median)],
)
def test_sampled_edges_and_server_momentum_equal_a_plain_loop(train, vectors, edge_rounds, rule, combine):
    config, clients = vectors()
    hierarchy = {"assign": EDGE_OF, "rounds": edge_rounds}
    server = {"cohort": 4, "optimizer": "momentum"}
    run = train(config, {"hierarchy": hierarchy, "server": server, "aggregation": rule})

    x = flat(run.model(0))
    velocity = 0
    for row in run.metrics[1:].itertuples():
        edge_models = {}
        for edge in set(EDGE_OF):
            members = [client for client in row.cohort if EDGE_OF[client] == edge]
            z = x
            for _ in range(edge_rounds if members else 0):
                z = combine(clients, {client: loops.sgd(loops.loss_of(clients[client]), z) for client in members})
            edge_models |= dict.fromkeys(members, z)
        velocity = 0.9 * velocity + x - loops.mean(clients, edge_models)
        x = x - velocity
        assert row.bytes_up == row.bytes_down == 4 * edge_rounds * MODEL_BYTES
        assert row.edge_bytes == 2 * len({EDGE_OF[client] for client in row.cohort}) * MODEL_BYTES
    torch.testing.assert_close(flat(run.model()), x, rtol=0, atol=1e-10)


def test_a_round_takes_the_slowest_edge_with_its_own_transfers(train, vectors):
    config, _ = vectors()
    hierarchy = {"assign": EDGE_OF, "rounds": 3, "edge_up": MODEL_BYTES / 5, "edge_down": MODEL_BYTES / 2}
    devices = {"seconds_per_example": 1, "up": MODEL_BYTES, "down": 2 * MODEL_BYTES}
    run = train(config, {"rounds": 1, "hierarchy": hierarchy, "devices": devices})
    assert run.final["sim_seconds"] == pytest.approx(3 * (2 * 13 + 1.5) + 5 + 2)


def test_random_edges_are_even_and_follow_the_seed(train, quadratic):
    config = quadratic([0, 1, 2, 100, 200, 300, 1000, 2000, 3000]) | {"aggregation": "median", "rounds": 1}
    results = {train(config, {"hierarchy": 3, "seed": seed}).model().x.item() for seed in range(4)}
    assert len(results) > 1
    assert train(config, {"hierarchy": 9}).model().x.item() == pytest.approx(1.8 + 0.1 * 6603 / 9)


def test_a_column_names_the_edges_and_is_stored_with_the_run(train, tmp_path):
    table = pd.DataFrame({"site": list("abcd") * 10, "region": ["north", "south", "south", "north"] * 10})
    table = table.assign(age=range(40), label=[0, 1, 1, 0, 1] * 8)
    table.to_csv(tmp_path / "sites.csv", index=False)
    config = {"rounds": 1, "model": "mlp", "data": {"source": tmp_path / "sites.csv", "client": "site"}}
    run = train(config, {"hierarchy": {"assign": "region", "rounds": 2}})
    assert run.config.hierarchy.assign == ["north", "south", "south", "north"]
    assert raysim.resume(run.path, {"rounds": 2}, progress=False, report=False).status == "finished"
    with pytest.raises(raysim.ConfigError, match="client 'a' do not all have the same 'age'"):
        train(config, {"hierarchy.assign": "age"})
    with pytest.raises(raysim.DataError, match=r"hierarchy\.assign: .*regoin"):
        train(config, {"hierarchy.assign": "regoin"})


def test_noise_at_the_clients_is_accounted_for_each_edge_round(train, vectors):
    config, _ = vectors()
    privacy = {"noise_at": "client", "clip": 1, "assume_public": True}
    nested = train(config, {"privacy": privacy | {"noise_multiplier": 4}, "hierarchy": {"edges": 2, "rounds": 4}})
    assert nested.final["epsilon"] == pytest.approx(
        train(config, {"privacy": privacy | {"noise_multiplier": 2}}).final["epsilon"]
    )


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"algorithm": "scaffold"}, "a server step of its own"),
        ({"algorithm": "gossip"}, "a server step of its own"),
        ({"client.optimizer": "nova"}, "a server step of its own"),
        ({"asynchrony": "fedasync"}, "hierarchy needs its whole cohort"),
        ({"privacy": {"noise_multiplier": 1, "clip": 1, "assume_public": True}}, "hierarchy"),
        ({"secure": True}, "hierarchy"),
        ({"hierarchy.edges": 7}, "more than the 6 clients"),
        ({"hierarchy.assign": [0, 1]}, "2 edges, for 6 clients"),
        ({"hierarchy.edge_up": 1e6}, "needs simulated time"),
    ],
)
def test_what_edge_servers_cannot_do_is_refused(train, vectors, overrides, reason):
    config, _ = vectors()
    with pytest.raises(raysim.ConfigError, match=reason):
        train(config | {"hierarchy": {"edges": 2}}, overrides)
