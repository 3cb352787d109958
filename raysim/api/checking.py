"""Checking a machine or a cluster before a long run."""

import os

from raysim.checks.findings import Finding
from raysim.cluster.connection import connected
from raysim.core.versions import installed_versions
from raysim.runs.recorded import PathLike
from raysim.storage.buckets import local_path


def doctor(address: str | None = None, *, out: PathLike | None = None) -> list[Finding]:
    """Check versions, GPUs, fast paths and disk on every node, and the folder or bucket `out`.

    `address` is the URL of a Jobs API, or a Ray head as `run` takes it. By default a local Ray is started.
    """
    if out is not None:
        local_path(out)  # refuses an unknown scheme
    if address and address.startswith(("http://", "https://")):
        from raysim.checks.remote import through_job

        return through_job(address, os.fspath(out or "~/raysim-jobs"))
    with connected(address):
        from raysim.checks.cluster import of_cluster

        return list(of_cluster(os.fspath(out or "runs"), installed_versions()))
