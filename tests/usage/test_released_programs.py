"""Programs that were written against an earlier release."""

import importlib
import shutil
from operator import attrgetter

import pytest
import torch

import raysim
from raysim import moved
from raysim.data.readers.json_files import read_json_lines, read_leaf
from tests.stored.make_signatures import arguments
from tests.support import ROOT, outcome

STORED = ROOT / "tests" / "stored"


def test_every_released_module_imports_and_a_moved_one_is_its_successor():
    for name in (STORED / "modules-0.2.0.txt").read_text().split():
        assert importlib.import_module(f"raysim.{name}").__name__ == f"raysim.{moved.HOMES.get(name, name)}"


def test_every_released_call_of_a_public_name_is_still_accepted():
    for name, *released in map(str.split, (STORED / "signatures-0.2.0.txt").read_text().splitlines()):
        if name == "Algorithm.weighing":  # only the engine called it; a method that has one is tested below
            continue
        now = arguments(attrgetter(name)(raysim))
        in_order = [each.rstrip("=") for each in released if each[0] != ":"]
        assert [each.rstrip("=") for each in now[: len(in_order)]] == in_order, name
        was, is_now = ({each.strip(":="): each.endswith("=") for each in listed} for listed in (released, now))
        assert was.keys() <= is_now.keys(), name
        assert all(is_optional or was.get(each) is False for each, is_optional in is_now.items()), name


def test_names_that_left_their_module_import_from_it():
    actors, starts = map(importlib.import_module, ("raysim.engine.actors", "raysim.models.starts"))
    assert actors.Briefing.__module__ == "raysim.engine.transport.hosts"
    assert starts.find_start.__module__ == "raysim.runs.starts"
    assert not hasattr(starts, "start_of")


def test_the_json_readers_need_only_a_path(tmp_path):
    (lines := tmp_path / "rows.jsonl").write_text('{"y": 4}\n{"y": 7}\n')
    (leaf := tmp_path / "leaf.json").write_text('{"users": ["a"], "user_data": {"a": {"x": [1, 2], "y": [4, 7]}}}')
    for part in read_json_lines(lines), read_leaf(leaf):
        assert [batch["y"].to_pylist() for batch in part.batches(["y"])] == [[4, 7]]


class Weighed(raysim.Algorithm):
    def weighing(self):
        return lambda client, steps: (1.0, {})

    def train_client(self, client, state):
        return raysim.ClientUpdate(client.train_for_delta())


def test_a_method_that_offers_a_weighing_gives_fedavgs_bits(train):
    config = {"rounds": 2, "data.limit": 60, "evaluation": {"limit": 20, "train_limit": 0}}
    assert outcome(train(config, {"algorithm": {"name": Weighed}})) == outcome(train(config))


def test_planned_steps_are_the_batches_that_training_takes(train):
    def seen_by(look):
        seen = []

        class Looking(raysim.Algorithm):
            def train_client(self, client, state):
                seen.append(look(client))
                return raysim.ClientUpdate(client.train())

        train({"rounds": 1, "data.limit": 60, "client": {"epochs": 2, "batch_size": 4}, "algorithm": {"name": Looking}})
        return seen

    plans, batches = seen_by(raysim.Client.planned_steps), seen_by(raysim.Client.training_batches)
    assert plans
    for plan, taken in zip(plans, batches, strict=True):
        assert plan.lengths == [len(batch) for batch in taken]
        assert plan.order.tolist() == torch.cat([batch.indices for batch in taken]).tolist()
        assert len(plan.order) == 2 * len(plan.data)


@pytest.mark.parametrize(
    ("name", "kind", "own"), [("scaffold", "Scaffold", {}), ("fedgkt", "FedGKT", {"server_model": "resnet11"})]
)
def test_a_copy_of_a_released_method_gives_the_built_in_ones_bits(train, tmp_path, name, kind, own):
    file = shutil.copy(STORED / f"{name}-0.2.0.py.txt", tmp_path / "copied.py")
    config = {"rounds": 2, "data.limit": 60, "evaluation": {"limit": 20, "train_limit": 0}, "resources.path": "plain"}
    copied, built_in = (train(config, {"algorithm": {"name": each, **own}}) for each in (f"{file}:{kind}", name))
    assert outcome(copied) == outcome(built_in)
