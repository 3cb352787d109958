"""A column of labels as class numbers, as a row of 0 and 1 for each example, or as values to regress on."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raysim.core.errors import DataError
from raysim.core.notices import notify
from raysim.data.encoding import categories
from raysim.data.encoding.column_types import is_array, is_list, is_number
from raysim.data.encoding.decode import as_arrays
from raysim.storage.tables import Place

MAX_LABEL_VALUES = 1 << 30
NO_LABEL = -1


@dataclass(frozen=True)
class Labels:
    values: np.ndarray
    classes: list[str] | None = None
    """Where an example has one."""
    tags: list[str] | None = None
    """Where it has any number."""
    has_named_classes: bool = False
    """Whether the source's metadata or its header names them, and not its rows."""
    target_shape: list[int] | None = None
    """The shape that an example's regression targets had before they were made flat."""
    is_absent: np.ndarray | None = None
    """Which rows have no label. Their values are 0."""

    def facts(self) -> dict[str, Any]:
        """Return what a `Decoded` keeps of the labels besides their values."""
        return {name: value for name, value in vars(self).items() if name not in ("values", "is_absent")}


class LabelDecoder:
    def __init__(self, columns: tuple[str, ...], task: str, names: list[str] | None) -> None:
        """`task` is classification, multilabel or regression. `names` are those that the file gives its classes."""
        self._column, self._task, self._names = ", ".join(columns), task, list(columns) if len(columns) > 1 else names
        self._targets: list[np.ndarray] = []
        self._target_shape: list[int] | None = None
        self._cells: list[pa.Array] = []
        self._lengths: list[np.ndarray] = []

    def add(self, cells: pa.Array, place: Place) -> None:
        place.refuse_missing(cells)
        if self._task == "regression":
            if not (is_number(cells.type) or is_array(cells.type)):
                raise place.error(0, "regression needs numbers as labels")
            arrays = as_arrays(cells, place)
            self._target_shape = list(arrays.shape[1:])
            targets = arrays.reshape(len(cells), -1).astype(np.float32)
            if self._targets and targets.shape[1] != (first := self._targets[0].shape[1]):
                raise place.error(0, f"it has {targets.shape[1]} values, but the first has {first}")
            self._targets.append(targets)
            return
        cells = getattr(cells, "storage", cells)
        lengths = pc.list_value_length(cells).to_numpy() if is_list(cells.type) else np.ones(len(cells), np.int32)
        if is_list(cells.type):
            rows = np.repeat(np.arange(len(cells)), lengths)
            where = pa.array(rows + place.first_row) if place.where is None else place.where.take(rows)
            cells, place = cells.flatten(), Place(place.origin, place.column, 0, where)
        self._lengths.append(lengths)
        if len(cells):
            self._cells.append(cells := categories.as_categories(cells, place))
        if self._names and pa.types.is_integer(cells.type):
            values, count = cells.to_numpy(), len(self._names)
            place.refuse_any(
                (values < NO_LABEL) | (values >= count), f"the label is none of the file's {count} classes"
            )

    def finish(self, training_rows: int, is_minus_one_listed: bool | None) -> Labels:
        """`is_minus_one_listed` says whether `data.classes` has the label -1, and is None without that key."""
        if self._targets:
            return Labels(np.concatenate(self._targets), target_shape=self._target_shape)
        is_absent = self._find_absent(training_rows, is_minus_one_listed)
        labels = self._of_classes() if is_absent is None else self._of_labelled_rows(is_absent)
        return replace(labels, has_named_classes=(labels.classes or labels.tags) == self._names)

    def _find_absent(self, training_rows: int, is_minus_one_listed: bool | None) -> np.ndarray | None:
        """Return which rows have a label of -1 that means none, if any do. It is a class in data such as -1 and 1."""
        if not self._cells or not all(pa.types.is_integer(cells.type) for cells in self._cells):
            return None
        is_minus_one = pa.chunked_array(self._cells).to_numpy() == NO_LABEL
        if not is_minus_one.any():
            return None
        if self._task == "multilabel" or any((lengths != 1).any() for lengths in self._lengths):
            if self._names:
                raise DataError(f"data.label: a list in {self._column!r} has -1, which is none of the file's classes.")
            return None
        if self._names:
            return np.asarray(is_minus_one)
        is_class = is_minus_one[:training_rows].any() if is_minus_one_listed is None else is_minus_one_listed
        return None if is_class else np.asarray(is_minus_one)

    def _of_labelled_rows(self, is_absent: np.ndarray) -> Labels:
        if is_absent.all():
            raise DataError(f"data.label: every row of {self._column!r} is -1, which means that it has no label.")
        present = pa.chunked_array(self._cells).filter(~is_absent).combine_chunks()
        numbers = np.zeros(len(is_absent), np.int64)
        numbers[~is_absent], names = categories.number_classes([present], self._column, self._names)
        return Labels(numbers, names, is_absent=is_absent)

    def _of_classes(self) -> Labels:
        if not self._cells:
            raise DataError(f"data.label: every list in the column {self._column!r} is empty.")
        lengths, is_multilabel = np.concatenate(self._lengths), self._task == "multilabel"
        numbers, names = categories.number_classes(self._cells, self._column, self._names)
        is_single, width = (lengths == 1).all(), int(lengths[0])
        if is_single and not is_multilabel:
            return Labels(numbers, names)
        if (lengths == width).all() and pa.types.is_integer(self._cells[0].type):
            values = pa.chunked_array(self._cells).to_numpy().reshape(-1, width)
            if np.isin(values, (0, 1)).all():
                has_names = self._names and len(self._names) == width
                return self._of_flags(
                    values, self._names if has_names and self._names else list(map(str, range(width)))
                )
            if not is_multilabel:
                raise DataError(
                    f"data.label: {self._column!r} has {width} numbers in each row, and not only 0 and 1. For "
                    "vectors of targets set task: regression, and for lists of classes task: multilabel."
                )
        if len(lengths) * len(names) > MAX_LABEL_VALUES:
            raise DataError(
                f"data.label: {len(names):,} labels for {len(lengths):,} rows are over the limit of 2³⁰ values."
            )
        flags = np.zeros((len(lengths), len(names)), np.float32)
        flags[np.repeat(np.arange(len(lengths)), lengths), numbers] = 1
        return Labels(flags, tags=names)

    def _of_flags(self, flags: np.ndarray, names: list[str]) -> Labels:
        if self._task != "multilabel" and (flags.sum(axis=1) == 1).all():
            notify(f"The labels in {self._column!r} are one-hot, and are read as {len(names)} classes.")
            return Labels(flags.argmax(axis=1), names)
        return Labels(flags.astype(np.float32), tags=names)
