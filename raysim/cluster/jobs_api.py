"""Ray's Jobs API over HTTP.

Ray's own client waits for ever on a silent address, and lets `RAY_ADDRESS` override the one that it is given.
"""

import hashlib
import os
import platform
from collections.abc import Iterator
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from raysim.core.errors import ConfigError, RaysimError

CONNECT_SECONDS = 4
# The first call has little time, so that a wrong address is refused quickly.
FIRST_ANSWER_SECONDS = 5
ANSWER_SECONDS = 120
_DOWNLOAD_SECONDS = 24 * 3600
_DOWNLOAD_CHUNK_BYTES = 1 << 20
_REASON_CHARACTERS = 300
_EXAMPLE = "such as http://127.0.0.1:8265"


class JobsApi:
    """A connection to a cluster's Jobs API. Making one checks that the API answers."""

    def __init__(self, address: str | None) -> None:
        address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
        if not address:
            raise ConfigError(f"--address: give the URL of the cluster's Jobs API, {_EXAMPLE}.")
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        self._headers = _make_authorization_headers()
        try:
            self._ray_version = self._call("GET", "/api/version", FIRST_ANSWER_SECONDS).json()["ray_version"]
        except ConfigError:
            raise
        except (RaysimError, ValueError, KeyError, TypeError):
            raise ConfigError(
                f"--address: no Jobs API of Ray's answers at {self.address}. Give the dashboard's URL, {_EXAMPLE}. "
                "`ray dashboard cluster.yaml` forwards that port from a remote head."
            ) from None

    def check_versions(self) -> None:
        """Refuse another Ray or Python, since the upload holds the submitter's code and perhaps pickled functions."""
        python_version = self._call("GET", "/api/v0/cluster_metadata").json()["data"]["pythonVersion"]
        self._check_same_version("Ray", version("ray"), self._ray_version, components=3)
        self._check_same_version("Python", platform.python_version(), python_version, components=2)

    def submit(
        self,
        job_id: str,
        entrypoint: str,
        package: bytes,
        metadata: dict[str, str],
        variables: dict[str, str] | None = None,
    ) -> None:
        """Upload a zip archive, and start a job that can import what is in it and has these environment variables."""
        name = f"_ray_pkg_{hashlib.sha256(package).hexdigest()[:32]}.zip"
        self._call("PUT", f"/api/packages/gcs/{name}", data=package)
        # Each node would unpack a `working_dir` afresh, under the feet of other nodes that share its disk.
        environment = {"py_modules": [f"gcs://{name}"], "env_vars": {"PYTHONUNBUFFERED": "1", **(variables or {})}}
        job = {"submission_id": job_id, "entrypoint": entrypoint, "runtime_env": environment, "metadata": metadata}
        self._call("POST", "/api/jobs/", json=job)

    def list_jobs(self) -> list[dict[str, Any]]:
        return list(self._call("GET", "/api/jobs/").json())

    def get_job_details(self, job_id: str) -> dict[str, Any]:
        return self._call_about_job("GET", job_id)

    def get_job_logs(self, job_id: str) -> str:
        return str(self._call_about_job("GET", job_id, "/logs")["logs"])

    def stop_job(self, job_id: str) -> None:
        self._call_about_job("POST", job_id, "/stop")

    def delete_job(self, job_id: str) -> None:
        self._call_about_job("DELETE", job_id)

    def list_log_files(self, node_id: str, folder: str) -> list[str]:
        """Return the files under a folder of a node's log directory, relative to that folder."""
        answer = self._call("GET", "/api/v0/logs", params={"node_id": node_id, "glob": f"{folder}/**/*"}).json()
        names = [name for group in answer["data"]["result"].values() for name in group]
        return [name.removeprefix(f"{folder}/") for name in names if not name.endswith("/")]

    def stream_log_file(self, node_id: str, name: str) -> Iterator[bytes]:
        """Yield the content of a file in a node's log directory, piece by piece."""
        query = {"node_id": node_id, "filename": name, "lines": -1, "timeout": _DOWNLOAD_SECONDS}
        try:
            with self._call("GET", "/api/v0/logs/file", params=query, stream=True) as response:
                yield from response.iter_content(_DOWNLOAD_CHUNK_BYTES)
        except requests.RequestException as error:
            raise RaysimError(f"The download of {name} from {self.address} broke off: {error}") from None

    def _check_same_version(self, name: str, local: str, remote: str, components: int) -> None:
        if local.split(".")[:components] != remote.split(".")[:components]:
            raise ConfigError(
                f"The cluster at {self.address} has {name} {remote}, and this machine {name} {local}. "
                "Install the same version on both."
            )

    def _call_about_job(self, method: str, job_id: str, action: str = "") -> dict[str, Any]:
        message = f"The cluster at {self.address} has no job {job_id}. `raysim jobs list` shows those that it has."
        response = self._call(method, f"/api/jobs/{quote(job_id, safe='')}{action}", not_found_message=message)
        return dict(response.json())

    def _call(
        self, method: str, path: str, seconds: float = ANSWER_SECONDS, not_found_message: str = "", **options: Any
    ) -> requests.Response:
        """Send a request, once more with the home folder's token if it needs one, and raise if it fails."""
        response = self._send_request(method, path, seconds, options)
        if response.status_code == HTTPStatus.UNAUTHORIZED and not self._headers:
            self._headers = _make_authorization_headers(is_token_demanded=True)
            if self._headers:
                response = self._send_request(method, path, seconds, options)
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            problem = "refused the token" if self._headers else "needs a token"
            raise ConfigError(
                f"The cluster at {self.address} {problem}. `ray get-auth-token` on its head prints it. Put that in "
                "RAY_AUTH_TOKEN or ~/.ray/auth_token. Set RAY_AUTH_MODE=disabled only where the cluster has that too."
            )
        if response.status_code == HTTPStatus.NOT_FOUND and not_found_message:
            raise ConfigError(not_found_message)
        if not response.ok:
            last_line = response.text.strip().rpartition("\n")[2]
            raise RaysimError(f"{self.address}{path} answered {response.status_code}: {last_line[:_REASON_CHARACTERS]}")
        return response

    def _send_request(self, method: str, path: str, seconds: float, options: dict[str, Any]) -> requests.Response:
        try:
            return requests.request(
                method, self.address + path, headers=self._headers, timeout=(CONNECT_SECONDS, seconds), **options
            )
        except requests.RequestException as error:
            raise RaysimError(f"{self.address} does not answer ({type(error).__name__}).") from None


def _make_authorization_headers(is_token_demanded: bool = False) -> dict[str, str]:
    """Return the header for the token that is where Ray looks for one, or no header.

    The home folder's token is used only once the cluster demands one, since an open cluster refuses any.
    """
    mode = os.environ.get("RAY_AUTH_MODE", "").lower()
    if mode == "disabled":
        return {}
    token = os.environ.get("RAY_AUTH_TOKEN")
    named_file = os.environ.get("RAY_AUTH_TOKEN_PATH")
    path = Path(named_file or Path.home() / ".ray" / "auth_token")
    is_configured = token or named_file or mode == "token"
    if not is_configured and not (is_token_demanded and path.exists()):
        return {}
    try:
        return {"Authorization": f"Bearer {(token or path.read_text()).strip()}"}
    except OSError as error:
        raise ConfigError(f"cannot read Ray's token from {path}: {error.strerror}. Or set RAY_AUTH_TOKEN.") from None
