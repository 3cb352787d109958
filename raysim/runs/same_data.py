"""Holding a stored run, search or study to the data that it began on."""

from collections.abc import Iterable, Mapping
from typing import Any

from raysim.core.errors import DataError
from raysim.data.federated import FederatedData
from raysim.runs.migrations import check_can_go_on, searched_fingerprint
from raysim.runs.recorded import RecordedDirectory


def check_same_data(record: Mapping[str, Any], data: FederatedData) -> None:
    """Refuse examples, an assignment to clients or a table of devices that are not the run's."""
    config = data.config
    if record["data_fingerprint"] != data.clients.data.fingerprint:
        raise DataError(f"data.source: {config.data.source} is not the data that this run began on.")
    if record["assignment"] != data.assignment:
        raise DataError(f"partition.path: {config.partition.path} is not the assignment that this run began with.")
    if record["trace"] != (data.trace and data.trace.fingerprint):
        raise DataError(f"devices.trace: {config.devices.trace} is not the table that this run began with.")


def check_same_searched_data(directory: RecordedDirectory, prepared: Iterable[FederatedData]) -> None:
    """Refuse data other than what a search or a study began on."""
    record = directory.record()
    seen = set()
    for data in prepared:
        check_can_go_on(directory.KIND, record, data)
        seen.add(searched_fingerprint(data.clients.data, record))
    fingerprints = sorted(seen)
    # A search within a study records none, since the study does.
    if record.get("data_fingerprints", fingerprints) != fingerprints:
        problem = f"data.source: the data is not what this {directory.KIND} began on."
        if faults := record.get("known_faults"):
            problem += f" If the files are unchanged, they were misread then: {faults}"
        raise DataError(problem)
