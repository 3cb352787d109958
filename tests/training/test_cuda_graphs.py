"""The stacked path under a stand-in for CUDA graphs, which repeats operations at their addresses and runs no Python."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raysim.training.purity.inspection import Purity
from raysim.training.trainers import replays
from tests.support import outcome
from tests.training.equal_runs import ALL_TERMS, UNEQUAL, Mixed, assert_equal_runs


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value"
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        if self.replays == 1:  # unlike a real capture, the recording did the work
            return
        for function, args, kwargs, recorded in self.calls:
            for place, value in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if place is not None and place.data_ptr() != value.data_ptr():
                    place.copy_(value)


@pytest.fixture
def record_on_tapes(monkeypatch):
    def begin():
        tapes, init = [], replays.Replays.__init__
        monkeypatch.setattr(
            replays.Replays, "__init__", lambda it, *given: init(it, *given) or setattr(it, "_may_capture", True)
        )
        monkeypatch.setattr(replays, "_waits_for_device", lambda work: work())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: tapes.append(Tape()) or tapes[-1])
        monkeypatch.setattr(torch.cuda, "graph", lambda tape, pool: tape)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        for name in ("current_stream", "graph_pool_handle"):
            monkeypatch.setattr(torch.cuda, name, lambda: None)
        return tapes

    return begin


def test_replayed_steps_give_the_bits_of_direct_ones(train, record_on_tapes):
    overrides = ALL_TERMS | {"model": Mixed, "resources.path": "stacked", "rounds": 4, "client.lr_decay": 0.5}
    direct = outcome(train(UNEQUAL, overrides))
    tapes = record_on_tapes()
    assert outcome(train(UNEQUAL, overrides)) == direct
    assert sum(tape.replays - 1 for tape in tapes) >= 5


class Caching(Mixed):
    """Keeps a positional encoding from its first call. The next group's reset frees it."""

    encoding = None

    def forward(self, x):
        if self.encoding is None:
            self.encoding = torch.arange(8).to(x).sin()
        return super().forward(x + self.encoding)


class WarmingUp(Mixed):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x) * (1 if self.steps < 3 else 0.5)


@pytest.mark.parametrize("model", [Caching, WarmingUp])
def test_a_model_with_state_in_python_is_never_recorded(train, record_on_tapes, model):
    tapes = record_on_tapes()
    run = train(UNEQUAL, {"model": model, "resources.path": "stacked"})
    assert tapes == []
    assert outcome(run) == outcome(train(UNEQUAL, {"model": model, "resources.path": "plain"}))


def test_no_graph_reads_a_tensor_that_a_model_caches_only_on_its_gpu(train, record_on_tapes, monkeypatch):
    """The driver inspects a model on the CPU, where `self.table = self.table.to(x.device)` changes nothing."""
    monkeypatch.setattr("raysim.training.trainers.suitability.inspect_model", lambda *given: Purity())
    tapes = record_on_tapes()
    stacked, plain = (train(UNEQUAL, {"model": Caching, "resources.path": path}) for path in ("stacked", "plain"))
    assert stacked.settings["resources"]["path"] == "stacked"
    assert tapes == []
    assert_equal_runs(stacked, plain)
