"""From a config to clients: read the data, hold some out, fit its encoding, and partition the rest."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from raysim.config.overriding import find_changes, override
from raysim.config.schema import Config
from raysim.config.stage_list import list_attacks
from raysim.config.tasks import TargetKind, TaskTraits
from raysim.config.value_checks import check_cohort
from raysim.core.notices import collect_notices
from raysim.core.randomness import make_generator
from raysim.data import federated_checks, fitting
from raysim.data.caching.decoded import Decoded
from raysim.data.client_links import read_links
from raysim.data.client_scaling import apply_client_scales, fit_client_scales
from raysim.data.clients import subsets
from raysim.data.clients.blocks import ExampleSource
from raysim.data.clients.layout import DataLayout
from raysim.data.clients.regrouping import merge_clients_into_groups, merge_labels_into_classes
from raysim.data.clients.splitting import SplitRows, ensure_validation_data, protects_clients, split_rows
from raysim.data.describing import needs_fitted_scales
from raysim.data.description import Description, Trace
from raysim.data.label_indices import keep_labels_as_indices
from raysim.data.partition_files import FilePartition, read_partition_file
from raysim.data.partitioning import Partitioner, choose_population, pool_with_sites, remove_clients_holding
from raysim.data.periods import DataChanges
from raysim.data.privacy_checks import check_splits_are_separate
from raysim.data.reading import ChooseReading, Reading, read_source
from raysim.data.reading_summary import summarize_reading
from raysim.data.redrawing import make_example_sources, tell_of_datasets
from raysim.data.replay import Replay
from raysim.data.stream_building import build_stream, check_stage
from raysim.data.traces import read_trace
from raysim.data.vertical import cut_among_parties, read_trace_of_parties

log = logging.getLogger("raysim")


@dataclass(frozen=True)
class FederatedData:
    """A run's examples: those of each client, and those that are held out."""

    description: Description
    clients: DataLayout
    evaluation: dict[str, DataLayout]
    """By the prefix of their metrics: `test`, and where they exist `validation` and `train`."""
    personal: dict[str, DataLayout]
    """Held-out data cut by training client, where each has a model or a skew of its own, or some are malicious."""
    public: DataLayout | None = None
    """Examples that are neither a client's nor evaluated."""
    reading: str = ""
    """How the data was read, in words."""
    notices: tuple[str, ...] = ()
    assignment: str | None = None
    """The fingerprint of `partition.path`."""
    trace: Trace | None = None
    inferred_settings: Mapping[str, Any] = field(default_factory=dict)
    """The keys that the data has decided, such as `data.label` and `partition.clients`, for the run's config."""
    example_sources: Mapping[str, ExampleSource] = field(default_factory=dict)
    """By a layout's key, what draws its examples anew in every epoch, where the training Dataset is random."""
    is_replayed: bool = False
    """Whether it was read as a stored run had read it."""
    changes: DataChanges | None = None
    """How the data changes as the run goes on, if it does. The layouts above then hold that of all the periods."""

    @cached_property
    def periods(self) -> "list[FederatedData]":
        """The data of each period. There are none if it never changes."""
        changes = self.changes
        if changes is None:
            return []
        return [self._select_period(changes, period) for period in range(len(changes.calendar.last_rounds))]

    def in_round(self, round_number: int) -> "FederatedData":
        """Return the data that a round trains and is evaluated on."""
        return self.periods[self.changes.calendar.find_period(round_number)] if self.changes else self

    def _select_period(self, changes: DataChanges, period: int) -> "FederatedData":
        return replace(
            self,
            clients=changes.select_training(self.clients, period),
            evaluation={split: changes.select_held_out(layout, period) for split, layout in self.evaluation.items()},
            personal={split: changes.select_held_out(layout, period) for split, layout in self.personal.items()},
            changes=None,
        )

    @property
    def layouts(self) -> list[DataLayout]:
        if self.changes:
            return [layout for period in self.periods for layout in period.layouts]
        public = [self.public] if self.public else []
        return [self.clients, *self.evaluation.values(), *self.personal.values(), *public]

    def with_layouts(self, change: Callable[[DataLayout], DataLayout]) -> "FederatedData":
        """Return the data with each of its layouts changed."""
        return replace(
            self,
            clients=change(self.clients),
            evaluation={split: change(layout) for split, layout in self.evaluation.items()},
            personal={split: change(layout) for split, layout in self.personal.items()},
            public=change(self.public) if self.public else None,
        )

    def with_only_splits(self, splits: Collection[str]) -> "FederatedData":
        """Return the data in which only these splits are evaluated."""
        return replace(
            self,
            evaluation={split: layout for split, layout in self.evaluation.items() if split in splits},
            personal={split: layout for split, layout in self.personal.items() if split in splits},
        )


