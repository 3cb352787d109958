"""Packing raysim and the files that some work needs, and handing them to the cluster."""

import io
import json
import time
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from raysim.cluster.job import ENDED, Job
from raysim.cluster.jobs_api import JobsApi
from raysim.cluster.request import ACCEPTED, MAX_UPLOAD_BYTES, Request
from raysim.config.schema import Config
from raysim.core.errors import ConfigError, RaysimError
from raysim.core.notices import notify
from raysim.data.readers.sources import files_of
from raysim.storage import uploads, usercode
from raysim.storage.buckets import is_url
from raysim.storage.hub_files import model_files
from raysim.version import VERSION

# -P keeps a checkout in the head's working directory from shadowing the upload.
ENTRYPOINT = "python -P -m raysim jobs execute"
ACCEPTANCE_SECONDS = 60
_FILES_COMPARED = 100
_PACKAGE = uploads.ROOT.parent

# Each path that a config names, with the files that stand behind it.
Sent = dict[str, list[Path]]


def send(request: Request, configs: Sequence[Config], address: str | None, title: str) -> Job:
    sent, expected = _sort_inputs(configs)
    resources = [section.model_dump() for section in dict.fromkeys(config.resources for config in configs)]
    request = replace(request, job_id=f"raysim-{uuid.uuid4().hex[:10]}", expected=expected, resources=resources)
    package = package_of(request, sent)
    api = JobsApi(address)
    api.check_versions()
    api.submit(request.job_id, ENTRYPOINT, package, {"raysim": VERSION, "title": title, "out": request.out})
    job = Job(api, request.job_id)
    _await_acceptance(api, job)
    return job


def package_of(request: Request, sent: Sent) -> bytes:
    """Only named files go in, so no folder can bring along a repository, an environment or old runs."""
    own = [
        path
        for path in _PACKAGE.rglob("*")
        if path.suffix in (".py", ".html", ".cpp", ".h") and not path.is_relative_to(uploads.ROOT)
    ]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, data in request.as_files().items():
            archive.writestr(name, data)
        for path in own:
            archive.write(path, path.relative_to(_PACKAGE.parent))
        archive.writestr(f"{_PACKAGE.name}/{uploads.FOLDER}/{uploads.INDEX}", json.dumps(list(sent)))
        for path in dict.fromkeys(file for files in sent.values() for file in files):
            archive.write(path, Path(_PACKAGE.name, uploads.FOLDER, uploads.relative(path)))
    if content.tell() > 1.25 * MAX_UPLOAD_BYTES:
        raise ConfigError("The Python objects in the config are too large to send. Put data and weights in files.")
    return content.getvalue()


def _sort_inputs(configs: Sequence[Config]) -> tuple[Sent, list[dict[str, Any]]]:
    """What to send, and the inputs that the cluster has to reach by itself."""
    sent = {str(file): [file] for config in configs for file in _code_files(config)}
    expected: list[dict[str, Any]] = []
    room = MAX_UPLOAD_BYTES
    users = {entry: config for config in configs for entry in config.inputs().items()}
    for (key, place), user in users.items():
        if is_url(place) or not Path(place).exists():
            expected.append({"key": key, "place": place, "files": None})
            continue
        files = files_of(user) if key == "data.source" else model_files(Path(place))
        sizes = {file: file.stat().st_size for file in files}
        if place in sent:  # a model's folder is its tokenizer's too
            continue
        if sum(sizes.values()) <= room:
            sent[place] = list(sizes)
            room -= sum(sizes.values())
        else:
            compared = {str(file): size for file, size in list(sizes.items())[:_FILES_COMPARED]}
            expected.append({"key": key, "place": place, "files": compared})
    return sent, expected


def _code_files(config: Config) -> Iterator[Path]:
    for key, value in config.code().items():
        if usercode.is_reference(value):
            usercode.resolve(value, key)
            yield from (Path(source.path) for source in usercode.sources_of(value))


def _await_acceptance(api: JobsApi, job: Job) -> None:
    deadline = time.monotonic() + ACCEPTANCE_SECONDS
    while time.monotonic() < deadline:
        details = job.details()
        output = job.logs() if details["status"] != "PENDING" else ""
        if ACCEPTED in output:
            return
        if details["status"].lower() in ENDED:
            if details.get("driver_exit_code") != 2:
                raise RaysimError(f"The job {job.id} could not start: {output[-2000:] or details.get('message')}")
            api.about(job.id, method="DELETE")
            raise ConfigError(output.rpartition("raysim: ")[2].strip())
        time.sleep(0.2)
    notify(f"The cluster has not checked the job {job.id} after {ACCEPTANCE_SECONDS} s, so it may yet refuse it.")
