"""Handing a raysim run's model, data, cohorts and first weights to other simulators."""

import inspect
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import ROOT, Measured, measured

import raysim
from raysim.data.clients.blocks import BlockReader, LocalBlocks
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.work.worker import Worker
from raysim.metrics.scores import TOKENS
from raysim.training.evaluation import evaluate

PEERS = Path(__file__).parent / "peers"
NAMES = ("pfl", "flower", "plain")


def export(run: raysim.Run, experiment: Experiment, data: FederatedData, folder: Path) -> None:
    decoded, rows, build = data.clients.data, data.clients.rows, experiment.model.build
    raw = decoded.take(rows)
    if run.data.is_text:
        inputs, labels = (
            raw[:, :-1].clip(0).astype(np.int64),
            np.where(raw[:, 1:] < 0, -100, raw[:, 1:]).astype(np.int64),
        )
    else:
        inputs, labels = run.preprocess(raw).numpy(), decoded.labels[rows].astype(np.int64)
    np.save(folder / "inputs.npy", inputs)
    np.save(folder / "labels.npy", labels)
    torch.save(run.model(0).state_dict(), folder / "initial.pt")
    spec = {
        **_describe_builder(build, run.data.is_text),
        "is_text": run.data.is_text,
        "cohorts": run.metrics.cohort[1:].tolist(),
        "offsets": data.clients.offsets.tolist(),
        "lr": run.config.client.lr,
        "batch_size": run.config.client.batch_size,
    }
    (folder / "workload.json").write_text(json.dumps(spec))


def _describe_builder(build: partial, is_text: bool) -> dict[str, Any]:
    """Return the function by which a peer builds the model, and its arguments."""
    if is_text:
        return {"builder": ["workload", "build_language_model"], "arguments": build.args[0]}
    function = build.func
    is_built_in = function.__module__.startswith("raysim.")
    module = function.__module__ if is_built_in else Path(inspect.getfile(function)).stem
    arguments = inspect.signature(function).bind(*build.args, **build.keywords).arguments
    return {"builder": [module, function.__name__], "arguments": arguments}


def run_peer(name: str, python: Path, folder: Path) -> tuple[list[float], Measured]:
    """Each round's seconds, and the whole command. pfl gets a process for each core, or one for a GPU."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={os.cpu_count()}", "--master-addr=127.0.0.1"]
    arguments = {
        "pfl": [*([] if torch.cuda.is_available() else torchrun), PEERS / "with_pfl.py"],
        "flower": [PEERS / "with_flower.py"],
        "plain": [PEERS / "plain_loop.py"],
    }
    search_path = os.pathsep.join(map(str, filter(None, (PEERS, PEERS.parent, ROOT, os.environ.get("PYTHONPATH")))))
    process = measured([python, *arguments[name], folder], {"PYTHONPATH": search_path}, interval=2)
    return json.loads((folder / "seconds.json").read_text()), process


def agreement(run: raysim.Run, folder: Path) -> float:
    """The cosine between the peer's and raysim's whole change of the weights. Batches and dropout differ."""
    start, theirs = (torch.load(folder / name, "cpu", weights_only=True) for name in ("initial.pt", "final.pt"))
    ours = dict(run.model().named_parameters())
    changes = (torch.cat([(end[name].detach() - start[name]).flatten() for name in ours]) for end in (ours, theirs))
    return torch.cosine_similarity(*(change.double() for change in changes), dim=0).item()


def final_loss(experiment: Experiment, data: FederatedData, folder: Path) -> float:
    """Of the model that a peer left, on raysim's test examples."""
    test = data.evaluation["test"]
    worker = Worker(experiment, BlockReader(LocalBlocks([test]), 0))
    worker.global_model.model.module.load_state_dict(torch.load(folder / "final.pt", weights_only=True))
    (folder / "final.pt").unlink()
    examples = worker.blocks.examples(test.index.span(0, test.index.examples))
    values = evaluate(worker.global_model, examples, worker.workload.evaluation_batch)
    return float(values["loss"].sum() / (values[TOKENS].sum() if TOKENS in values else test.index.examples))
