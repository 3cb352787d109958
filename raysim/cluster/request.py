"""What a submitted job is asked to do, and the checks with which the cluster accepts it."""

import io
import os
import pickle
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict

from raysim.cluster.worker_sizing import fit_to_cluster
from raysim.config import yaml_io
from raysim.config.schema import Config, ResourcesConfig
from raysim.core.errors import ConfigError, DataError
from raysim.core.files import format_size
from raysim.core.notices import silence_notices
from raysim.runs.directory import RunDirectory, SearchDirectory, StudyDirectory
from raysim.runs.tracking.job_settings import check_mlflow_has_address
from raysim.storage import uploads
from raysim.storage.buckets import Remote, is_bucket_url, local_path
from raysim.storage.dataset_source import get_item_reader

ResultsDirectory = RunDirectory | SearchDirectory | StudyDirectory

REQUEST_FILE = "job.yaml"
OBJECTS_FILE = "objects.pickle"
ACCEPTED_MESSAGE = "The cluster has accepted the job."
MAX_UPLOAD_BYTES = 80_000_000  # Ray's server takes 100 MiB
# By command, the kind of directory that it makes.
DIRECTORY_CLASSES: dict[str, type[ResultsDirectory]] = {
    "run": RunDirectory,
    "tune": SearchDirectory,
    "study": StudyDirectory,
}

# In the request's file, this and an index stand for one of the pickled Python objects.
_OBJECT_PREFIX = "python-object:"


class UnsentInput(TypedDict):
    """An input that does not go with the job, so that the cluster has to reach it by itself."""

    key: str
    """The setting that names it."""
    location: str
    file_sizes: dict[str, int] | None
    """The sizes of its first few files, where the submitter has the input but it is too large to send."""


@dataclass(frozen=True)
class JobRequest:
    """What a job is to do. It travels to the cluster as files in the upload."""

    command: str
    work: dict[str, Any]
    """The config, search or study; for a resume, the overrides."""
    out: str
    """Where the results go. Empty for a folder on the head that is named after the job."""
    overwrite: bool
    job_id: str = ""
    unsent_inputs: list[UnsentInput] = field(default_factory=list)
    resources: list[dict[str, Any]] = field(default_factory=list)
    """Each distinct `resources` section of the work."""
    needs_mlflow_address: bool = False
    """Whether it logs to MLflow, and leaves the address to the environment."""

    def serialize(self) -> dict[str, bytes]:
        """Return the request's files by name: YAML, and a pickle of any Python objects in the work."""
        objects: list[Any] = []

        def set_object_aside(value: Any) -> Any:
            if value is None or (isinstance(value, str | Real | Path) and not get_item_reader(value)):
                return value
            objects.append(value)
            return f"{_OBJECT_PREFIX}{len(objects) - 1}"

        plain_request = replace(self, work=_map_leaves(set_object_aside, self.work))
        files = {REQUEST_FILE: yaml_io.dump(asdict(plain_request)).encode()}
        if objects:
            files[OBJECTS_FILE] = _pickle_objects(objects)
        return files


def _pickle_objects(objects: list[Any]) -> bytes:
    from raysim.cluster.dataset_pickling import GlobalGeneratorPickler, pickle_datasets_code_by_value
    from raysim.cluster.pickling import pickle_users_modules_by_value

    readers = [get_item_reader(value) for value in objects]
    file = io.BytesIO()
    try:
        with pickle_users_modules_by_value(objects), pickle_datasets_code_by_value(readers):
            GlobalGeneratorPickler(file).dump(objects)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(f"a Python object in the config cannot be sent to the cluster: {error}.") from None
    return file.getvalue()


def name_results_link(job_id: str) -> str:
    """Return the path of the link to a job's results in Ray's log folder, the one place that the dashboard serves."""
    return f"raysim/{job_id}"


