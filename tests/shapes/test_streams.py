import copy

import numpy as np
import pytest
import torch
from torch.nn import functional

import raysim
from raysim.data.streams import compute_forgetting
from tests.support import flat, outcome, write_splits

GROUPS = [range(2), range(2, 4), range(4, 6)]


class Census(raysim.Algorithm):
    """Records what each client trains on. An example's first input is its row."""

    def train_client(self, client, state):
        (batch,) = client.batches()
        SEEN[client.round, client.id] = dict(
            zip(batch.inputs[:, 0].int().tolist(), batch.targets.tolist(), strict=True)
        )
        return raysim.ClientUpdate(client.train())


SEEN = {}


@pytest.fixture
def census(train, tmp_path):
    """Runs three clients with 30 examples of ten even classes, and gives each round's examples with their labels."""

    def run(stream, **overrides):
        columns = {
            "x": [[float(row), 0.0] for row in range(90)],
            "label": np.arange(90) % 10,
            "owner": np.arange(90) // 30,
        }
        data = {
            "source": write_splits(tmp_path / "data", train=columns, test=columns),
            "client": "owner",
            "normalize": False,
        }
        config = {"rounds": stream["stages"], "data": data, "model": "mlp", "algorithm": Census, "client.lr": 1e-4}
        SEEN.clear()
        return train(config | {"stream": stream}, overrides), SEEN

    return run


def test_forgetting_on_the_worked_example():
    assert compute_forgetting([[0.9], [0.5, 0.8], [0.2, 0.4, 0.9]]) == pytest.approx(0.55)


@pytest.mark.parametrize("kind", ["classes", "concept"])
def test_one_stage_is_the_run_without_a_stream(train, kind):
    plain = outcome(train("quickstart", {"rounds": 2}))
    digest, rows = outcome(train("quickstart", {"rounds": 2, "stream": {"kind": kind, "stages": 1}}))
    assert digest == plain[0]
    assert all(row.items() >= plain_row.items() for row, plain_row in zip(rows, plain[1], strict=True))


def train_on_stage(model, teacher, data, stage, stream):
    group = GROUPS[stage]
    first = 0 if stream.get("loss_over") == "seen" else group.start
    is_kept = (data[1] >= group.start) & (data[1] < group.stop)
    inputs, labels = data[0][is_kept], data[1][is_kept]
    local = copy.deepcopy(model)
    optimizer = torch.optim.SGD(local.parameters(), lr=0.3)
    for _ in range(2 if len(labels) else 0):
        optimizer.zero_grad()
        logits = local(inputs)
        loss = functional.cross_entropy(logits[:, first : group.stop], labels - first)
        if stream.get("lwf") and stage:
            soft = (teacher(inputs)[:, : group.start] / 2).softmax(dim=1).detach()
            loss = loss - 3 * (soft * (logits[:, : group.start] / 2).log_softmax(dim=1)).sum(dim=1).mean()
        loss.backward()
        optimizer.step()
    return len(labels), flat(local)


