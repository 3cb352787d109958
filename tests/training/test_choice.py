"""Choosing a trainer: each judges itself, and the chooser knows none by name."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import raysim
from raysim.training import steps
from raysim.training.requests import Request
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers import registry
from raysim.training.trainers.base import GroupSize, Prepared, TrainingFacts, Unsupported
from raysim.training.trainers.choice import choose_trainer
from raysim.training.trainers.compiled import CompiledTrainer

MODEL = SimpleNamespace(weights=SimpleNamespace(parameters=torch.zeros(1).expand(1 << 22)), is_built_in=True)


def facts_of(overrides=None, **facts):
    config = raysim.load_config({"resources": {"gpus_per_worker": 0, "threads": 1}}, overrides or {})
    dry_run = SimpleNamespace(requests=[None], failure=None, uses_module=False, holds_copies=False)
    return replace(TrainingFacts(config, None, None, 10, 100, None, dry_run, "Method", False, False), **facts)


def trainer_answering(path, answer):
    return type(path, (registry.REFERENCE,), {"path": path, "prepare": classmethod(lambda *_: answer)})


def test_the_first_trainer_that_prepares_is_chosen_and_only_notable_refusals_are_told(monkeypatch):
    answers = {
        "picky": Unsupported("dislikes it", is_notable=True),
        "quiet": Unsupported("lacks a layer"),
        "new": Prepared(MODEL, {"teacher": MODEL}, GroupSize(70, 7), ("Hello.",)),
        "late": Prepared(MODEL, {}, GroupSize(1, 1)),
    }
    monkeypatch.setitem(registry.PREFERRED, "cpu", [trainer_answering(*entry) for entry in answers.items()])
    choice = choose_trainer(MODEL, {}, facts_of())
    assert (choice.path, choice.group_examples, choice.group_clients) == ("new", 70, 7)
    assert choice.notices == ("The picky path dislikes it. So the path is new.", "Hello.")
    assert list(choice.other_models) == ["teacher"]
    assert list(choice.rejections) == ["picky", "quiet"]


def test_a_group_is_smaller_where_single_updates_travel_unless_the_config_gives_its_size():
    plain = {"resources.path": "plain"}
    assert choose_trainer(MODEL, {}, facts_of(plain)).group_clients == 32
    assert choose_trainer(MODEL, {}, facts_of(plain, sends_single_updates=True)).group_clients == 4
    fixed = facts_of(plain | {"resources.group_clients": 9}, sends_single_updates=True)
    assert choose_trainer(MODEL, {}, fixed).group_clients == 9


@pytest.mark.parametrize(
    ("multiplications", "examples"), [(200_000, 3072), (2_000_000, 512), (17_000_000, 256), (1 << 30, 32), (1 << 40, 1)]
)
def test_a_compiled_group_is_smaller_the_more_an_example_costs(multiplications, examples):
    assert CompiledTrainer.find_group_size(multiplications).examples == examples


@pytest.mark.parametrize("path", ["compiled", "low_rank", "stacked"])
def test_a_trainer_refuses_an_optimizer_setting_that_it_does_not_know(monkeypatch, path):
    monkeypatch.setattr(steps, "_ALL_SETTINGS", steps._ALL_SETTINGS | {"novel"})
    monkeypatch.setattr(steps, "_list_other_settings", steps._list_other_settings.__wrapped__)  # without its cache
    request = Request([0] * 4, 0, 1, 4, False, None, None, LocalOptimizer(0.1))
    for is_on in (False, True):
        monkeypatch.setattr(LocalOptimizer, "novel", is_on, raising=False)
        assert registry.TRAINERS[path].accepts(request) is not is_on
