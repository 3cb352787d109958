"""Refusals and warnings about how the decoded data is to be split and given to clients."""

from pathlib import PurePath

import numpy as np

from raysim.config.schema import Config
from raysim.config.tasks import TargetKind
from raysim.core.errors import ConfigError, DataError
from raysim.core.notices import join_names, notify
from raysim.data.caching.decoded import Decoded
from raysim.data.clients.layout import DataLayout
from raysim.data.encoding.categories import find_lookalikes
from raysim.storage.buckets import is_bucket_url
from raysim.storage.file_formats import infer_format_from_name

_PARTITIONS_WITHOUT_CLASSES = ("iid", "quantity", "natural", "file", "vertical")
_DATA_WITHOUT_CLASSES = {"tags": "multi-label data", "numbers": "a regression"}
# A larger population has ids, in which letter case may well count.
_MOST_TYPED_NAMES = 1000


def check_labels_suit_partition(config: Config, target_kind: TargetKind) -> None:
    """Refuse a partition by class for a task that has no classes."""
    if config.partition.kind in _PARTITIONS_WITHOUT_CLASSES or target_kind in ("class", "mask"):
        return
    problem = _DATA_WITHOUT_CLASSES.get(target_kind, "text")
    raise ConfigError(
        f"partition.kind: {config.partition.kind} cuts by class, and {problem} has none. Use iid or natural."
    )


def check_clients_are_not_overlooked(config: Config, decoded: Decoded) -> None:
    """A config gets its defaults without a look into a bucket's folder, so there `iid` may be only the default."""
    source = config.data.source
    is_folder_in_bucket = is_bucket_url(source) and not infer_format_from_name(PurePath(source.partition("?")[0]))
    is_default_partition = config.partition.kind == "iid" and not config.partition.clients and not config.data.client
    if is_folder_in_bucket and is_default_partition and decoded.has_clients:
        raise ConfigError(
            f"partition.kind: {source} has clients of its own. Set partition.kind: natural to keep them, "
            "or partition.clients to deal the examples out anew."
        )


def check_data_suits_settings(config: Config, decoded: Decoded) -> None:
    """Refuse the settings that need classes or images, if the data has none."""
    class_count = len(decoded.classes or ())
    is_image = [part["kind"] for part in decoded.parts] == ["image"]
    if config.data.stratify and not (class_count or decoded.mask_classes):
        raise _report_lack("data.stratify", "a class for each example")
    if config.client.class_weights and not class_count:
        raise _report_lack("client.class_weights", "a class for each example")
    if config.partition.label_noise and class_count < 2:
        raise _report_lack("partition.label_noise", "a class for each example, and two or more of them")
    if config.partition.rotation and not is_image:
        raise _report_lack("partition.rotation", "images")
    if config.partition.feature_noise and not is_image:
        raise _report_lack("partition.feature_noise", "images")


def refuse_lookalike_classes(decoded: Decoded) -> None:
    if pair := find_lookalikes(decoded.classes or decoded.tags or decoded.word_tags or []):
        raise DataError(
            f"data.classes: the labels {pair[0]!r} and {pair[1]!r} may be one class or two. List the classes there: "
            f"a name with several labels, as in {{NAME: {list(pair)}, ...}}, joins them."
        )


def warn_of_lookalike_clients(clients: DataLayout) -> None:
    if len(clients.sizes) > _MOST_TYPED_NAMES:
        return
    if pair := find_lookalikes([name for name in clients.client_names() if isinstance(name, str)]):
        notify(f"The names {pair[0]!r} and {pair[1]!r} count as different clients.")


def warn_of_unseen_classes(decoded: Decoded, training_rows: np.ndarray, test_rows: np.ndarray) -> None:
    if not decoded.classes:
        return
    training_counts = np.bincount(decoded.labels[training_rows], minlength=len(decoded.classes))
    test_counts = np.bincount(decoded.labels[test_rows], minlength=len(decoded.classes))
    unseen = np.flatnonzero((test_counts > 0) & (training_counts == 0))
    if unseen.size:
        names = [repr(decoded.classes[label]) for label in unseen]
        notify(
            f"Test labels that are never seen in training: {join_names(names, 10)}. "
            f"They are on {test_counts[unseen].sum()} of the {len(test_rows)} test examples."
        )


def _report_lack(key: str, need: str) -> ConfigError:
    return ConfigError(f"{key}: needs {need}, which this data does not have.")
