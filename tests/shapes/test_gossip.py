import networkx
import numpy as np
import pytest
import torch

import raysim
from raysim.algorithms.shapes import _graphs
from tests.algorithms import loops
from tests.support import MODELS, flat, outcome

PATH = [[0, 1], [1, 2]]
STAR_WITH_TAIL = [[0, 1], [0, 2], [0, 3], [3, 4], [4, 5]]
MODEL_BYTES = 43 * 8


def gossip(**settings):
    return {"algorithm": {"name": "gossip", **settings}}


def read_models(run, clients, round_number=None):
    return torch.stack([flat(run.model(round_number, client=client)) for client in range(clients)])


def metropolis(graph, clients):
    matrix = torch.zeros(clients, clients, dtype=torch.float64)
    for i, j in graph.edges:
        matrix[i, j] = matrix[j, i] = 1 / (1 + max(graph.degree[i], graph.degree[j]))
    return matrix + (1 - matrix.sum(dim=1)).diag()


def train_each(clients, models, cohort):
    return torch.stack([loops.sgd(loops.loss_of(clients[i]), x) if i in cohort else x for i, x in enumerate(models)])


@pytest.mark.parametrize(
    ("tracking", "second", "limit"),
    [(False, [1.723333, 1.936667, 2.15], [4 / 3, 5 / 3, 2]), (True, [1.767778, 1.936667, 2.105556], [5 / 3] * 3)],
)
def test_the_worked_example(train, quadratic, tracking, second, limit):
    config = quadratic([0, 1, 4]) | gossip(topology=PATH, tracking=tracking)
    assert read_models(train(config, {"rounds": 1}), 3).flatten() == pytest.approx([1.833333, 1.966667, 2.1], abs=6e-7)
    assert read_models(train(config), 3).flatten() == pytest.approx(second, abs=6e-7)
    assert read_models(train(config, {"rounds": 150, "checkpoint.every": 0}), 3).flatten() == pytest.approx(
        limit, abs=1e-6
    )


