"""The trackers' settings in a submitted job. Anyone who can list jobs can read them, so no key or password travels."""

import os

from raysim.core.addresses import mask_secrets
from raysim.core.errors import ConfigError
from raysim.runs.tracking.trackers import is_server_address

_MLFLOW_ADDRESS = "MLFLOW_TRACKING_URI"
_FORWARDED = (_MLFLOW_ADDRESS, "MLFLOW_WORKSPACE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE", "WANDB_PROJECT")


def collect_tracker_variables() -> dict[str, str]:
    """Return this machine's variables that say where to log, as far as they mean the same on a cluster."""
    variables = {name: os.environ[name] for name in _FORWARDED if os.environ.get(name)}
    if not is_server_address(variables.get(_MLFLOW_ADDRESS, "")):
        variables.pop(_MLFLOW_ADDRESS, None)
    return {name: value for name, value in variables.items() if mask_secrets(value) == value}


def check_mlflow_has_address() -> None:
    """On the cluster, refuse MLflow's default, which is a store in the job's working folder."""
    if not os.environ.get(_MLFLOW_ADDRESS):
        raise ConfigError(
            "logging.mlflow: it would log to the job's folder, which Ray deletes. Set logging.mlflow.uri, or "
            f"{_MLFLOW_ADDRESS}. An address with a password does not travel, so set that one on the cluster's head."
        )
