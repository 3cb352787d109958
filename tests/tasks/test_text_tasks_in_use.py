"""Tagging and seq2seq with the rest of raysim: the methods, pretraining, workers, resumes and stopping."""

import pytest

import raysim
from tests import sequences, tiny
from tests.methods import METHODS
from tests.support import StopAfter, outcome, write_splits

pytestmark = pytest.mark.slow
MAIN_METRICS = {"token_classification": "entity_f1", "seq2seq": "accuracy"}
UNSUITED_METHODS = {"fedgkt", "fedlc", "fedntd", "fedrs", "moon", "fedbn", "feddf", "fedmd", "fedproto", "heterofl"}


@pytest.fixture(scope="module", params=list(MAIN_METRICS))
def config(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "seq2seq":
        model, columns = sequences.save_encoder_decoder(folder / "model"), sequences.paired_columns(18)
    else:
        model, columns = sequences.save_encoder(folder / "model"), sequences.tagged_columns(18)
    columns["site"] = ["east", "north", "south"] * 6
    data = {"source": write_splits(folder / "data", train=columns, test=columns), "client": "site"}
    return tiny.config(model, data, task=request.param, partition={})


@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_or_refuses_the_task(train, config, method):
    if method == "split" and config["task"] == "seq2seq":  # the decoder reads the targets, so two tensors would cross
        with pytest.raises(raysim.ConfigError, match=r"^algorithm\.cut: "):
            train(config, {"algorithm": method})
        return
    if method in UNSUITED_METHODS:
        with pytest.raises(raysim.ConfigError, match=r"^(algorithm|model)\.name: "):
            train(config, {"algorithm": method, "data.public": 0.2})
        return
    run = train(config, {"algorithm": method})
    losses = run.metrics["personal_test_loss" if "personal_test_loss" in run.final else "test_loss"]
    assert 0 < losses[1] != losses[0]


@pytest.mark.parametrize("overrides", [{"client.mixup": 0.2}, {"adversary": "label_flip"}, {"adversary": "backdoor"}])
def test_what_needs_a_class_for_each_example_is_refused(train, config, overrides):
    with pytest.raises(raysim.ConfigError, match=next(iter(overrides))):
        train(config, overrides)


def test_pretraining_lowers_the_first_loss(train, config):
    starts = [{"model.init": init, "data.public": 0.5, "rounds": 0} for init in ("random", "public_data")]
    at_random, pretrained = (train(config, overrides).final["test_loss"] for overrides in starts)
    assert pretrained < at_random


def test_workers_and_a_resume_give_the_same_bits(train, config, tmp_path, warm_ray):
    overrides = {"rounds": 2, "checkpoint.every": 1, "model.lora": True}
    whole = train(config, overrides)
    with pytest.raises(KeyboardInterrupt):
        train(config, overrides, out=tmp_path / "stopped", callback=StopAfter(1))
    resumed = raysim.resume(tmp_path / "stopped", {"resources.workers": 2}, progress=False, report=False)
    assert outcome(resumed.path) == outcome(whole.path)


def test_stopping_follows_the_tasks_own_metric(train, config):
    run = train(config, {"stopping.patience": 1, "data.validation": 0.3})
    assert run.record["watched"] == {"key": f"validation_{MAIN_METRICS[config['task']]}", "mode": "max"}
