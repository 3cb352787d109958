"""Batches that know the chunk which they were cut from, so that a teacher can see several steps' examples at once."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import NamedTuple

from torch import Tensor, nn

from raysim.models.stand_ins import is_compiled_teacher
from raysim.training.batches import Batch

_IMMUTABLE_TYPES = (int, float, bool, str, type(None))


class _Result(NamedTuple):
    """What a function gave for a whole chunk."""

    rows: tuple[Tensor, ...]
    """Those of each batch."""
    captured: list[object]
    """What `_describe_closure` said of the function then."""


class _Chunk:
    """Several batches in one, and what has been computed for its examples."""

    def __init__(self, examples: Batch, batch_size: int) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._results: dict[Callable[[Batch], Tensor], _Result] = {}

    def compute_rows(self, function: Callable[[Batch], Tensor], position: int) -> Tensor | None:
        """Return one batch's rows of the result, or None if the function must be called on that batch itself."""
        captured = _describe_closure(function)
        if captured is None:
            return None
        if function not in self._results:
            if position:  # It may be a new lambda in each step.
                return None
            self._results[function] = _Result(self._examples.per_example(function).split(self._batch_size), captured)
        result = self._results[function]
        return result.rows[position].clone() if captured == result.captured else None


def _describe_closure(function: object, depth: int = 3) -> list[object] | None:
    """Return values that differ once anything has changed that a function captures, or None if that cannot be told."""
    if type(function) is not FunctionType or function.__defaults__ or function.__kwdefaults__ or not depth:
        return None
    description: list[object] = []
    for cell in function.__closure__ or ():
        try:
            value = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return None
        if type(value) in _IMMUTABLE_TYPES or (isinstance(value, nn.Module) and is_compiled_teacher(value)):
            description.append(value)
        elif (inner := _describe_closure(value, depth - 1)) is not None:
            description.append((value, inner))
        else:
            return None
    return description


class _BatchOfChunk(Batch):
    # This is no field, so that a batch which is made from this one by `dataclasses.replace` does not inherit it.
    place: tuple[_Chunk, int] | None = None

    def per_example(self, function: Callable[[Batch], Tensor]) -> Tensor:
        is_edited = self.inputs._version or self.targets._version
        rows = self.place[0].compute_rows(function, self.place[1]) if self.place and not is_edited else None
        return super().per_example(function) if rows is None else rows


def split_chunk(chunk: Batch, batch_size: int) -> Iterator[Batch]:
    """Yield the batches of a chunk with one input."""
    if len(chunk) <= batch_size:
        yield chunk
        return
    shared = _Chunk(chunk, batch_size)
    columns = (values.split(batch_size) for values in (chunk.inputs, chunk.targets, chunk.indices))
    for position, (inputs, targets, indices) in enumerate(zip(*columns, strict=True)):
        # `.data` lets a loss change one batch in place without autograd minding the others.
        batch = _BatchOfChunk(inputs.data, targets.data, indices)
        vars(batch)["place"] = (shared, position)
        yield batch
