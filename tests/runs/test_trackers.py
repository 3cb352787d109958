"""With MLflow's local store and W&B's offline mode."""

import json
import time

import pytest

import raysim
from tests.support import StopAfter

SHORT = {"rounds": 4, "data.limit": 60, "checkpoint.every": 2, "evaluation.every": 2, "partition.clients": 3}


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    for name, value in {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)


def interrupted_and_resumed(train, path, logging):
    with pytest.raises(KeyboardInterrupt):
        train(SHORT, {"logging": logging}, out=path, callback=StopAfter(3))
    time.sleep(1)  # W&B names an offline folder by the second, and older releases write over it
    return raysim.resume(path, {"rounds": 5}, report=False, progress=False)


def in_a_study(folder):
    (folder / "trial" / "cells" / "000-a").mkdir(parents=True)
    record = {"format_version": 4, "cells": [{"folder": "000-a", "labels": {"method": "a"}}]}
    (folder / "trial" / "study.json").write_text(json.dumps(record))
    return folder / "trial" / "cells" / "000-a" / "seed-0"


def test_mlflow_gets_each_round_once_in_one_run_of_the_studys_experiment(train, tmp_path):
    mlflow, uri = pytest.importorskip("mlflow"), f"sqlite:///{tmp_path}/store.db"
    run = interrupted_and_resumed(train, in_a_study(tmp_path), {"mlflow": {"uri": uri}})
    client = mlflow.MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (tracked.info.status, tracked.info.run_name, tracked.data.params["client.lr"]) == (
        "FINISHED",
        "a / seed 0",
        "0.05",
    )
    for name in ("local_loss", "test_accuracy"):
        history = [(each.step, each.value) for each in client.get_metric_history(tracked.info.run_id, name)]
        assert history == list(run.metrics[name].dropna().items())


def test_wandb_gets_each_round_once_under_one_id_in_the_studys_group(train, tmp_path):
    wandb = pytest.importorskip("wandb")
    run = interrupted_and_resumed(train, in_a_study(tmp_path), {"wandb": True})
    wandb.teardown()
    records = [
        record for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(file)
    ]
    assert {(r.run.run_id, r.run.run_group) for r in records if r.HasField("run")} == {
        (run.record["tracked"]["wandb"]["id"], "trial")
    }
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert [row["_step"] for row in rows] == list(range(6))
    assert [row["local_loss"] for row in rows[1:]] == run.metrics.local_loss[1:].tolist()


def wandb_records(file):
    """A LevelDB log, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_a_tracker_that_fails_midway_leaves_a_notice_and_a_finished_run(train, tmp_path):
    pytest.importorskip("mlflow")

    def break_the_store(row):
        if row["round"] == 1:
            (tmp_path / "store.db").write_bytes(b"no database" * 999)

    run = train(SHORT, {"logging.mlflow.uri": f"sqlite:///{tmp_path}/store.db"}, callback=break_the_store)
    assert run.status == "finished"
    assert "logging.mlflow failed after round" in " ".join(run.notices)


def test_a_missing_extra_is_named_before_anything_is_written(train, tmp_path, monkeypatch):
    monkeypatch.setattr("raysim.runs.tracking.relay.find_spec", lambda name: None)
    with pytest.raises(raysim.ConfigError, match="raysim's extra `wandb`"):
        train(SHORT, {"logging.wandb": True}, out=tmp_path / "never")
    assert not (tmp_path / "never").exists()
