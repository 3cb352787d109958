"""Holding a stored run to the data that it began on."""

from collections.abc import Mapping
from typing import Any

from raysim.core.errors import DataError
from raysim.data.federated import FederatedData


def check_same_data(record: Mapping[str, Any], data: FederatedData) -> None:
    """Refuse examples, an assignment to clients or a table of devices that are not the run's."""
    config = data.config
    if record["data_fingerprint"] != data.clients.data.fingerprint:
        raise DataError(f"data.source: {config.data.source} is not the data that this run began on.")
    if record.get("assignment") != data.assignment:
        raise DataError(f"partition.path: {config.partition.path} is not the assignment that this run began with.")
    if record.get("trace") != (data.trace and data.trace.fingerprint):
        raise DataError(f"devices.trace: {config.devices.trace} is not the table that this run began with.")
