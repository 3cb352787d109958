import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import raysim
from tests import reference
from tests.quadratic import HalfSquare
from tests.support import flat, write_splits


def vertical(**settings):
    return {"algorithm": {"name": "vertical", **settings}}


@pytest.fixture
def patients(tmp_path):
    """The label needs `dose` and `weight` together."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.normal(size=400), "ward": rng.choice(list("abc"), 400)})
    table["weight"] = rng.normal(size=400)
    table["label"] = np.where(table.dose + table.weight > 0, "ill", "well")
    table.to_csv(tmp_path / "patients.csv", index=False)
    return {"rounds": 2, "model": "mlp", "data": {"source": tmp_path / "patients.csv"}} | vertical(embedding=8)


def test_the_worked_example(train, tmp_path, monkeypatch):
    def weight_of_one(input_shape, num_classes):
        layer = nn.Linear(1, 1, bias=False).double()
        nn.init.ones_(layer.weight)
        return layer

    def start_at_a_half(layer):
        nn.init.constant_(layer.weight, 0.5)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)

    monkeypatch.setattr(nn.Linear, "reset_parameters", start_at_a_half)
    columns = {"x": [[1.0, 2.0]], "label": [1.0]}
    data = {"source": write_splits(tmp_path / "data", train=columns, test=columns), "normalize": False}
    config = {"rounds": 1, "task": HalfSquare, "data": data, "model": weight_of_one, "client": {"lr": 0.1}}
    assert flat(train(config | vertical(embedding=1)).model())[:4] == pytest.approx([0.975, 0.95, 0.45, 0.4])


def test_it_equals_the_protocol_with_optimizers_that_keep_their_state(train, vectors):
    config, (data,) = vectors(sizes=[30])
    del config["data"]["client"]
    overrides = {
        "client": {"optimizer": "adam", "lr": 0.01, "batch_size": 8},
        "partition.parties": 3,
        "data.input": "x",
    }
    run = train(config | vertical(embedding=6), overrides)

    def train_parties(model, columns):
        optimizers = [torch.optim.Adam(owner.parameters(), lr=0.01) for owner in (model.head, *model.parties)]
        for rows in (rows for number in (1, 2, 3) for rows in reference.batches(30, 8, number, 0, epochs=2)):
            model.zero_grad()
            sent = [network(data[0][rows][:, held]) for network, held in zip(model.parties, columns, strict=True)]
            received = [embedding.detach().requires_grad_() for embedding in sent]
            functional.cross_entropy(model.head(torch.cat(received, dim=1)), data[1][rows]).backward()
            torch.autograd.backward(sent, [embedding.grad for embedding in received])
            for optimizer in optimizers:
                optimizer.step()
        return flat(model)

    torch.testing.assert_close(flat(run.model()), train_parties(run.model(0), [[0, 1], [2], [3]]), rtol=0, atol=1e-10)
    assert run.final["bytes_up"] == run.final["bytes_down"] == 3 * 60 * 6 * 8


def test_the_report_shows_what_each_party_gains(train, patients):
    overrides = {
        "partition.columns": [["dose", "ward"], ["weight"]],
        "rounds": 10,
        "client": {"optimizer": "adam", "lr": 0.003},
    }
    run = train(patients, overrides, report=True)
    together, alone = run.final["test_accuracy"], run.final["party_1_alone_test_accuracy"]
    assert together > 0.9 and alone < 0.85
    report = (run.path / "report.html").read_text()
    assert "dose, ward" in report and f"{100 * (together - alone):+.1f} [+" in report
    assert flat(train(patients, overrides | {"algorithm.baselines": False}).model()).equal(flat(run.model()))

    table = pd.read_csv(patients["data"]["source"])
    is_right = run.predict(table).prediction == table.label
    assert is_right[run.test_rows].mean() == pytest.approx(together)


def test_one_hot_columns_stay_together_and_images_are_cut_into_strips(train, patients):
    def list_widths(run):
        return [next(party.parameters()).shape[1] for party in run.model().parties]

    assert list_widths(train(patients, {"partition.parties": 3})) == [1, 3, 1]
    strips = train({"rounds": 1, "model": "mlp", "data": "digits", "partition.parties": 3} | vertical())
    assert list_widths(strips) == [24, 24, 16]
    image = torch.zeros(1, 1, 8, 8)
    seen = []
    model = strips.model()
    model.parties[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(image + torch.arange(8))
    assert seen[0][0, 0].tolist() == [[3, 4, 5]] * 8


def test_a_party_gets_its_columns_in_the_order_of_its_list(train, patients):
    model = train(patients, {"partition.columns": [["weight", "dose"], ["ward"]]}).model()
    seen = []
    model.parties[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    model(torch.arange(5.0)[None])
    assert seen == [[[4, 0]]]


def test_a_regression_has_its_gains_in_the_report_too(train, patients):
    run = train(patients, {"task": "regression", "data.label": "weight"}, report=True)
    report = (run.path / "report.html").read_text()
    assert "together minus alone" in report and f"{run.final['party_1_alone_test_loss']:.3g}" in report


def test_a_step_takes_as_long_as_the_slowest_party(train, patients, tmp_path):
    (tmp_path / "devices.csv").write_text("client,seconds_per_example,up\n0,1,32\n1,0.5,8\n")
    run = train(patients, {"rounds": 1, "devices.trace": tmp_path / "devices.csv"})
    examples = run.final["bytes_up"] / (2 * 32)
    assert run.final["sim_seconds"] == pytest.approx(examples * (0.5 + 4))


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"partition.columns": [["dose"], ["wieght"]]}, "'wieght' is no feature.*weight"),
        ({"partition.columns": [["dose"], ["dose", "ward"]]}, "listed twice"),
        ({"partition.columns": [["dose"], ["label"]]}, "'label' is no feature"),
        ({"partition.parties": 4}, "more than the 3 columns"),
        ({"partition.kind": "dirichlet"}, "partition.kind"),
        ({"algorithm": "fedopt", "partition.kind": "vertical"}, "algorithm.name=vertical"),
        ({"server.cohort": 2}, "server.cohort"),
        ({"client.clip": 1}, "client.clip"),
        ({"selection": "by_size"}, "all the parties"),
        ({"asynchrony": "fedasync"}, "vertical"),
        ({"compression": "sign"}, "send embeddings"),
        ({"privacy": {"unit": "example", "noise_multiplier": 1, "clip": 1, "assume_public": True}}, "send embeddings"),
        ({"model": lambda: nn.LazyLinear(2)}, "algorithm.embedding=8"),
    ],
)
def test_what_vertical_training_cannot_do_is_refused(train, patients, overrides, reason):
    with pytest.raises(raysim.ConfigError, match=reason):
        train(patients, overrides)
