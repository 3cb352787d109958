"""A bucket or a tracker that is down neither ends nor stalls a run, and loses nothing."""

import contextlib
import http.server
import json
import os
import select
import socket
import socketserver
import threading
from urllib.parse import urlparse

import pytest

import raysim
from raysim.core import outages
from tests.cluster.test_buckets import DYN, keys_under, same_run
from tests.support import wait_until


@contextlib.contextmanager
def serving(answer):
    """Yields a server that passes each request to `answer`, or answers 503 while its `is_down` is set."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if server.is_down.is_set():
                server.refusals += 1
            status, headers, content = (503, {}, b"") if server.is_down.is_set() else answer(self, body)
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = handle_any

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.is_down, server.refusals, server.url = threading.Event(), 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0.05)


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """Passes connections on to the S3 server, or answers 503 while its `is_down` is set."""
    endpoint = urlparse(s3["AWS_ENDPOINT_URL"])

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError), socket.create_connection((endpoint.hostname, endpoint.port)) as store:
                while True:
                    (source, *_), _, _ = select.select([self.request, store], [], [])
                    data = source.recv(1 << 20)
                    if not data:
                        return
                    if source is self.request and server.is_down.is_set():
                        server.refusals += 1
                        source.sendall(b"HTTP/1.1 503 Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                        return
                    (store if source is self.request else self.request).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads, server.is_down, server.refusals = True, threading.Event(), 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_address[1]}")
        yield server
        server.shutdown()


def down_from_round_one(server, last_round, caplog):
    """Returns a callback. The service comes back once the run has trained all its rounds and says that it waits."""

    def come_back():

        wait_until(lambda: "Waiting for it" in caplog.text)
        server.is_down.clear()

    def callback(row):
        if row["round"] == 1:
            server.is_down.set()
        if row["round"] == last_round:
            assert server.is_down.is_set()
            threading.Thread(target=come_back, daemon=True).start()

    return callback


@pytest.mark.slow
def test_a_run_trains_on_while_its_bucket_is_down(train, bucket, s3_proxy, lose_working_copies, caplog):
    train(DYN, out=bucket, callback=down_from_round_one(s3_proxy, 6, caplog))
    assert s3_proxy.refusals and "keys" not in caplog.text
    lose_working_copies()
    expected = train(DYN)
    assert same_run(bucket, expected)
    files = {str(path.relative_to(expected.path)) for path in expected.path.rglob("[!.]*") if path.is_file()}
    assert keys_under(bucket) == files


@pytest.mark.slow
def test_a_checkpoint_goes_up_as_it_was_although_the_run_has_moved_on(train, bucket, lose_working_copies, monkeypatch):
    """The machine is lost just after a slow upload of round 2, by when its files have been replaced here."""
    from raysim.runs.mirror import Mirror

    upload, has_begun, has_moved_on, has_ended = Mirror._upload, *(threading.Event() for _ in range(3))

    def upload_slowly(mirror, stamps, prune, folder):
        if has_ended.is_set():
            raise SystemExit
        is_round_two = "checkpoints/round-000002.json" in stamps
        if is_round_two:
            has_begun.set()
            has_moved_on.wait(60)
        upload(mirror, stamps, prune, folder)
        if is_round_two:
            has_ended.set()

    def move_on(row):
        if row["round"] == 2:
            has_begun.wait(60)
        if row["round"] == 5:
            has_moved_on.set()

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Mirror, "_upload", upload_slowly)
        train(DYN, {"checkpoint.keep": 1}, out=bucket, callback=move_on)
    lose_working_copies()
    rounds = []
    raysim.resume(bucket, progress=False, report=False, callback=lambda row: rounds.append(row["round"]))
    assert rounds == [3, 4, 5, 6]
    assert same_run(bucket, train(DYN))


@pytest.mark.slow
def test_a_bucket_that_is_down_from_the_start_is_refused_without_blaming_the_keys(train, bucket, s3_proxy):
    s3_proxy.is_down.set()
    with pytest.raises(raysim.ConfigError, match="The service is down"):
        train(DYN, out=bucket)


def test_a_run_trains_on_while_mlflow_is_down(train, monkeypatch, caplog):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    steps, statuses = [], []

    def track(request, body):
        sent = json.loads(body or "{}")
        steps.extend(metric["step"] for metric in sent.get("metrics", []) if metric["key"] == "round")
        statuses.extend([sent["status"]] if "status" in sent else [])
        info = {"run_id": "abc", "experiment_id": "1", "lifecycle_stage": "active"}
        answer = {"experiment": {"experiment_id": "1"}, "run": {"info": info, "data": {}}, "run_info": info}
        return 200, {}, json.dumps(answer).encode()

    with serving(track) as server:
        run = train(DYN, {"logging.mlflow.uri": server.url}, callback=down_from_round_one(server, 6, caplog))
    assert server.refusals and list(map(int, steps)) == list(range(7)) and statuses[-1] == "FINISHED"
    assert not [notice for notice in run.notices if "mlflow" in notice]


def test_a_job_gets_where_to_log_and_no_secret(monkeypatch):
    from raysim.runs.tracking.job_settings import check_mlflow_has_address, collect_tracker_variables

    def collect(address):
        variables = {"WANDB_PROJECT": "mine", "WANDB_API_KEY": "secret", "MLFLOW_TRACKING_TOKEN": "secret"}
        monkeypatch.setattr(os, "environ", variables | {"MLFLOW_TRACKING_URI": address})
        return collect_tracker_variables()

    assert collect("https://tracker.test") == {"WANDB_PROJECT": "mine", "MLFLOW_TRACKING_URI": "https://tracker.test"}
    assert collect("https://me:secret@tracker.test") == collect("sqlite:///runs.db") == {"WANDB_PROJECT": "mine"}
    collect("")
    with pytest.raises(raysim.ConfigError, match="which Ray deletes"):
        check_mlflow_has_address()
