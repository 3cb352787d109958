"""Packing raysim and the files that some work needs, and handing them to the cluster."""

import io
import json
import time
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from raysim.cluster.jobs_api import JobsApi
from raysim.cluster.request import ACCEPTED_MESSAGE, MAX_UPLOAD_BYTES, JobRequest, UnsentInput
from raysim.config.schema import Config
from raysim.core.errors import CONFIG_ERROR_STATUS, ConfigError, RaysimError
from raysim.core.notices import notify
from raysim.data.readers.sources import list_source_files
from raysim.runs.tracking.job_settings import collect_tracker_variables
from raysim.storage import uploads, usercode
from raysim.storage.buckets import is_bucket_url
from raysim.storage.hub_files import list_model_files
from raysim.submitting.job import FINAL_STATUSES, Job
from raysim.version import VERSION

# -P keeps a checkout in the head's working directory from shadowing the upload.
ENTRYPOINT = "python -P -m raysim jobs execute"
ACCEPTANCE_SECONDS = 60
_POLL_SECONDS = 0.2
# Of an input that is too large to send, the head must have this many files with the same sizes.
_FILES_COMPARED = 100
_LOG_CHARACTERS_SHOWN = 2000
# The inputs' limit, and room for raysim's own code and the config's Python objects.
_MAX_PACKAGE_BYTES = 1.25 * MAX_UPLOAD_BYTES
_PACKAGE = uploads.ROOT.parent
_SOURCE_SUFFIXES = (".py", ".pyi", ".html", ".cpp", ".h")


@dataclass
class JobInputs:
    """The files that some configs read, divided into those that go with the job and those that do not."""

    sent: dict[str, list[Path]] = field(default_factory=dict)
    """Each path that a config names, with the files that stand behind it."""
    unsent: list[UnsentInput] = field(default_factory=list)


def submit_request(request: JobRequest, configs: Sequence[Config], address: str | None, title: str) -> Job:
    """Submit work, with the files that its configs read, and return once the cluster has accepted it."""
    inputs = _divide_inputs(configs)
    distinct_resources = dict.fromkeys(config.resources for config in configs)
    request = replace(
        request,
        job_id=f"raysim-{uuid.uuid4().hex[:10]}",
        unsent_inputs=inputs.unsent,
        resources=[section.model_dump() for section in distinct_resources],
        needs_mlflow_address=any(config.logging.mlflow and not config.logging.mlflow.uri for config in configs),
    )
    package = build_package(request, inputs.sent)
    api = JobsApi(address)
    api.check_versions()
    metadata = {"raysim": VERSION, "title": title, "out": request.out}
    api.submit(request.job_id, ENTRYPOINT, package, metadata, collect_tracker_variables())
    job = Job(api, request.job_id)
    _await_acceptance(api, job)
    return job


def build_package(request: JobRequest, sent: dict[str, list[Path]]) -> bytes:
    """Return a zip archive of the request, raysim's source and the inputs.

    Only named files go in, so no folder can bring along a repository, an environment or old runs.
    """
    source_files = [
        path
        for path in _PACKAGE.rglob("*")
        if path.suffix in _SOURCE_SUFFIXES and not path.is_relative_to(uploads.ROOT)
    ]
    input_files = dict.fromkeys(file for files in sent.values() for file in files)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name, data in request.serialize().items():
            archive.writestr(name, data)
        for path in source_files:
            archive.write(path, path.relative_to(_PACKAGE.parent))
        archive.writestr(f"{_PACKAGE.name}/{uploads.FOLDER}/{uploads.INDEX}", json.dumps(list(sent)))
        for path in input_files:
            archive.write(path, Path(_PACKAGE.name, uploads.FOLDER, uploads.strip_root(path)))
    if content.tell() > _MAX_PACKAGE_BYTES:
        raise ConfigError("The Python objects in the config are too large to send. Put data and weights in files.")
    return content.getvalue()


def _divide_inputs(configs: Sequence[Config]) -> JobInputs:
    """Choose what to send: all the user's code, and each local input that still fits within the limit."""
    inputs = JobInputs(sent={str(file): [file] for config in configs for file in _find_code_files(config)})
    bytes_left = MAX_UPLOAD_BYTES
    config_of_input = {entry: config for config in configs for entry in config.inputs().items()}
    for (key, location), config in config_of_input.items():
        if is_bucket_url(location) or not Path(location).exists():
            inputs.unsent.append(UnsentInput(key=key, location=location, file_sizes=None))
            continue
        files = list_source_files(config) if key == "data.source" else list_model_files(Path(location))
        sizes = {file: file.stat().st_size for file in files}
        if location in inputs.sent:  # a model's folder is its tokenizer's too
            continue
        if sum(sizes.values()) <= bytes_left:
            inputs.sent[location] = list(sizes)
            bytes_left -= sum(sizes.values())
        else:
            compared = {str(file): size for file, size in list(sizes.items())[:_FILES_COMPARED]}
            inputs.unsent.append(UnsentInput(key=key, location=location, file_sizes=compared))
    return inputs


def _find_code_files(config: Config) -> Iterator[Path]:
    """Yield the user's Python files that a config names, and those that they import."""
    for key, value in config.code().items():
        if usercode.is_reference(value):
            usercode.load_object(value, key)
            yield from (Path(source.path) for source in usercode.collect_sources(value))


def _await_acceptance(api: JobsApi, job: Job) -> None:
    """Wait until the job's output says that it was accepted. If it was refused, delete it and raise the reason."""
    deadline = time.monotonic() + ACCEPTANCE_SECONDS
    while time.monotonic() < deadline:
        details = job.details()
        output = job.logs() if details["status"] != "PENDING" else ""
        if ACCEPTED_MESSAGE in output:
            return
        if details["status"].lower() in FINAL_STATUSES:
            if details.get("driver_exit_code") != CONFIG_ERROR_STATUS:
                reason = output[-_LOG_CHARACTERS_SHOWN:] or details.get("message")
                raise RaysimError(f"The job {job.id} could not start: {reason}")
            api.delete_job(job.id)
            raise ConfigError(output.rpartition("raysim: ")[2].strip())
        time.sleep(_POLL_SECONDS)
    notify(f"The cluster has not checked the job {job.id} after {ACCEPTANCE_SECONDS} s, so it may yet refuse it.")