def build_federated_data(
    config: Config,
    *,
    task: TaskTraits,
    federated: bool = True,
    personal: bool = False,
    standardise_per_client: bool = False,
    choose: ChooseReading | None = None,
    replay: Replay | None = None,
) -> FederatedData:
    """Read the data, and give it to the clients. With `replay`, it is read and encoded as a stored run did.

    Without `federated`, one client holds all of it. `personal` gives each client held-out data of its own, and
    `standardise_per_client` standardises each by its own rows.
    """
    users_config = config
    is_vertical = federated and config.partition.kind == "vertical"
    federated = federated and not is_vertical  # every party has all the rows
    with collect_notices() as notices:
        config, decoded, columns, target_kind = _read_and_check(config, task, federated, choose, replay)
        rows, assignment = _split_by_use(decoded, config)
        if config.partition.group_size:
            decoded = merge_clients_into_groups(decoded, rows.training, config.partition.group_size)
        federated_checks.warn_of_unseen_classes(decoded, rows.training, rows.held_out["test"])

        if replay:
            decoded, description = fitting.replay_encoding(decoded, config.data, replay.description)
        else:
            decoded, description = fitting.fit_encoding(decoded, config, rows.training, rows.public)
        description = replace(
            description,
            columns=None if decoded.table else list(columns.inputs),
            target_kind=target_kind,
            num_classes=task.num_outputs or description.num_classes,
        )
        if is_vertical:
            description = replace(description, parties=cut_among_parties(config, description))

        partitioner = None
        if federated:
            config = override(config, choose_population(config, decoded, rows.training))
            partitioner = Partitioner(decoded, config, assignment, description.mask)
            data = _partition(partitioner, description, rows, personal, is_new=not replay)
            config = override(config, _choose_cohort(config, len(data.clients.sizes)))
        else:
            data = _pool(decoded, description, rows, personal)
        data = _add_public_and_training_sample(data, config, rows).with_layouts(DataLayout.with_further_windows)

        if standardise_per_client and not replay and needs_fitted_scales(config.data) and not config.privacy.is_on:
            data = replace(data, description=fit_client_scales(description, data.clients))
        if data.description.by_client:
            data = _standardise_by_client(data)
        if config.stream.kind:
            data = _add_stream(data, config, rows, partitioner)
        trained = [period.clients for period in data.periods or [data]] + ([data.public] if data.public else [])
        data = replace(data, example_sources=make_example_sources(config.data, trained, data.description, columns))
        tell_of_datasets(config, decoded, rows)
        trace = _read_any_trace(config, data, columns.client)
        config = override(config, read_links(config, data.clients, columns, partial(_decode, target_kind, choose)))
    summary = summarize_reading(config, data.clients.data, data.description, columns, rows)
    log.info("%s", summary)
    inferred_settings = find_changes(users_config, config)
    return replace(
        data,
        reading=summary,
        notices=tuple(notices),
        trace=trace,
        inferred_settings=inferred_settings,
        is_replayed=replay is not None,
    )


def _read_and_check(
    config: Config, task: TaskTraits, federated: bool, choose: ChooseReading | None, replay: Replay | None
) -> Reading:
    """Decode the source, refuse data that the config does not suit, and add what it decides to the config."""
    assert task.target_kind is not None
    federated_checks.check_labels_suit_partition(config, task.target_kind)
    needs_client = federated and config.partition.kind == "natural"
    reading = read_source(config, task.target_kind, needs_client, choose, replay)
    decoded = reading.decoded
    if federated:
        federated_checks.check_clients_are_not_overlooked(config, decoded)

    config = reading.config
    federated_checks.check_labels_suit_partition(config, reading.target_kind)  # the labels may have made it multilabel
    if config.data.classes and not (decoded.mask_classes or decoded.word_tags):  # these are decoded by those classes
        decoded = merge_labels_into_classes(decoded, config.data.classes, may_be_absent=config.privacy.is_on)
    decoded = keep_labels_as_indices(decoded, config, replay)
    federated_checks.check_data_suits_settings(config, decoded)
    if config.privacy.is_strict:
        check_splits_are_separate(config, decoded)
    if not (config.data.classes or replay):
        federated_checks.refuse_lookalike_classes(decoded)

    if decoded.vocabulary and not config.data.max_tokens:
        config = override(config, {"data.window": decoded.stored_shape[0]})
    return reading._replace(config=ensure_validation_data(config, decoded), decoded=decoded)


