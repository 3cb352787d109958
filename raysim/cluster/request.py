"""What a submitted job is asked to do, and the checks with which the cluster accepts it."""

import os
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from raysim.cluster.plan import fitted_to
from raysim.config import yaml_io
from raysim.config.schema import Config, ResourcesConfig
from raysim.core.errors import ConfigError, DataError
from raysim.core.files import readable_size
from raysim.core.notices import silenced
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.storage import uploads
from raysim.storage.buckets import Remote, is_url, local_path

REQUEST_FILE, OBJECTS_FILE = "job.yaml", "objects.pickle"
ACCEPTED = "The cluster has accepted the job."
MAX_UPLOAD_BYTES = 80_000_000  # Ray's server takes 100 MiB
DIRECTORIES = {"run": RunDirectory, "tune": SearchDirectory, "study": StudyDirectory}

_OBJECT = "python-object:"


@dataclass(frozen=True)
class Request:
    command: str
    work: dict[str, Any]
    """The config, search or study; for a resume, the overrides."""
    out: str
    """Empty for a folder on the head that is named after the job."""
    overwrite: bool
    job_id: str = ""
    expected: list[dict[str, Any]] = field(default_factory=list)
    """The inputs that were not sent: the arguments of `_check_input`."""

    resources: list[dict[str, Any]] = field(default_factory=list)
    """Each distinct `resources` section of the work."""

    def as_files(self) -> dict[str, bytes]:
        objects: list[Any] = []

        def named(value: Any) -> Any:
            if value is None or isinstance(value, str | Real | Path):
                return value
            objects.append(value)
            return f"{_OBJECT}{len(objects) - 1}"

        plain = asdict(replace(self, work=_map_leaves(named, self.work)))
        files = {REQUEST_FILE: yaml_io.dump(plain).encode()}
        if objects:
            from ray import cloudpickle

            from raysim.cluster.pickling import carrying_modules_of

            try:
                with carrying_modules_of(objects):
                    files[OBJECTS_FILE] = cloudpickle.dumps(objects)
            except (TypeError, pickle.PicklingError) as error:
                raise ConfigError(f"a Python object in the config cannot be sent to the cluster: {error}.") from None
        return files


def results_link(job_id: str) -> str:
    """Within Ray's log folder, which is the one place that the dashboard serves files from."""
    return f"raysim/{job_id}"


def received() -> Request:
    """On the cluster: enter the upload's folder, and read what it asks."""
    os.chdir(uploads.ROOT.parent.parent)  # Ray puts the driver's working directory first on its actors' search path
    return Request(**yaml_io.read_mapping(Path(REQUEST_FILE)))


def accept() -> Request:
    """Refuse within seconds what only the cluster can know to be wrong."""
    request, folder = received(), Path.cwd()
    for expected in request.expected:
        _check_input(**expected)
    out = request.out or f"~/raysim-jobs/{request.job_id}"
    if not is_url(out):
        # The job's working directory is Ray's to delete.
        out = str(Path.home() / Path(out).expanduser())
    if kind := DIRECTORIES.get(request.command):
        # A stored study grows.
        kind(out).check_available(request.overwrite or kind is StudyDirectory)
    logs = _join_cluster()
    _check_resources(request.resources)
    if not is_url(out):
        link = logs / results_link(request.job_id)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(local_path(out))
    print(f"{ACCEPTED} Its results go to {out}", flush=True)

    # The job's own code wrote this file, and it is trusted as that code is.
    objects = pickle.loads((folder / OBJECTS_FILE).read_bytes()) if (folder / OBJECTS_FILE).exists() else []

    def restored(value: Any) -> Any:
        return objects[int(value.removeprefix(_OBJECT))] if str(value).startswith(_OBJECT) else value

    return replace(request, work=_map_leaves(restored, request.work), out=out)


def _check_input(key: str, place: str, files: dict[str, int] | None) -> None:
    """`files` has the sizes of the first few, where the submitter has the input but it is too large to send."""
    if is_url(place):
        if not Remote.at(place).listing():
            raise DataError(f"{key}: the cluster finds nothing at {place}.")
    elif files is None:
        if not Path(place).exists():
            raise DataError(f"{key}: there is no {place}, on this machine or on the cluster's head.")
    elif any(not Path(name).is_file() or Path(name).stat().st_size != size for name, size in files.items()):
        raise DataError(
            f"{key}: {place} is too large to send with a job (the limit is {readable_size(MAX_UPLOAD_BYTES)} in all), "
            f"and the cluster does not have it. Copy it to a bucket and set {key}=s3://BUCKET/PREFIX, or copy it to "
            "the same path on the head, as `ray rsync-up` does."
        )


def _check_resources(sections: list[dict[str, Any]]) -> None:
    from raysim.cluster.nodes import capacity

    for config in (Config(resources=ResourcesConfig(**section)) for section in sections):
        if config.resources.workers != 0:
            with silenced():
                fitted_to(config, capacity())


def _join_cluster() -> Path:
    """Returns this node's log folder."""
    import ray

    from raysim.cluster.connection import join

    join(os.environ["RAY_ADDRESS"])
    return Path(ray._private.worker.global_worker.node.get_logs_dir_path())


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return [_map_leaves(function, branch) for branch in tree]
    if type(tree) is dict:
        return {key: _map_leaves(function, branch) for key, branch in tree.items()}
    return function(tree)
