"""Six small tuning problems, and a cache of their runs' curves."""

import contextlib
import hashlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import raysim
from raysim.core.files import write_atomically
from raysim.engine.transport.backend import LocalBackend
from raysim.tuning.data_cache import DataCache
from raysim.tuning.execution import SteppedRun

ROUNDS = 36
# Every setting that is tuned starts from raysim's default, which was not chosen for these problems.
COMMON = {
    "rounds": ROUNDS,
    "data.validation": 0.25,
    "client.batch_size": 20,
    "server.cohort": 4,
    "evaluation": {"limit": 500, "train_limit": 0},
    "checkpoint.every": 0,
    "resources": {"workers": 0, "gpus_per_worker": 0},
}
CLIENT_RATES = {"client.lr": {"log": [1e-3, 1]}}
SGD_RATES = CLIENT_RATES | {"server.lr": {"log": [0.1, 10]}}


@dataclass(frozen=True)
class Problem:
    name: str
    base: dict[str, Any]
    space: dict[str, Any]


def problems_for_choosing(data: Path) -> list[Problem]:
    """Return the three problems on which the search's defaults are chosen."""
    return [
        Problem(
            "FedAvg, digits, Dirichlet 0.1",
            _digits({"kind": "dirichlet", "alpha": 0.1}),
            SGD_RATES,
        ),
        Problem(
            "FedProx, MNIST, shards",
            _mnist(data, {"kind": "shards"}) | {"client.optimizer": "proximal"},
            SGD_RATES | {"client.mu": {"log": [1e-3, 1]}},
        ),
        Problem(
            "FedAdam, digits, 3 classes a client",
            _digits({"kind": "classes", "classes_per_client": 3}) | {"server.optimizer": "adam"},
            CLIENT_RATES
            | {"server.lr": {"log": [1e-4, 0.1]}}
            | {"client.momentum": {"uniform": [0, 0.9]}, "server.beta1": {"uniform": [0, 0.95]}},
        ),
    ]


def held_out_problems(data: Path) -> list[Problem]:
    """Return the three problems that are only reported. No default may be chosen by looking at them."""
    writers = {"source": str(data / "femnist"), "label": "character", "client": "writer_id", "max_clients": 12}
    return [
        Problem(
            "SCAFFOLD, digits, shards",
            _digits({"kind": "shards"}) | {"algorithm": "scaffold"},
            SGD_RATES,
        ),
        Problem(
            "FedDyn, MNIST, Dirichlet 0.3",
            _mnist(data, {"kind": "dirichlet", "alpha": 0.3}) | {"algorithm": "feddyn"},
            CLIENT_RATES | {"algorithm.alpha": {"log": [1e-3, 1]}, "client.momentum": {"uniform": [0, 0.9]}},
        ),
        Problem(
            "FedAvgM, FEMNIST, writers",
            {"data": writers, "model": "linear", "server.optimizer": "momentum", "client.steps": 2},
            CLIENT_RATES
            | {"server.lr": {"log": [0.01, 3]}}
            | {"server.momentum": {"uniform": [0, 0.95]}, "client.weight_decay": {"uniform": [0, 0.1]}},
        ),
    ]


def _digits(partition: dict[str, Any]) -> dict[str, Any]:
    return {"data.source": "digits", "model": "mlp", "partition": partition | {"clients": 30}}


def _mnist(data: Path, partition: dict[str, Any]) -> dict[str, Any]:
    examples = {"source": str(data / "mnist"), "limit": 1200}
    return {"data": examples, "model": "linear", "partition": partition | {"clients": 30}}


class Curves:
    """Runs configs in this process, and keeps each round's validation accuracy in a folder."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder

    def scores(self, config: raysim.Config) -> Iterator[float | None]:
        """Yield the score of each round from round 0, and None once the run has diverged.

        Rounds are run only as they are asked for, and only if the cache lacks them.
        """
        config = raysim.load_config(config, {"evaluation.every": 1})
        name = hashlib.sha256(json.dumps(config.to_dict(), sort_keys=True).encode()).hexdigest()
        file = self._folder / f"{name}.json"
        scores = json.loads(file.read_text()) if file.exists() else []
        yield from scores
        if len(scores) > config.rounds or None in scores:
            return
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            stack.callback(lambda: write_atomically(file, json.dumps(scores)))
            run = SteppedRun(config, Path(scratch, "run"), LocalBackend(), DataCache(), "validation")
            stack.callback(run.close)
            while len(scores) <= config.rounds and None not in scores:
                try:
                    scores.append(run.advance_to(len(scores))["validation_accuracy"])
                except raysim.DivergedError:
                    scores.append(None)
                yield scores[-1]
