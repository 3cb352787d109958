"""Running a model on a few examples in each mode, to find out whether its Python is pure."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from raysim.core.errors import brief
from raysim.models.anatomy import call
from raysim.training.layers import guard_batch_norm, set_mode
from raysim.training.purity.batch_sizes import DEPENDS_ON_SIZE, SizeRange
from raysim.training.purity.hooks import is_altered
from raysim.training.purity.reach import ImpureError, Reach
from raysim.training.purity.tensors import TensorWatch

ALTERED = "has hooks, TorchScript, a replaced forward or a tensor subclass"

MakeInputs = Callable[[int], Any]
"""Returns a model's inputs for a batch of so many examples."""


@dataclass(frozen=True)
class Purity:
    """What is known about a model's Python."""

    impurity: str | None = None
    """Why it is not known to be pure, as the end of a sentence that begins with "it"."""
    largest_batch: float = math.inf
    """The model takes the same branches at every batch size up to this one."""
    differs_by_mode: bool = False
    """Whether it runs other operations in training than in evaluation."""

    def find_objection(self, largest_batch: float = math.inf) -> str | None:
        """Return why trial steps would not show all that the model does on batches of up to this size."""
        if self.impurity is None and self.largest_batch < largest_batch:
            return DEPENDS_ON_SIZE
        return self.impurity


@torch.no_grad()
def inspect_model(model: nn.Module, make_inputs: MakeInputs) -> Purity:
    """Return what is known about a model, which is of no further use afterwards.

    A pure model runs the same operations whenever it is called in the same mode. What an impure one has changed
    outside itself is put back.
    """
    if is_altered(model):
        return Purity(ALTERED)
    guard_batch_norm(model)
    sizes = SizeRange()
    try:
        reach = Reach(model)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(reach.snapshot.restore)
            in_training = _inspect_mode(model, True, make_inputs, reach, sizes)
            in_evaluation = _inspect_mode(model, False, make_inputs, reach, sizes)
    except ImpureError as error:
        return Purity(str(error))
    except Exception as error:  # from anywhere in the user's code
        return Purity(f"fails in a trial ({type(error).__name__}: {brief(str(error))})")
    return Purity(None, sizes.largest, in_training != in_evaluation)


def _inspect_mode(model: nn.Module, trains: bool, make_inputs: MakeInputs, reach: Reach, sizes: SizeRange) -> list[str]:
    """Return the operations that the model runs in one mode. Raises `ImpureError`."""

    def watch_call(batch_size: int, smaller: TensorWatch | None = None) -> TensorWatch:
        inputs = make_inputs(batch_size)
        watch = TensorWatch(reach, batch_size, sizes, smaller)
        with watch.replacing_len(), watch, reach.following():
            set_mode(model, trains)
            modes = [layer.training for layer in model.modules()]
            call(model, inputs)
        if modes != [layer.training for layer in model.modules()]:
            raise ImpureError("switches a layer's mode as it runs")
        changed = reach.snapshot.find_change()
        if changed:
            raise ImpureError(f"changes {changed} as it runs")
        return watch

    pair = watch_call(2)
    instructions = reach.executed
    if not pair.may_know_size:
        return pair.operations
    try:
        triple = watch_call(3, pair)
    except Exception:
        raise ImpureError(DEPENDS_ON_SIZE) from None
    # A loop over the examples runs the same instructions, but more operations.
    if reach.executed != instructions or triple.operations != pair.operations:
        raise ImpureError(DEPENDS_ON_SIZE)
    # After `squeeze`, the number of dimensions tells a model that it has a single example.
    try:
        watch_call(1)
    except Exception:  # then it fails on every path, if the run has such a batch
        return pair.operations
    if reach.executed != instructions:
        raise ImpureError(DEPENDS_ON_SIZE)
    return pair.operations
