import json
import os
import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from local_cluster import free_ports
from pyarrow import fs

from tests.support import wait_until

KEYS = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    """A real S3 server. Yields the variables that reach it, which are also set in this process."""
    if not (weed := shutil.which("weed")):
        pytest.skip("needs SeaweedFS's `weed` on PATH, as from conda-forge")
    folder = tmp_path_factory.mktemp("s3")
    identities = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": "made-up"}], "actions": actions}
        for name, actions in KEYS.items()
    ]
    (folder / "keys.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", f"-s3.config={folder / 'keys.json'}"]
    command += ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "writer",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name, value in variables.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
        try:
            wait_until(_make_bucket, seconds=60)
            yield variables
        finally:
            server.kill()
            server.wait()


def s3_files():
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    return fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)


def _make_bucket():
    try:
        s3_files().create_dir("results")
        with s3_files().open_output_stream("results/ready") as stream:
            stream.write(b"yes")
    except OSError:
        return False
    return True


@pytest.fixture
def bucket(s3):
    return f"s3://results/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def lose_working_copies():
    """As if the machine that wrote to the bucket were gone."""
    return lambda: shutil.rmtree(Path(os.environ["RAYSIM_CACHE"], "buckets"))
