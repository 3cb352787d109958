"""MLflow and Weights & Biases, behind one interface. Neither is imported until a run asks for it."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol

from filelock import FileLock

from raysim.config.results_schema import MLflowSettings, WandbSettings
from raysim.core.addresses import MASK, is_masked, mask_secrets
from raysim.core.errors import ConfigError
from raysim.core.files import cache_folder
from raysim.core.outages import OutageError

DEFAULT_PROJECT = "raysim"
_MAX_PARAMETER_LENGTH = 6000
_MAX_JOB_TYPE_LENGTH = 64
_MLFLOW_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


@dataclass(frozen=True)
class RunSummary:
    """The run, as a tracker is told of it."""

    name: str
    group: str | None
    """The name of the study that it belongs to."""
    labels: dict[str, str]
    """The run's label on each of the study's axes."""
    settings: dict[str, Any]
    location: str


class Tracker(Protocol):
    """One run in an experiment-tracking tool."""

    resume_state: dict[str, Any]
    """What a resume needs to find the same tracked run. `round` is the last round that was sent."""

    def send(self, round_number: int, values: dict[str, float]) -> None: ...

    def close(self, status: str) -> None:
        """End the tracked run. `status` is finished, interrupted or failed."""


class MLflowTracker:
    """Starts a run in MLflow, or continues the one that `resume_state` names on the same server."""

    def __init__(self, settings: MLflowSettings, summary: RunSummary, resume_state: dict[str, Any]) -> None:
        import mlflow

        self._uri = settings.uri or resume_state.get("uri") or mlflow.get_tracking_uri()
        with self._noticing_outages():
            self._open(settings, summary, resume_state)

    def _open(self, settings: MLflowSettings, summary: RunSummary, resume_state: dict[str, Any]) -> None:
        import mlflow

        cache_folder().mkdir(parents=True, exist_ok=True)
        # A study's runs would race to create a local store's tables, and the experiment.
        with FileLock(cache_folder() / "mlflow.lock"):
            uri = self._uri
            self._client: Any = mlflow.MlflowClient(restore_mlflow_secret(uri))
            is_same_server = mask_secrets(resume_state.get("uri", "")) == mask_secrets(uri)
            self._run_id = resume_state["id"] if is_same_server else self._create_run(settings, summary)
        stored_run = self._client.get_run(self._run_id).data
        self.resume_state = {
            "uri": mask_secrets(uri),
            "id": self._run_id,
            "round": int(stored_run.metrics.get("round", -1)),
        }
        self._client.update_run(self._run_id, "RUNNING")
        # MLflow refuses to change a parameter, as a resume may.
        texts = {key: str(value)[:_MAX_PARAMETER_LENGTH] for key, value in summary.settings.items()}
        new_parameters = [
            mlflow.entities.Param(key, text) for key, text in texts.items() if key not in stored_run.params
        ]
        self._client.log_batch(self._run_id, params=new_parameters)

    def _create_run(self, settings: MLflowSettings, summary: RunSummary) -> str:
        name = settings.experiment or summary.group or DEFAULT_PROJECT
        experiment = self._client.get_experiment_by_name(name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        tags = {"raysim.directory": summary.location}
        if summary.group:
            tags["raysim.study"] = summary.group
        tags |= {_sanitize_name(f"raysim.axis.{axis}"): label for axis, label in summary.labels.items()}
        return str(self._client.create_run(experiment_id, tags=tags, run_name=summary.name).info.run_id)

    def send(self, round_number: int, values: dict[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = int(1000 * time.time())
        metrics = [Metric(_sanitize_name(name), value, milliseconds, round_number) for name, value in values.items()]
        with self._noticing_outages():
            self._client.log_batch(self._run_id, metrics)

    def close(self, status: str) -> None:
        with self._noticing_outages():
            self._client.set_terminated(self._run_id, _MLFLOW_STATUSES[status])

    @contextmanager
    def _noticing_outages(self) -> Iterator[None]:
        """MLflow reports a server that does not answer as an internal error."""
        from mlflow.exceptions import MlflowException

        try:
            yield
        except MlflowException as error:
            status = error.get_http_status_code()
            is_unavailable = status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
            if is_unavailable and is_server_address(self._uri):
                raise OutageError(f"logging.mlflow: the server at {mask_secrets(self._uri)} is down.") from None
            raise


class WandbTracker:
    """Starts a run in Weights & Biases, or continues the one that `resume_state` names."""

    def __init__(self, settings: WandbSettings, summary: RunSummary, resume_state: dict[str, Any]) -> None:
        import wandb

        self.resume_state = {"id": uuid.uuid4().hex[:12], "round": -1} | resume_state
        self._run = wandb.init(
            entity=settings.entity,
            project=settings.project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            mode=settings.mode,
            id=str(self.resume_state["id"]),
            resume="allow",
            reinit="create_new",
            name=summary.name,
            group=summary.group,
            job_type=" / ".join(summary.labels.values())[:_MAX_JOB_TYPE_LENGTH] or None,
            config=summary.settings | {f"axis.{axis}": label for axis, label in summary.labels.items()},
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True),
        )

    def send(self, round_number: int, values: dict[str, float]) -> None:
        self._run.log(values, step=round_number, commit=True)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=0 if status == "finished" else 1)


def is_server_address(uri: str) -> bool:
    """Tell whether MLflow reaches this address through a tracking server, and not as a file or a database."""
    return uri.startswith(("http://", "https://", "databricks"))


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


def _sanitize_name(name: str) -> str:
    """Replace the characters that MLflow refuses in a name."""
    return re.sub(r"[^\w .-]", "_", name)
