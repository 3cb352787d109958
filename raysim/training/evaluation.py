"""A model's loss and metrics on a run of examples."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raysim.core.errors import ConfigError
from raysim.data.clients.blocks import Examples
from raysim.metrics.base import Metric, Metrics, Ranked, Values, sums_by_group
from raysim.metrics.scores import TOKENS, Tally
from raysim.models.next_token import NO_TARGET
from raysim.models.tasks import logits_of
from raysim.training.batches import Batch
from raysim.training.equipment import Evaluating

Observer = Callable[[Any, Tensor, Batch], None]


@torch.no_grad()
def evaluate(equipment: Evaluating, examples: Examples, size: int, observe: Observer | None = None) -> Values:
    """Each metric of each example, in float64, under the weights that the model holds, `size` at a time.

    For text, each is a sum over the sentence's tokens, and `TOKENS` counts those.
    """
    task = equipment.task
    values: dict[str, list[Tensor]] = {}
    for batch in equipment.preprocessor.batches(examples, np.arange(len(examples)), size):
        outputs, targets = equipment.evaluated(batch)
        measured = {"loss": task.loss(outputs, targets), **task.metrics(outputs, targets)}
        if observe:
            observe(outputs, targets, batch)
        if batch.tokens:
            is_real = batch.targets != NO_TARGET
            zeros = torch.zeros_like(is_real, dtype=torch.float64)
            measured = {
                name: zeros.masked_scatter(is_real, value.double()).sum(dim=1) for name, value in measured.items()
            }
            measured[TOKENS] = is_real.sum(dim=1)
        for name, value in measured.items():
            if not isinstance(value, Tensor) or value.shape[:1] != (len(batch),):
                raise ValueError(
                    f"the task's {name!r} must be a tensor with one value for each example, "
                    "as reduction='none' gives, and not a mean over the batch"
                )
            values.setdefault(name, []).append(value.reshape(len(batch), -1).double().mean(dim=1))
    return {name: torch.cat(pieces).cpu().numpy() for name, pieces in values.items()}


def tallied(
    equipment: Evaluating,
    examples: Examples,
    size: int,
    metrics: Metrics,
    groups: np.ndarray,
    keeps: bool,
) -> Tally:
    """`groups` has each example's. With `keeps`, the outputs come too if they are one tensor."""
    present, places = np.unique(groups, return_inverse=True)
    sums: dict[str, Values] = {name: {} for name, metric in metrics.items() if isinstance(metric, Metric)}
    ranks, kept = any(isinstance(metric, Ranked) for metric in metrics.values()), list[tuple[Tensor, Tensor]]()

    def observe(outputs: Any, targets: Tensor, batch: Batch) -> None:
        own = places[batch.indices.cpu().numpy()]
        own = np.repeat(own, (batch.targets != NO_TARGET).sum(dim=1).cpu().numpy()) if batch.tokens else own
        for name, metric in metrics.items():
            if isinstance(metric, Metric):
                parts = sums_by_group(metric, outputs, targets, own, len(present))
                sums[name] = {part: sums[name].get(part, 0) + total for part, total in parts.items()}
        if ranks or keeps:
            with suppress(*[] if ranks else [ConfigError]):  # a user's task may take any outputs
                logits = logits_of(outputs)
                if ranks or logits.shape[:1] == targets.shape[:1]:
                    wide = torch.promote_types(logits.dtype, torch.float32)
                    kept.append((logits.reshape(len(targets), -1).to("cpu", wide, copy=True), targets.cpu()))

    values = evaluate(equipment, examples, size, observe if metrics or keeps else None)
    outputs, targets = (torch.cat(column).numpy() for column in zip(*kept, strict=True)) if kept else (None, None)
    return Tally(values, present, sums, None if outputs is None or targets is None else (outputs, targets))


def first_failing(equipment: Evaluating, examples: Examples) -> int | None:
    """The place of the first example that raises an exception by itself."""

    def fails(place: int) -> bool:
        try:
            evaluate(equipment, Examples([examples.take(np.array([place]))]), 1)
        except Exception:
            return True
        return False

    return next(filter(fails, range(len(examples))), None)
