"""A config's partition as a table and a figure."""

from pathlib import Path

from raysim.config.schema import Config
from raysim.data.summary import PartitionSummary, classes_by_client, summarize
from raysim.engine.experiment import prepare_data
from raysim.errors import ConfigError
from raysim.files import write_atomically, write_csv
from raysim.reporting.figures import encoded, styled
from raysim.reporting.partition_figure import partition_figure


def write_partition(config: Config, folder: Path, overwrite: bool) -> PartitionSummary:
    table, picture = folder / "clients.csv", folder / "partition.png"
    for path in (table, picture):
        if path.exists() and not overwrite:
            raise ConfigError(f"{path} exists. Choose another --out, or replace it with --overwrite.")
    layout = prepare_data(config).clients
    summary = summarize(layout)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}.") from None
    rows = zip(layout.client_names(), layout.sizes.tolist(), classes_by_client(layout).tolist(), strict=True)
    write_csv(table, ["client", "examples", "classes"], rows)
    with styled():
        write_atomically(picture, encoded(partition_figure(summary), "png"))
    return summary