def test_the_complete_graph_is_fedavg_with_equal_weights_and_its_running_statistics(train, vectors):
    config, _ = vectors()
    config["model"] = f"{MODELS}:batch_norm64"
    run = train(config | gossip(topology="complete"))
    expected = train(config, {"server.weighting": "uniform"}).model().state_dict()
    torch.testing.assert_close(run.model().state_dict(), expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(run.model(client=2).state_dict(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("tracking", [False, True])
@pytest.mark.parametrize("devices", [{}, {"devices.availability": 0.6}, {"devices.dropout": 0.3}])
def test_gossip_among_the_available_clients_equals_a_plain_loop(train, vectors, tracking, devices):
    config, clients = vectors()
    run = train(config | gossip(topology=STAR_WITH_TAIL, tracking=tracking), {"rounds": 5} | devices)
    assert bool(devices) == any(len(cohort) < 6 for cohort in run.metrics.cohort[1:])

    x = flat(run.model(0)).expand(6, -1)
    c = torch.zeros_like(x)
    for row in run.metrics[1:].itertuples():
        graph = networkx.Graph(STAR_WITH_TAIL).subgraph(row.cohort)
        matrix = metropolis(graph, 6)
        y = train_each(clients, x, row.cohort)
        is_active = torch.tensor([[client in row.cohort] for client in range(6)])
        if tracking:
            x, c = (matrix @ (y + c)).where(is_active, x), matrix @ (c + y - x) - (y - x)
        else:
            x = matrix @ y
        assert row.consensus_distance == pytest.approx(float((x - x.mean(dim=0)).square().sum(dim=1).mean()))
        assert row.bytes_up == 2 * len(graph.edges) * MODEL_BYTES * (2 if tracking else 1)
        assert row.bytes_down == row.bytes_up
    torch.testing.assert_close(read_models(run, 6), x, rtol=0, atol=1e-10)
    torch.testing.assert_close(flat(run.model()), x.mean(dim=0), rtol=0, atol=1e-10)
    losses = [
        len(labels) * loops.loss_of((inputs, labels))(own) for (inputs, labels), own in zip(clients, x, strict=True)
    ]
    assert run.final["personal_test_loss"] == pytest.approx(float(sum(losses)) / 40)


@pytest.mark.parametrize("devices", [{}, {"devices.availability": 0.6}])
def test_compressed_gossip_is_choco(train, vectors, devices):
    config, clients = vectors()
    run = train(config | gossip(step=0.4), {"rounds": 5, "compression": {"kind": "topk", "share": 0.2}} | devices)
    x = public = flat(run.model(0)).expand(6, -1)
    for row in run.metrics[1:].itertuples():
        y = train_each(clients, x, row.cohort)
        is_active = torch.tensor([[client in row.cohort] for client in range(6)])
        largest = (y - public).abs().topk(9).indices
        public = public + is_active * torch.zeros_like(y).scatter(1, largest, (y - public).gather(1, largest))
        x = y + 0.4 * (metropolis(networkx.cycle_graph(6).subgraph(row.cohort), 6) @ public - public)
        assert row.bytes_up == len(row.cohort) * 2 * 9 * (4 + 8)
    torch.testing.assert_close(read_models(run, 6), x, rtol=0, atol=1e-10)


def test_compression_that_loses_nothing_is_plain_gossip(train, vectors):
    config = vectors()[0] | gossip()
    compressed = train(config, {"compression": {"kind": "topk", "share": 1.0}})
    torch.testing.assert_close(read_models(compressed, 6), read_models(train(config), 6), rtol=0, atol=1e-10)


def test_the_exponential_graph_equals_a_plain_loop(train, vectors):
    config, clients = vectors()
    run = train(config | gossip(topology="exponential"), {"rounds": 4})
    x = flat(run.model(0)).expand(6, -1)
    for stride in (1, 2, 4, 1):
        y = train_each(clients, x, range(6))
        x = (y + y.roll(stride, 0)) / 2
    torch.testing.assert_close(read_models(run, 6), x, rtol=0, atol=1e-10)
    assert run.final["bytes_up"] == run.final["bytes_down"] == 6 * MODEL_BYTES


def as_array(matrix, clients):
    return np.array([[matrix.get(i, {i: 1}).get(j, 0) for j in range(clients)] for i in range(clients)])


def test_the_exponential_graph_agrees_exactly_after_log2_rounds():
    matrices = [as_array(_graphs.weigh_exponential_graph(8, list(range(8)), number), 8) for number in (1, 2, 3)]
    assert (np.linalg.multi_dot(matrices) == 1 / 8).all()


@pytest.mark.parametrize(("topology", "degree"), [("ring", 2), ("torus", 4), ("regular", 3), ("exponential", None)])
def test_mixing_keeps_the_mean_whoever_is_away(topology, degree):
    rng = np.random.default_rng(0)
    neighbours = _graphs.link_clients(topology, 16, 3, rng) if degree else []
    assert all(len(linked) == degree for linked in neighbours)
    for number in range(1, 20):
        active = np.flatnonzero(rng.random(16) < 0.6).tolist()
        matrix = (
            _graphs.weigh_links(neighbours, active) if degree else _graphs.weigh_exponential_graph(16, active, number)
        )
        array = as_array(matrix, 16)
        np.testing.assert_allclose([array.sum(axis=0), array.sum(axis=1)], 1)
        assert array.min() >= 0


def test_a_ring_of_16_has_its_gap_and_a_redrawn_graph_a_new_one(train, quadratic):
    config = quadratic(range(16))
    assert train(config | gossip()).final["spectral_gap"] == pytest.approx(0.050747, abs=6e-7)
    assert train(config | gossip(topology="regular")).metrics.spectral_gap[1:].nunique() == 1
    assert train(config | gossip(topology="regular", redraw=True)).metrics.spectral_gap[1:].nunique() == 2


def test_a_client_sends_to_each_neighbour_on_its_own_link(train, vectors):
    config, _ = vectors()
    devices = {"seconds_per_example": 1, "up": MODEL_BYTES / 10, "down": MODEL_BYTES}
    run = train(config | gossip(topology=STAR_WITH_TAIL), {"rounds": 1, "devices": devices})
    assert run.final["sim_seconds"] == pytest.approx(2 * 3 + 3 * 11)  # the star's centre, and not the largest client


@pytest.mark.parametrize("header", ["", "from,to\n"])
def test_a_file_of_pairs_is_stored_with_the_run(train, quadratic, tmp_path, header):
    config = quadratic([0, 1, 4])
    (tmp_path / "graph.csv").write_text(f"{header}0,1\n1,2\n2,1\n")
    run = train(config | gossip(topology=str(tmp_path / "graph.csv")), {"rounds": 1})
    (tmp_path / "graph.csv").unlink()
    with pytest.raises(raysim.ConfigError, match="Python"):
        raysim.resume(run.path, {"rounds": 2})
    resumed = raysim.resume(
        run.path, {"rounds": 2, "task": config["task"], "model": config["model"]}, progress=False, report=False
    )
    assert outcome(resumed)[0] == outcome(train(config | gossip(topology=PATH)))[0]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a,b\n0,1\n", "no neighbour: '?2"),
        ("3,4\n0,1\n1,2\n", "no pair of clients"),
        ("a,b\n1,1\n", "with itself"),
        ("a,b\n0,1\n1,7\n", "no client '7'"),
        ("a,b,c\n0,1,2\n", "two columns"),
    ],
)
def test_a_mistaken_file_is_refused(train, quadratic, tmp_path, text, reason):
    (tmp_path / "graph.csv").write_text(text)
    with pytest.raises(raysim.RaysimError, match=reason):
        train(quadratic([0, 1, 4]) | gossip(topology=str(tmp_path / "graph.csv")))


def test_sums_on_disk_give_the_same_bits(train, vectors, monkeypatch):
    config = vectors()[0] | gossip(tracking=True)
    in_memory = outcome(train(config))
    monkeypatch.setattr("raysim.engine.server.sum_memory.MEMORY_BYTES", 2 * MODEL_BYTES)
    assert outcome(train(config)) == in_memory


def test_the_step_is_tuned_only_under_compression():
    from raysim.config.default_space import build_default_space

    def list_keys(*overrides):
        return set(build_default_space(raysim.load_config("quickstart", ["algorithm=gossip", *overrides])))

    assert list_keys() == {"client.lr"}
    assert list_keys("compression=sign") == {"client.lr", "algorithm.step"}


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"privacy": {"noise_multiplier": 1, "clip": 1, "assume_public": True}}, "gossip"),
        ({"secure": True}, "gossip"),
        ({"aggregation": "median"}, "gossip has no server"),
        ({"asynchrony": "fedasync"}, "gossip"),
        ({"server.cohort": 3}, "server.cohort"),
        ({"algorithm.topology": "torus"}, "a torus needs 9"),
        ({"algorithm.topology": "rnig"}, "is none of ring"),
        ({"algorithm.topology": "regular", "algorithm.degree": 6}, "algorithm.degree"),
        ({"algorithm.topology": [[0, 1], [2, 3], [4, 5]]}, "not connected"),
        ({"algorithm.topology": [["ann", "bo"]]}, "takes the clients' numbers"),
        ({"algorithm.degree": 3}, "would be ignored"),
        ({"algorithm.step": 0.5}, "would be ignored"),
        ({"compression": "sign", "algorithm.topology": "exponential"}, "cannot change"),
        ({"compression": "sign", "algorithm.tracking": True}, "no public copies"),
        ({"compression": {"kind": "sign", "error_feedback": False}}, "needs error_feedback"),
    ],
)
def test_what_gossip_cannot_do_is_refused(train, vectors, overrides, reason):
    with pytest.raises(raysim.ConfigError, match=reason):
        train(vectors()[0] | gossip(), overrides)