@pytest.mark.parametrize("stream", [{}, {"loss_over": "seen"}, {"lwf": True}])
def test_a_stream_of_classes_equals_a_plain_loop(train, vectors, stream):
    config, clients = vectors(sizes=(2, 12, 20, 9), classes=6)
    run = train(config, {"rounds": 6, "evaluation.every": 0, "stream": {"kind": "classes", "stages": 3} | stream})
    rows = run.metrics.set_index("round")
    inputs, labels = map(torch.cat, zip(*clients, strict=True))

    model = run.model(0)
    accuracies = []
    for stage, group in enumerate(GROUPS):
        teacher = copy.deepcopy(model)
        for number in (2 * stage + 1, 2 * stage + 2):
            sizes, models = zip(*(train_on_stage(model, teacher, data, stage, stream) for data in clients), strict=True)
            mean = sum(size * trained for size, trained in zip(sizes, models, strict=True)) / sum(sizes)
            torch.nn.utils.vector_to_parameters(mean, model.parameters())
            assert rows.cohort[number] == np.flatnonzero(sizes).tolist()
            downloads = 2 if stream.get("lwf") and stage and number % 2 else 1
            assert rows.bytes_down[number] == downloads * rows.bytes_up[number]
        is_right = (model(inputs)[:, : group.stop].argmax(dim=1) == labels).double()
        accuracies.append([float(is_right[labels // 2 == old].mean()) for old in range(stage + 1)])
        assert rows.test_accuracy[number] == pytest.approx(float(is_right[labels < group.stop].mean()))
        assert rows.test_average_accuracy[number] == pytest.approx(np.mean(accuracies[-1]))
    torch.testing.assert_close(flat(run.model()), flat(model), rtol=0, atol=1e-10)
    (a00,), (a10, a11), (a20, a21, _) = accuracies
    assert run.final["test_forgetting"] == pytest.approx((max(a00, a10) - a20 + a11 - a21) / 2)
    assert min(map(len, rows.cohort[1:])) < 4


@pytest.mark.parametrize("stream", [{}, {"lwf": True}])
def test_the_fast_path_masks_the_classes_too(train, stream):
    config = ["quickstart", {"rounds": 3, "stream": {"kind": "classes", "stages": 3} | stream}]
    fast = train(config)
    assert fast.config.resources.path != "plain"
    torch.testing.assert_close(
        flat(fast.model()), flat(train(config, {"resources.path": "plain"}).model()), rtol=0, atol=1e-4
    )


def test_a_memory_holds_only_examples_that_the_client_has_kept(census):
    _, seen = census({"kind": "classes", "stages": 5, "memory": 4})
    for client in range(3):
        for stage in range(1, 5):
            examples = seen[stage + 1, client]
            remembered = {row for row, label in examples.items() if label < 2 * stage}
            assert len(remembered) == 4 and len(examples) == 4 + 6
            assert remembered <= seen[stage, client].keys()


def test_concepts_swap_the_labels_of_disjoint_parts(census):
    concepts = [[0, 0, 0], [1, 0, 2], [1, 3, 0]]
    _, seen = census({"kind": "concept", "stages": 3, "concepts": concepts})
    for client in range(3):
        assert sorted(row for number in (1, 2, 3) for row in seen[number, client]) == list(
            range(30 * client, 30 * client + 30)
        )
        for stage, row_of_concepts in enumerate(concepts):
            k = row_of_concepts[client]
            swaps = {2 * k - 1: 2 * k, 2 * k: 2 * k - 1} if k else {}
            assert all(label == swaps.get(row % 10, row % 10) for row, label in seen[stage + 1, client].items())


class Perfect(torch.nn.Module):
    """Reads the label of concept 0 from the row."""

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(10))

    def forward(self, inputs):
        return 10 * functional.one_hot(inputs[:, 0].long() % 10, 10) + self.bias


@pytest.mark.parametrize("together", [False, True])
def test_a_perfect_model_of_the_first_concept_ends_at_80_percent(census, together):
    run, _ = census({"kind": "concept", "stages": 6, "together": together}, model=Perfect)
    accuracies = run.metrics.test_accuracy.round(6).tolist()
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[1] == 1 and accuracies[-1] == 0.8
    assert (len(set(accuracies)) == 2) == together


class OwnLoss(raysim.Algorithm):
    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train(output_loss=lambda outputs, batch: outputs.square().mean()))


def test_more_rounds_extend_the_last_stage(train):
    config = ["quickstart", {"stream": {"kind": "classes", "stages": 2}}]
    resumed = raysim.resume(train(config, {"rounds": 2}).path, {"rounds": 4}, progress=False, report=False)
    assert outcome(resumed)[0] == outcome(train(config, {"rounds": 4, "stream.rounds": 2}))[0]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"rounds": 3}, "at least as many rounds"),
        ({"stream.stages": 11}, "more than the 10 classes"),
        ({"stream.stages": 10}, "a loss over that alone is 0"),
        ({"stream.memory": 5, "stream.loss_over": "current"}, "would mask"),
        ({"stream.lwf": True, "algorithm": "scaffold"}, "goes with no other method"),
        ({"stream.together": True}, "stream.together"),
        ({"stream": {"kind": "concept", "stages": 1, "concepts": [[0]]}}, "row 1 has 1 concepts"),
        ({"stopping.patience": 2}, "no round is the best"),
        ({"asynchrony": "fedasync"}, "another stage"),
        ({"algorithm": OwnLoss}, "stream.kind: it would be ignored"),
        ({"privacy": {"unit": "example", "noise_multiplier": 1, "clip": 1, "assume_public": True}}, "does not cover"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(train, overrides, reason):
    with pytest.raises(raysim.ConfigError, match=reason):
        train(["quickstart", {"stream": "classes"}], overrides)
