"""A config's partition as a table and a figure."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from raysim.config.schema import Config
from raysim.core.errors import ConfigError
from raysim.core.files import write_atomically, write_csv
from raysim.data.clients.summary import PartitionSummary, classes_by_client, summarize
from raysim.data.federated import FederatedData
from raysim.engine.experiment import prepare_data
from raysim.reporting.figures import encoded, styled
from raysim.reporting.partition_figure import partition_figure
from raysim.runs.recorded import PathLike
from raysim.storage.buckets import Remote, delivering

FILES = ("clients.csv", "partition.png", "assignment.csv", "held_out.csv")


def write_partition(config: Config, out: PathLike, overwrite: bool) -> PartitionSummary:
    with delivering(out, *FILES) as folder:
        if remote := Remote.of(folder):
            for name in FILES:
                (folder / name).unlink(missing_ok=True)
            remote.download({name: stamp for name, stamp in remote.listing().items() if name in FILES})
        return _write(config, folder, overwrite)


def _write(config: Config, folder: Path, overwrite: bool) -> PartitionSummary:
    table, picture, assignment, held_out = paths = [folder / name for name in FILES]
    for path in paths:
        if path.exists() and not overwrite:
            raise ConfigError(f"{path} exists. Choose another --out, or replace it with --overwrite.")
    data = prepare_data(config.filled("evaluation", limit=None))
    layout = data.clients
    summary = summarize(layout)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}.") from None
    rows = zip(layout.client_names(), layout.sizes.tolist(), classes_by_client(layout).tolist(), strict=True)
    write_csv(table, ["client", "examples", "classes"], rows)
    first, names = layout.data.splits["train"][0], layout.client_names()
    examples = np.sort(layout.rows[layout.rows < layout.data.source_rows])  # without the later windows of long texts
    owners = [names[owner] for owner in layout.owners_of(examples)]
    write_csv(assignment, ["example", "client"], zip((examples - first).tolist(), owners, strict=True))
    write_csv(held_out, ["example", "split"], sorted(_held_out(data)))
    with styled():
        write_atomically(picture, encoded(partition_figure(summary), "png"))
    return summary


def _held_out(data: FederatedData) -> Iterator[tuple[int, str]]:
    """Those of the source's training rows."""
    start, stop = data.clients.data.splits["train"]
    for split, layout in (data.evaluation | {"public": data.public}).items():
        if layout and split != "train":
            yield from ((row - start, split) for row in layout.rows.tolist() if start <= row < stop)