def _decode(target_kind: TargetKind, choose: ChooseReading | None, config: Config) -> Decoded:
    return read_source(config, target_kind, True, choose, None).decoded


def _read_any_trace(config: Config, data: FederatedData, client_column: str | None) -> Trace | None:
    if not config.devices.trace:
        return None
    if data.description.parties:
        return read_trace_of_parties(config, data.clients, len(data.description.parties))
    return read_trace(config.devices, data.clients, client_column)


def _add_stream(data: FederatedData, config: Config, rows: SplitRows, partitioner: Partitioner | None) -> FederatedData:
    data = replace(data, changes=build_stream(config, data.description, data.clients, rows.held_out, partitioner))
    for stage, period in enumerate(data.periods):
        check_stage(config, stage, period.clients, period.evaluation, list(period.personal.values()))
    return data


def _split_by_use(decoded: Decoded, config: Config) -> tuple[SplitRows, FilePartition | None]:
    """Return the training, public and held-out rows, and the assignment of `partition.path` if there is one."""
    if not config.partition.path:
        return split_rows(decoded, config), None
    assignment = read_partition_file(config.partition.path, decoded)
    rows = split_rows(decoded, config, assignment.owners)
    if rows.public is not None and protects_clients(config):
        assignment = remove_clients_holding(assignment, rows.public)
    return rows._replace(training=assignment.select_assigned_rows(rows.training)), assignment


def _partition(
    partitioner: Partitioner, description: Description, rows: SplitRows, personal: bool, is_new: bool
) -> FederatedData:
    """Give the training rows to the clients, and lay out the held-out rows for evaluation."""
    config = partitioner.config
    clients = partitioner.assign_training_rows(rows.training)
    federated_checks.warn_of_lookalike_clients(clients)
    check_cohort(config, len(clients.sizes))
    evaluation = {
        split: partitioner.lay_out_for_global_model(clients, held_out, split)
        for split, held_out in rows.held_out.items()
    }

    has_personal_models = personal or bool(config.evaluation.finetune)
    if has_personal_models and is_new:
        for split, held_out in rows.held_out.items():
            partitioner.refuse_rows_without_model(clients, held_out, split)
    # Personal scores leave out the malicious clients, so a global model is scored on the same rows as well.
    scores_honest_clients = bool(list_attacks(config)) and not any(
        partitioner.find_rows_without_model(clients, held_out).size for held_out in rows.held_out.values()
    )
    by_client = {}
    if has_personal_models or config.partition.skews_inputs or scores_honest_clients:
        for split, held_out in rows.held_out.items():
            by_client[split] = partitioner.lay_out_by_training_client(clients, held_out, split)
    fingerprint = partitioner.assignment.fingerprint if partitioner.assignment else None
    return FederatedData(description, clients, evaluation, by_client, assignment=fingerprint)


def _choose_cohort(config: Config, population: int) -> dict[str, int]:
    if config.server.cohort is not None or config.asynchrony.kind:
        return {}
    return {"server.cohort": config.server.cohort_size(population)}


def _pool(decoded: Decoded, description: Description, rows: SplitRows, personal: bool) -> FederatedData:
    """Give all the training rows to one client."""
    evaluation = {split: pool_with_sites(decoded, held_out) for split, held_out in rows.held_out.items()}
    by_client = {}
    if personal:
        by_client = {split: DataLayout.pooled(decoded, held_out) for split, held_out in rows.held_out.items()}
    return FederatedData(description, DataLayout.pooled(decoded, rows.training), evaluation, by_client)


def _add_public_and_training_sample(data: FederatedData, config: Config, rows: SplitRows) -> FederatedData:
    """Add the public examples, and the sample of the training data that is evaluated."""
    if config.evaluation.train_limit != 0:
        limits = [limit for limit in (config.evaluation.train_limit, config.evaluation.limit) if limit is not None]
        random = make_generator(config.data.seed, "evaluate", "train")
        sample = subsets.sample_rows(rows.training, min(limits, default=None), random)
        data = replace(data, evaluation=data.evaluation | {"train": data.clients.pool_sample(sample)})
    if rows.public is not None:
        data = replace(data, public=DataLayout.pooled(data.clients.data, rows.public))
    return data


def _standardise_by_client(data: FederatedData) -> FederatedData:
    decoded = apply_client_scales(data.clients.data, data.description, [data.clients, *data.personal.values()])
    return data.with_layouts(lambda layout: replace(layout, data=decoded))
