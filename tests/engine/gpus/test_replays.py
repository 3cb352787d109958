"""Which steps a GPU would replay, what their recordings hold, and what happens when a capture fails."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import raysim
from raysim.training.trainers import replays
from tests.engine.gpus.pretend import pretend_gpu
from tests.support import write_splits
from tests.training.equal_runs import UNEQUAL, Mixed, assert_equal_runs


def with_dropout(input_shape, num_classes):
    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Dropout(0.5), nn.Linear(64, num_classes))


@pytest.mark.slow
def test_with_femnists_sizes_nine_steps_in_ten_are_replayed_within_the_budget(train, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(5.35, 0.38, 400).clip(16, 580).astype(int)  # FEMNIST's writers have 227 ± 89 examples
    columns = {"a": rng.random(sizes.sum()), "b": rng.random(sizes.sum()), "label": np.arange(sizes.sum()) % 3}
    source = write_splits(tmp_path / "data", train=columns | {"owner": np.repeat(range(400), sizes)})
    run_work, were_known, held = replays.Replays.run, [], []

    def count(self, key, *arguments, **options):
        were_known.append(key in self._recordings)
        run_work(self, key, *arguments, **options)
        held.append(sum(recording.nbytes for recording in self._recordings.values()))

    monkeypatch.setattr(replays.Replays, "run", count)
    resources = {"path": "stacked", "group_clients": 100, "group_examples": 65_536, "group_memory_mb": 16}
    config = {"rounds": 12, "data": {"source": source, "client": "owner", "test": 0.01}, "model": with_dropout}
    train(config, {"server.cohort": 100, "client.batch_size": 32, "resources": resources, "evaluation.every": 0})
    assert np.mean(were_known) >= 0.9
    assert 0 < max(held) <= 4 << 20


def test_the_recordings_that_were_used_last_are_kept():
    cache = replays.Replays(torch.device("cpu"), most_bytes=80)
    for key in "abacx":
        cache.run(key, [torch.zeros(100 if key == "x" else 10)], lambda recording: None, lambda recording: None)
    assert list(cache._recordings) == ["a", "c"]


def test_after_a_capture_that_fails_the_work_is_called_directly(monkeypatch, caplog):
    @contextlib.contextmanager
    def failing_capture(graph, pool=None):
        raise RuntimeError("operation not permitted when stream is capturing")
        yield

    stand_ins = {"graph": failing_capture, "stream": contextlib.nullcontext}
    for name in ("CUDAGraph", "graph_pool_handle", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        stand_ins[name] = lambda *arguments: None
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    seen = []
    with pretend_gpu():
        cache = replays.Replays(torch.device("cuda"), most_bytes=80)
        for value in range(3):
            cache.run("key", [torch.tensor(value)], lambda each: seen.append(int(each.arguments[0])), lambda each: None)
    assert seen == [0, 1, 2]
    assert caplog.text.count("could not be captured") == 1


class Noisy(raysim.Algorithm):
    """Its loss draws from the global generator, and reads a teacher."""

    def train_client(self, client, state):
        teacher = client.module(client.weights)

        def loss(outputs, batch):
            target = batch.through(teacher) + torch.randn_like(outputs)
            return client.mean_loss(outputs.mul_(0.9), batch) + 0.1 * (outputs - target).square().mean()

        return raysim.ClientUpdate(client.train(output_loss=loss))


@pytest.mark.parametrize(
    "overrides",
    [
        {"client.class_weights": "balanced", "client.label_smoothing": 0.1},
        {"client.mixup": 0.5, "client.loss": nn.MultiMarginLoss()},
        {"algorithm": Noisy},
        {"algorithm": "fedntd", "client.momentum": 0.5},
        {"client.optimizer": "adamw", "client.eps": 1e-3, "client.keep_state": True, "rounds": 3},
        {
            "client.optimizer": "torch.optim.Adagrad",
            "client.optimizer_options": {"eps": 1e-3},
            "client.keep_state": True,
        },
    ],
)
def test_stacked_takes_other_losses_and_optimizers(train, overrides):
    fast, plain = (
        train(UNEQUAL, overrides | {"model": Mixed, "resources.path": path}) for path in ("stacked", "plain")
    )
    assert fast.config.resources.path == "stacked"
    assert_equal_runs(fast, plain)


def test_an_error_in_a_loss_names_its_client(train):
    class Failing(raysim.Algorithm):
        def train_client(self, client, state):
            def loss(outputs, batch):
                return outputs.sum() * (1 / (client.id - 3))

            return raysim.ClientUpdate(client.train(output_loss=loss))

    with pytest.raises(raysim.TrainingError, match="ZeroDivisionError in round 1, on client 3"):
        train(UNEQUAL, {"model": Mixed, "algorithm": Failing, "server.cohort": 5, "resources.path": "stacked"})