def read_uploaded_request() -> JobRequest:
    """On the cluster, enter the upload's folder and read what it asks. Its Python objects are not unpickled."""
    os.chdir(uploads.ROOT.parent.parent)  # Ray puts the driver's working directory first on its actors' search path
    return JobRequest(**yaml_io.read_mapping(Path(REQUEST_FILE)))


def resolve_out_on_head(out: str) -> str:
    """Return where results go. A relative path starts at home, since the job's working directory is Ray's to delete."""
    return out if is_bucket_url(out) else str(Path.home() / Path(out).expanduser())


def accept_request() -> JobRequest:
    """On the cluster, refuse within seconds what only it can know to be wrong, or else return the request to run."""
    request = read_uploaded_request()
    objects_file = Path.cwd() / OBJECTS_FILE
    for unsent_input in request.unsent_inputs:
        _check_input(**unsent_input)
    if request.needs_mlflow_address:
        check_mlflow_has_address()
    out = resolve_out_on_head(request.out or f"~/raysim-jobs/{request.job_id}")
    if directory_class := DIRECTORY_CLASSES.get(request.command):
        may_grow = directory_class is StudyDirectory
        directory_class(out).check_available(request.overwrite or may_grow)
    log_folder = _join_cluster()
    _check_resources(request.resources)
    if not is_bucket_url(out):
        link = log_folder / name_results_link(request.job_id)
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(local_path(out))
    print(f"{ACCEPTED_MESSAGE} Its results go to {out}", flush=True)
    return replace(request, work=_restore_objects(request.work, objects_file), out=out)


def _restore_objects(work: dict[str, Any], objects_file: Path) -> Any:
    """Return the work with its Python objects back in their places."""
    # The job's own code wrote this file, and it is trusted as that code is.
    objects = pickle.loads(objects_file.read_bytes()) if objects_file.exists() else []

    def restore_object(value: Any) -> Any:
        if str(value).startswith(_OBJECT_PREFIX):
            return objects[int(value.removeprefix(_OBJECT_PREFIX))]
        return value

    return _map_leaves(restore_object, work)


def _check_input(key: str, location: str, file_sizes: dict[str, int] | None) -> None:
    """Refuse an `UnsentInput` that the head cannot reach, or of which it has another version."""
    if is_bucket_url(location):
        if not Remote.at(location).listing():
            raise DataError(f"{key}: the cluster finds nothing at {location}.")
    elif file_sizes is None:
        if not Path(location).exists():
            raise DataError(f"{key}: there is no {location}, on this machine or on the cluster's head.")
    elif any(not Path(name).is_file() or Path(name).stat().st_size != size for name, size in file_sizes.items()):
        limit = format_size(MAX_UPLOAD_BYTES)
        raise DataError(
            f"{key}: {location} is too large to send with a job (the limit is {limit} in all), "
            f"and the cluster does not have it. Copy it to a bucket and set {key}=s3://BUCKET/PREFIX, or copy it to "
            "the same path on the head, as `ray rsync-up` does."
        )


def _check_resources(sections: list[dict[str, Any]]) -> None:
    """Refuse workers that no node of the cluster can hold."""
    from raysim.cluster.nodes import get_capacity

    for section in sections:
        config = Config(resources=ResourcesConfig(**section))
        if config.resources.workers != 0:
            with silence_notices():
                fit_to_cluster(config, get_capacity())


def _join_cluster() -> Path:
    """Connect to the cluster that runs this job, and return this node's log folder."""
    import ray

    from raysim.cluster.connection import join

    join(os.environ["RAY_ADDRESS"])
    return Path(ray._private.worker.global_worker.node.get_logs_dir_path())


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return a copy of nested dicts and lists, with `function` applied to everything else. Tuples become lists."""
    if type(tree) in (list, tuple):
        return [_map_leaves(function, branch) for branch in tree]
    if type(tree) is dict:
        return {key: _map_leaves(function, branch) for key, branch in tree.items()}
    return function(tree)
