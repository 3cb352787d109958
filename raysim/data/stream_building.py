"""Building a config's stream, and refusing data that would leave one of its stages without a result."""

from collections.abc import Mapping, Sequence

import numpy as np

from raysim.config.methods import find_method
from raysim.config.schema import Config
from raysim.core.errors import ConfigError
from raysim.data.caching.decoded import NO_CLIENT
from raysim.data.clients.layout import DataLayout
from raysim.data.description import Description
from raysim.data.partitioning import Partitioner
from raysim.data.periods import DataChanges
from raysim.data.streams import ClassStream, ConceptStream


def build_stream(
    config: Config,
    description: Description,
    clients: DataLayout,
    held_out_rows: Mapping[str, np.ndarray],
    partitioner: Partitioner | None,
) -> DataChanges:
    """Return the stream. `partitioner` is None where one client has all the data."""
    if not description.has_classes:
        raise ConfigError("stream.kind: it needs a class for each example, which this task does not have.")
    seed = config.seed if config.partition.seed is None else config.partition.seed
    arguments = (config.stream, max(config.rounds, config.stream.stages), clients, description.num_classes, seed)
    if config.stream.kind == "classes":
        return ClassStream(*arguments)
    owner_by_row = np.full(len(clients.data.labels), NO_CLIENT if partitioner else 0)
    if partitioner:
        owner_by_row[clients.rows] = clients.owners_of(clients.rows)
        for split, rows in held_out_rows.items():
            if len(partitioner.find_rows_without_model(clients, rows)) < len(rows):
                layout = partitioner.lay_out_by_training_client(clients, rows, split)
                owner_by_row[layout.rows] = layout.owners_of(layout.rows)
    return ConceptStream(*arguments, owner_by_row)


def check_stage(
    config: Config,
    stage: int,
    clients: DataLayout,
    evaluation: Mapping[str, DataLayout],
    personal: Sequence[DataLayout],
) -> None:
    """Refuse a stage with nothing to train or to evaluate on, or in which a client's own model could not be made."""
    for split, layout in {"training": clients, **evaluation}.items():
        if not len(layout.rows):
            raise ConfigError(f"stream.stages: stage {stage + 1} has no {split} examples. Use fewer stages.")
    if not (config.evaluation.finetune or find_method(config.algorithm.name).load().personalizes()):
        return
    for layout in personal:
        lacking = np.flatnonzero((layout.sizes > 0) & (clients.sizes == 0))
        if lacking.size:
            raise ConfigError(
                f"stream.stages: this run makes each client's own model beside its training examples, and client "
                f"{clients.client_names()[lacking[0]]!r} has none in stage {stage + 1}. Use fewer stages, or less skew."
            )
