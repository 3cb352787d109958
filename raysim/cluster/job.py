"""A submitted job, seen from outside the cluster."""

import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from raysim.cluster.jobs_api import JobsApi
from raysim.cluster.request import DIRECTORIES, results_link
from raysim.core.addresses import mask_secrets
from raysim.core.errors import ConfigError, RaysimError
from raysim.runs import ownership
from raysim.runs.directory import RunDirectory, SearchDirectory
from raysim.runs.experiments import Study
from raysim.runs.recorded import PathLike
from raysim.runs.run import Run
from raysim.runs.searches import Search
from raysim.storage.buckets import Remote, is_url

ENDED = ("succeeded", "failed", "stopped")
POLL_SECONDS = 1
DOWNLOADS_AT_ONCE = 4


class Job:
    """A run, a search or a study that was submitted to a cluster."""

    def __init__(self, api: JobsApi, job_id: str) -> None:
        self.id, self.address = job_id, api.address
        self._api = api

    def __repr__(self) -> str:
        return f"Job({self.id!r}, address={mask_secrets(self.address)!r})"

    def details(self) -> dict[str, Any]:
        """Ray's own record of the job."""
        return self._api.about(self.id)

    def status(self) -> str:
        """pending, running, succeeded, failed or stopped."""
        return str(self.details()["status"]).lower()

    def logs(self) -> str:
        """The job's output so far."""
        return str(self._api.about(self.id, "/logs")["logs"])

    def wait(self, timeout: float | None = None, on_output: Callable[[str], None] | None = None) -> str:
        """Returns the final status. `on_output` gets the job's output as it comes."""
        began, shown = time.monotonic(), 0
        while True:
            status = self.status()
            if on_output and status != "pending" and len(output := self.logs()) > shown:
                on_output(output[shown:])
                shown = len(output)
            if status in ENDED:
                return status
            if timeout is not None and time.monotonic() - began > timeout:
                raise TimeoutError(f"The job {self.id} is still {status} after {timeout:g} s.")
            time.sleep(POLL_SECONDS)

    def stop(self) -> str:
        """Returns the final status. The results so far can be fetched and resumed."""
        self._api.about(self.id, "/stop", "POST")
        return self.wait()

    def fetch(self, folder: PathLike, *, overwrite: bool = False) -> Run | Search | Study:
        """Copy the results to a local folder, and open them. A job that is still running gives a snapshot."""
        if is_url(folder):
            raise ConfigError(f"fetch copies to this machine. For results in {folder}, submit with that as --out.")
        names, download = self._results()
        kind = next((kind for kind in DIRECTORIES.values() if f"{kind.KIND}.json" in names), None)
        if kind is None:
            raise RaysimError(f"The job {self.id} has no results: it is {self.status()}. Its logs say more.")
        directory = kind(folder)
        directory.check_available(overwrite)
        directory.path.parent.mkdir(parents=True, exist_ok=True)
        # Nothing that is there is touched until all has arrived.
        with tempfile.TemporaryDirectory(prefix=".fetch-", dir=directory.path.parent) as staging:
            download(Path(staging))
            directory.path.mkdir(exist_ok=True)
            with ownership.driving(directory.path):
                directory.clear()
                for path in sorted(Path(staging).iterdir(), key=lambda path: path.name == directory.record_file.name):
                    if path.name in (*directory.FILES, directory.record_file.name):
                        shutil.move(path, directory.path / path.name)
        return Run(folder) if kind is RunDirectory else Search(folder) if kind is SearchDirectory else Study(folder)

    def _results(self) -> tuple[list[str], Callable[[Path], None]]:
        details = self.details()
        if is_url(out := (details.get("metadata") or {}).get("out")):
            remote = Remote.at(str(out))
            listing = {name: stamp for name, stamp in remote.listing().items() if _is_result(name)}
            return list(listing), lambda staging: replace(remote, copy=staging).download(listing)
        node, link = details.get("driver_node_id"), results_link(self.id)
        names = [name for name in (self._api.log_files(node, link) if node else []) if _is_result(name)]

        def download_one(name: str, staging: Path) -> None:
            (path := staging / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                with path.open("wb") as file:
                    file.writelines(self._api.log_file(str(node), f"{link}/{name}"))
            except RaysimError:
                path.unlink()
                if details["status"].lower() in ENDED:  # a running job deletes old checkpoints as it goes
                    raise

        def download(staging: Path) -> None:
            with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as threads:
                list(threads.map(lambda name: download_one(name, staging), names))

        return names, download


def _is_result(name: str) -> bool:
    """Not a lock or a partial file, and nothing that would land outside the folder."""
    return all(part and not part.startswith(".") for part in name.split("/"))
