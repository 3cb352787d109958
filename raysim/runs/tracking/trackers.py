"""MLflow and Weights & Biases, behind one interface. Neither is imported until a run asks for it."""

import os
import re
import time
import uuid
from dataclasses import dataclass
from typing import Any, Protocol

from filelock import FileLock

from raysim.config.results_schema import MLflowSettings, WandbSettings
from raysim.core.addresses import MASK, is_masked, mask_secrets
from raysim.core.errors import ConfigError
from raysim.core.files import cache_folder

DEFAULT_PROJECT = "raysim"
_LONGEST_PARAMETER = 6000


@dataclass(frozen=True)
class Subject:
    """The run, as a tracker is told of it."""

    name: str
    group: str | None
    """Its study."""
    labels: dict[str, str]
    """Its place on the study's axes."""
    settings: dict[str, Any]
    location: str


class Tracker(Protocol):
    memory: dict[str, Any]
    """What a resume needs to find the same tracked run. `round` is the last that it has."""

    def send(self, number: int, values: dict[str, float]) -> None: ...

    def close(self, status: str) -> None:
        """`status` is finished, interrupted or failed."""


class MLflow:
    def __init__(self, settings: MLflowSettings, subject: Subject, memory: dict[str, Any]) -> None:
        import mlflow

        cache_folder().mkdir(parents=True, exist_ok=True)
        # A study's runs would race to create a local store's tables, and the experiment.
        with FileLock(cache_folder() / "mlflow.lock"):
            uri = settings.uri or memory.get("uri") or mlflow.get_tracking_uri()
            self._client: Any = mlflow.MlflowClient(restore_mlflow_secret(uri))
            is_same_server = mask_secrets(memory.get("uri", "")) == mask_secrets(uri)
            self._id = memory["id"] if is_same_server else self._create(settings, subject)
        known = self._client.get_run(self._id).data
        self.memory = {"uri": mask_secrets(uri), "id": self._id, "round": int(known.metrics.get("round", -1))}
        self._client.update_run(self._id, "RUNNING")
        # MLflow refuses to change a parameter, as a resume may.
        texts = {key: str(value)[:_LONGEST_PARAMETER] for key, value in subject.settings.items()}
        new = [mlflow.entities.Param(key, text) for key, text in texts.items() if key not in known.params]
        self._client.log_batch(self._id, params=new)

    def _create(self, settings: MLflowSettings, subject: Subject) -> str:
        name = settings.experiment or subject.group or DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        tags = {"raysim.directory": subject.location} | ({"raysim.study": subject.group} if subject.group else {})
        tags |= {_plain(f"raysim.axis.{axis}"): label for axis, label in subject.labels.items()}
        return str(self._client.create_run(experiment, tags=tags, run_name=subject.name).info.run_id)

    def send(self, number: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(_plain(name), value, now, number) for name, value in values.items()])

    def close(self, status: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED"))


class Wandb:
    def __init__(self, settings: WandbSettings, subject: Subject, memory: dict[str, Any]) -> None:
        import wandb

        self.memory = {"id": uuid.uuid4().hex[:12], "round": -1} | memory
        self._run = wandb.init(
            entity=settings.entity,
            project=settings.project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            mode=settings.mode,
            id=str(self.memory["id"]),
            resume="allow",
            reinit="create_new",
            name=subject.name,
            group=subject.group,
            job_type=" / ".join(subject.labels.values())[:64] or None,
            config=subject.settings | {f"axis.{axis}": label for axis, label in subject.labels.items()},
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True),
        )

    def send(self, number: int, values: dict[str, float]) -> None:
        self._run.log(values, step=number, commit=True)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=int(status != "finished"))


def restore_mlflow_secret(uri: str) -> str:
    """Return a stored address as it can be used. Its password or token has to come from the environment."""
    import mlflow

    if not is_masked(uri):
        return uri
    if mask_secrets(mlflow.get_tracking_uri()) == uri:
        return str(mlflow.get_tracking_uri())
    has_login = os.environ.get("MLFLOW_TRACKING_PASSWORD") or os.environ.get("MLFLOW_TRACKING_TOKEN")
    without_login = re.sub(r"^(https?://)[^/]*@", r"\1", uri)
    if has_login and MASK not in without_login:
        return without_login
    raise ConfigError(
        f"logging.mlflow.uri: the password or token of {uri} is not stored. Give the whole address again, under "
        "this key or in MLFLOW_TRACKING_URI."
    )


def _plain(name: str) -> str:
    """MLflow takes few signs in a name."""
    return re.sub(r"[^\w .-]", "_", name)
