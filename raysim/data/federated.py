"""From a config to clients: read, hold out, limit and partition."""

import logging
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from raysim.config.loading import check_cohort
from raysim.config.schema import Config
from raysim.core.errors import ConfigError
from raysim.core.notices import collecting, notify, some
from raysim.core.randomness import generator
from raysim.data.assignments import read_assignment
from raysim.data.caching.decoded import Decoded
from raysim.data.clients import subsets
from raysim.data.clients.layout import Layout
from raysim.data.clients.regrouping import with_classes, with_groups
from raysim.data.clients.splitting import split, with_validation
from raysim.data.cutting import Cutter, pooled_by_site, with_population
from raysim.data.description import Description, Trace, describe
from raysim.data.encoding.categories import warn_of_lookalikes
from raysim.data.encoding.features import fit_encoding
from raysim.data.encoding.words import fit_vocabulary
from raysim.data.reading import Choose, read, summary
from raysim.data.replay import Replay
from raysim.data.traces import read_trace

log = logging.getLogger("raysim")

_WITHOUT_CLASSES = ("iid", "quantity", "natural", "file")


@dataclass(frozen=True)
class FederatedData:
    config: Config
    """The config, with what was inferred from the data filled in."""
    description: Description
    clients: Layout
    evaluation: dict[str, Layout]
    """By the prefix of their metrics: `test`, and where they exist `validation` and `train`."""
    personal: dict[str, Layout]
    """Held-out data cut by training client, where each has a model or a skew of its own."""
    public: Layout | None = None
    """Examples that are neither a client's nor evaluated."""
    reading: str = ""
    """How the data was read, in words."""
    notices: tuple[str, ...] = ()
    assignment: str | None = None
    """The fingerprint of `partition.path`."""
    trace: Trace | None = None

    @property
    def layouts(self) -> list[Layout]:
        return [self.clients, *self.evaluation.values(), *self.personal.values(), *filter(None, [self.public])]

    def evaluated_on(self, split: str) -> "FederatedData":
        """Without the other held-out splits, unless `stopping` watches one."""
        kept = {split, *["validation"] * self.config.stopping.watches}
        evaluation, personal = (
            {name: layout for name, layout in own.items() if name in kept} for own in (self.evaluation, self.personal)
        )
        return replace(self, evaluation=evaluation, personal=personal)


def prepare(
    config: Config,
    *,
    regression: bool,
    federated: bool = True,
    personal: bool = False,
    choose: Choose | None = None,
    replay: Replay | None = None,
) -> FederatedData:
    with collecting() as notices:
        data = _prepared(config, regression, federated, personal, choose, replay)
    log.info("%s", data.reading)
    return replace(data, notices=tuple(notices))


def _prepared(
    config: Config, regression: bool, federated: bool, personal: bool, choose: Choose | None, replay: Replay | None
) -> FederatedData:
    _check_labels_suit_partition(config, regression)
    needs_client = federated and config.partition.kind == "natural"
    config, data, columns = read(config, regression, needs_client, choose, replay)
    _check_labels_suit_partition(config, regression)
    if config.data.classes:
        data = with_classes(data, config.data.classes)
    _check_data_suits(config, data)
    config = with_validation(config, data)
    training, public, held_out = split(data, config)
    assignment = read_assignment(config.partition.path, data) if config.partition.path else None
    if assignment:
        training = assignment.used(training)
    if config.partition.group_size:
        data = with_groups(data, training, config.partition.group_size)
    _warn_of_unseen_classes(data, training, held_out["test"])
    warn_of_lookalikes(data.classes or [], columns.label or "")
    if data.table:
        data = data.encoded_by(fit_encoding(data.table, data.chunks(training), keep_all=bool(config.data.input)))
    if data.text:
        data = data.encoded_by(
            fit_vocabulary(data.words(), data.text["longest"], data.chunks(training), config.data.vocabulary)
        )
    if federated:
        config = with_population(config, data, training)
        cutter = Cutter(data, config, assignment)
        clients = cutter.training(training)
        check_cohort(config, clients.index.clients)
        if config.server.cohort is None and not config.asynchrony.kind:
            config = config.filled("server", cohort=config.server.cohort_size(clients.index.clients))
        evaluation = {name: cutter.evaluated(clients, rows, name) for name, rows in held_out.items()}
        needs_own = personal or config.evaluation.finetune or config.partition.skews_inputs
        by_client = {name: cutter.own(clients, rows, name) for name, rows in held_out.items() if needs_own}
    else:
        clients = Layout.pooled(data, training)
        evaluation = {name: pooled_by_site(data, rows) for name, rows in held_out.items()}
        by_client = {name: Layout.pooled(data, rows) for name, rows in held_out.items() if personal}
    if config.evaluation.train_limit != 0:
        limits = [limit for limit in (config.evaluation.train_limit, config.evaluation.limit) if limit]
        rows = subsets.sample(training, min(limits, default=None), generator(config.data.seed, "evaluate", "train"))
        evaluation["train"] = clients.pooled_sample(rows)
    description = replace(describe(data, training, config.data), columns=None if data.table else list(columns.inputs))
    apart = None if public is None else Layout.pooled(data, public)
    splits = {"training": training} | dict(sorted(held_out.items(), reverse=True))
    counts = ", ".join(f"{len(rows):,} {name}" for name, rows in splits.items())
    counts += " (held out by data.test)" * ("test" not in data.splits and not config.data.test_clients)
    reading = f"Examples: {counts}. {summary(description, columns, config.data.normalize)}"
    if cut := len(data.labels) - sum(
        len(rows) for rows in (training, *held_out.values(), () if public is None else public)
    ):
        reading += f" The limits in the config leave out {cut:,} more."
    return FederatedData(
        config,
        description,
        clients,
        evaluation,
        by_client,
        apart,
        reading,
        assignment=assignment.fingerprint if assignment else None,
        trace=read_trace(config.devices, clients) if config.devices.trace else None,
    )


def _check_data_suits(config: Config, data: Decoded) -> None:
    is_image = [part["kind"] for part in data.parts] == ["image"]
    for key, is_suited, needs in (
        ("data.stratify", data.classes, "a class for each example"),
        ("client.class_weights", data.classes, "a class for each example"),
        ("partition.label_noise", len(data.classes or ()) > 1, "a class for each example, and two or more of them"),
        ("partition.rotation", is_image, "images"),
        ("partition.feature_noise", is_image, "images"),
    ):
        if attrgetter(key)(config) and not is_suited:
            raise ConfigError(f"{key}: needs {needs}, which this data does not have.")


def _check_labels_suit_partition(config: Config, regression: bool) -> None:
    is_multilabel = config.task == "multilabel"
    if (regression or is_multilabel or config.task == "next_token") and config.partition.kind not in _WITHOUT_CLASSES:
        what = "multi-label data" if is_multilabel else "a regression" if regression else "text"
        raise ConfigError(
            f"partition.kind: {config.partition.kind} cuts by class, and {what} has none. Use iid or natural."
        )


def _warn_of_unseen_classes(data: Decoded, training: np.ndarray, test: np.ndarray) -> None:
    if not data.classes:
        return
    seen, tested = (np.bincount(data.labels[rows], minlength=len(data.classes)) for rows in (training, test))
    if (unseen := np.flatnonzero((tested > 0) & (seen == 0))).size:
        notify(
            f"Test labels that are never seen in training: {some([repr(data.classes[at]) for at in unseen], 10)}. "
            f"They are on {tested[unseen].sum()} of the {len(test)} test examples."
        )
