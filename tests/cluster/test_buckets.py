"""Runs, searches, studies and data in a bucket, against a real S3 server."""

import http.server
import json
import threading

import pytest
import torch
from pyarrow import fs

import raysim
from raysim.storage import buckets
from tests.cluster.conftest import s3_files
from tests.support import StopAfter, command, flat, outcome, vector_clients

DYN = {
    "base": "quickstart",
    "rounds": 6,
    "model": "linear",
    "algorithm": "feddyn",
    "checkpoint": {"every": 2},
    "resources": {"workers": 0},
}
QUIET = {"progress": False, "report": False}


def keys_under(url):
    prefix = url.removeprefix("s3://")
    found = s3_files().get_file_info(fs.FileSelector(prefix, recursive=True))
    return {info.path[len(prefix) + 1 :] for info in found if info.is_file and not info.base_name.startswith(".")}


def same_run(url, expected):
    run = raysim.load(url)
    run.model()
    return outcome(run) == outcome(expected)


@pytest.mark.slow
def test_a_run_continues_from_the_bucket_after_its_machine_is_lost(train, bucket, lose_working_copies):
    expected = train(DYN)
    with pytest.raises(KeyboardInterrupt):
        train(DYN, out=bucket, callback=StopAfter(3))
    lose_working_copies()
    assert raysim.load(bucket).status == "interrupted"
    assert raysim.resume(bucket, progress=False).location == bucket
    lose_working_copies()
    assert same_run(bucket, expected)
    assert torch.equal(flat(raysim.load(bucket).model(4)), flat(expected.model(4)))
    files = {str(path.relative_to(expected.path)) for path in expected.path.rglob("[!.]*") if path.is_file()}
    assert keys_under(bucket) == files | {"report.html"}


@pytest.mark.parametrize("operations", range(15, 25, 3))
def test_an_upload_that_stops_anywhere_leaves_a_whole_checkpoint(
    train, bucket, lose_working_copies, monkeypatch, operations
):
    each, left = buckets.Remote._each, [operations]

    def failing(remote, verb, action, names):
        names = list(names)
        left[0] -= 1
        each(remote, verb, action, names if left[0] > 0 else names[: len(names) // 2 * (left[0] == 0)])
        if left[0] <= 0:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(buckets.Remote, "_each", failing)
        train(DYN, out=bucket)
    lose_working_copies()
    raysim.resume(bucket, **QUIET)
    assert same_run(bucket, train(DYN))


def test_results_in_a_bucket_are_replaced_only_on_request(train, bucket):
    train(DYN, out=bucket)
    with pytest.raises(raysim.ConfigError, match=f"{bucket} already holds a run"):
        train(DYN, out=bucket)
    with pytest.raises(raysim.ConfigError, match="is not empty and holds no run"):
        train(DYN, out="s3://results", overwrite=True)
    train("quickstart", {"rounds": 1}, out=bucket, overwrite=True)
    assert not [key for key in keys_under(bucket) if "clients/" in key or "round-000006" in key]


def test_a_driver_stops_once_another_machine_has_taken_over(train, bucket):
    def take_over(row):
        buckets.Remote.at(bucket).write(".generation", b"another")

    with pytest.raises(raysim.RaysimError, match="has taken over"):
        train(DYN, out=bucket, callback=take_over)
    assert "checkpoints/round-000002.json" not in keys_under(bucket)


def test_data_is_read_from_a_bucket_and_a_change_is_noticed(train, bucket, tmp_path):
    for sizes in ((3, 8, 13, 5), (9, 9, 4)):
        config, _ = vector_clients(tmp_path / "data", sizes)
        fs.copy_files(str(tmp_path / "data"), bucket.removeprefix("s3://"), destination_filesystem=s3_files())
        assert outcome(train(config, {"rounds": 1, "data.source": bucket})) == outcome(train(config, {"rounds": 1}))
    assert train(config, {"rounds": 1, "data.source": f"{bucket}/train.parquet"}).partition["clients"] == 3
    train(config, {"rounds": 1}, out=f"{bucket}/runs/a")
    assert not (buckets.download_input(bucket, "data.source") / "runs").exists()
    with pytest.raises(raysim.DataError, match=f"nothing at {bucket}/other"):
        train(config, {"data.source": f"{bucket}/other"})


def test_a_folders_own_clients_are_not_mixed_unasked(train, bucket):
    users = {name: {"x": [[0.5, 1.5]] * 5, "y": [0, 1, 0, 1, 0]} for name in ("ann", "bo", "cy")}
    buckets.Remote.at(bucket).write("train.json", json.dumps({"users": list(users), "user_data": users}).encode())
    config = {"rounds": 0, "model": "linear", "data": bucket}
    with pytest.raises(raysim.ConfigError, match=r"partition\.kind: natural"):
        train(config)
    assert train(config, {"partition.kind": "natural"}).partition["client_names"] == list(users)


@pytest.mark.slow
def test_reports_and_partitions_go_to_a_bucket(train, bucket, lose_working_copies):
    for seed in (0, 1):
        train(DYN, {"seed": seed, "rounds": 1}, out=f"{bucket}/{seed}")
    lose_working_copies()
    raysim.report([f"{bucket}/0", f"{bucket}/1"], out=f"{bucket}/pages/both.html")
    raysim.partition("quickstart", out=f"{bucket}/pages")
    assert {"pages/both.html", "pages/clients.csv", "0/model.safetensors"} <= keys_under(bucket)
    with pytest.raises(raysim.ConfigError, match="exists"):
        raysim.partition("quickstart", out=f"{bucket}/pages")


@pytest.mark.slow
def test_a_study_is_extended_from_the_bucket(warm_ray, bucket, lose_working_copies):
    study = {"base": [DYN, {"rounds": 2}], "seeds": 1, "search": {"trials": 2}, "concurrency": 1}
    first = raysim.study(study, out=bucket, progress=False).cells[0].search.trials
    lose_working_copies()
    raysim.resume(bucket, ["trials=3", "rounds=4"], progress=False)
    lose_working_copies()
    (cell,) = raysim.load(bucket).cells
    assert cell.search.trials["score"][:2].equals(first["score"])
    assert len(cell.search.trials) == 3
    assert cell.seeds[0].run.final["round"] == 4
    assert isinstance(cell.seeds[0].run.model(), torch.nn.Module)
    assert not [key for key in keys_under(bucket) if "unfinished" in key]


def test_an_unwritable_bucket_is_refused_before_training(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    refused = command("run", "quickstart", "--out", bucket)
    assert refused.returncode == 2
    assert refused.stderr.startswith(f"raysim: cannot write to {bucket}")
    assert refused.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("s3://key:secret@results/a", "must not hold keys"),
        ("s3://results/../a", "should have the form"),
        ("ftp://host/a", "is not supported"),
        ("gs://key@results/a", "must not hold keys"),
    ],
)
def test_bad_addresses(s3, train, out, message):
    with pytest.raises(raysim.ConfigError, match=message):
        train("quickstart", out=out)


def test_a_public_google_bucket_is_asked_by_its_own_name_and_without_keys(train):
    asked = []

    class Empty(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = f"gs://anonymous@open-data/digits?scheme=http&endpoint_override=127.0.0.1:{server.server_port}"
        with pytest.raises(raysim.RaysimError, match="gs://anonymous@open-data/digits"):
            train("quickstart", {"data.source": source})
        server.shutdown()
    assert asked and all("/b/open-data/" in path and key is None for path, key in asked)
