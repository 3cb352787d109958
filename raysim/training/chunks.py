"""Batches that know the chunk which they were cut from, so that a teacher can see several steps' examples at once."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from raysim.training.batches import Batch


class _Chunk:
    """Several batches in one, and what has been computed for its examples."""

    def __init__(self, examples: Batch, batch_size: int) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._results: dict[Any, tuple[Tensor, ...]] = {}

    def compute_rows(self, function: Callable[[Batch], Tensor], position: int) -> Tensor | None:
        """Return one batch's rows of the result, or None for a function that the first batch did not ask for."""
        if function not in self._results:
            if position:  # It may be a new lambda in each step.
                return None
            self._results[function] = self._examples.per_example(function).split(self._batch_size)
        return self._results[function][position]


class _BatchOfChunk(Batch):
    # This is no field, so that a batch which is made from this one by `dataclasses.replace` does not inherit it.
    place: tuple[_Chunk, int] | None = None

    def per_example(self, function: Callable[[Batch], Tensor]) -> Tensor:
        rows = self.place[0].compute_rows(function, self.place[1]) if self.place else None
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
