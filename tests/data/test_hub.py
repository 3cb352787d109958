"""Downloads, against a small stand-in for the Hugging Face Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

from raysim import DataError, load_config
from raysim.engine.experiment import prepare_data
from tests.support import png, write_splits

COMMIT = "a" * 40


def handler_for(repositories):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            for name, files in repositories.items():
                if path.startswith(f"/api/datasets/{name}/tree"):
                    entries = [
                        {"type": "file", "path": file, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                        for file, body in files.items()
                    ]
                    return self.answer(json.dumps(entries).encode())
                if path.startswith(f"/api/datasets/{name}"):
                    siblings = [{"rfilename": file} for file in files]
                    return self.answer(json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
                if path.startswith(f"/datasets/{name}/resolve/"):
                    return self.answer(files[path.split("/", 6)[6]])
            return self.answer(b"{}", 404)

        do_HEAD = do_GET

        def answer(self, body, status=200):
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
            for key, value in (headers if status == 200 else headers | {"X-Error-Code": "RepoNotFound"}).items():
                self.send_header(key, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    return Handler


@pytest.fixture
def hub(tmp_path, monkeypatch):
    images = [png(np.full((8, 8), shade)) for shade in range(20)]
    write_splits(tmp_path, file={"img": images, "fine_label": list(range(20)), "coarse_label": [0, 1] * 10})
    body = (tmp_path / "file.parquet").read_bytes()
    shards = ["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]
    repositories = {
        "uoft-cs/cifar100": {"README.md": b"", **{f"cifar100/{shard}.parquet": body for shard in shards}},
        "some/pair": {"a/train.parquet": body, "b/train/0000.parquet": body, "b/test/0000.parquet": body},
    }
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler_for(repositories))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield server
    server.shutdown()
    server.server_close()


def prepared(source, *overrides):
    return prepare_data(load_config({"data": {"source": source}}, overrides))


def test_a_named_set_downloads_with_its_columns_and_then_works_offline(hub, caplog):
    data = prepared("cifar100")
    assert (data.clients.index.examples, data.description.num_classes) == (40, 20)
    hub.shutdown()
    hub.server_close()
    assert prepared("cifar100").clients.data.fingerprint == data.clients.data.fingerprint
    assert "downloaded before" in caplog.text
    with pytest.raises(DataError, match="cannot download ylecun/mnist"):
        prepared("mnist")


def test_one_of_several_configurations_must_be_chosen(hub):
    with pytest.raises(DataError, match="hf://some/pair/a, hf://some/pair/b"):
        prepared("hf://some/pair")
    assert prepared("hf://some/pair/b", "data.label=coarse_label").evaluation["test"].index.examples == 20
    with pytest.raises(DataError, match="no data set some/other"):
        prepared("hf://some/other")
