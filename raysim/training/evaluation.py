"""A model's loss and metrics on a range of examples."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.core.errors import ConfigError
from raysim.core.trees import map_tensors, tree_leaves
from raysim.data.clients.blocks import Examples
from raysim.metrics.base import Metric, Metrics, RankedMetric, Values, sum_tallies_by_group
from raysim.metrics.scores import SHOWN_MASKS, TOKENS, Tally
from raysim.models.outputs import logits_of, mask_classes, pixel_logits_of
from raysim.tasks.base import Task
from raysim.tasks.next_token import NO_TARGET
from raysim.training.batches import Batch
from raysim.training.model_cache import Evaluator


class _ForwardPass(NamedTuple):
    """A batch's outputs, the targets that the task takes with them, and the batch."""

    outputs: Any
    targets: Tensor
    batch: Batch


@torch.no_grad()
def evaluate(evaluator: Evaluator, examples: Examples, batch_size: int) -> Values:
    """Return the task's loss and metrics for each example, under the weights that the evaluator holds."""
    return _measure_examples(evaluator.task, _run_batches(evaluator, examples, batch_size))


@torch.no_grad()
def tally_examples(
    evaluator: Evaluator, examples: Examples, batch_size: int, metrics: Metrics, groups: np.ndarray, keeps_outputs: bool
) -> Tally:
    """Return the task's values for each example, and the sums of further `metrics` for each group of examples.

    `groups` has each example's group, such as its client. With `keeps_outputs`, the outputs come too if they are one
    tensor. A task that couples a batch gets all the examples at once, so that `batch_size` does not change its values.
    """
    task = evaluator.task
    present_groups, group_indices = np.unique(groups, return_inverse=True)
    passes: Iterable[_ForwardPass] = _run_batches(evaluator, examples, batch_size)
    within_clients = None
    if task.couples_batch:
        whole = _join_passes(passes)
        passes = [whole]
        if len(present_groups) > 1:
            within_clients = _measure_within_clients(task, whole, group_indices)
    collector = _MetricCollector(metrics, group_indices, len(present_groups), keeps_outputs, task.target_kind == "mask")
    values = _measure_examples(task, passes, collector.add if metrics or keeps_outputs else None)
    return Tally(values, present_groups, collector.sums, collector.join_outputs(), within_clients, collector.masks)


def find_first_failing(evaluator: Evaluator, examples: Examples) -> int | None:
    """Return the index of the first example that raises an exception by itself."""
    for index in range(len(examples)):
        try:
            evaluate(evaluator, Examples([examples.take(np.array([index]))]), 1)
        except Exception:
            return index
    return None


def select_examples(outputs: Any, rows: Tensor, count: int) -> Any:
    """Return some rows of a model's outputs for `count` examples. Tensors without a row for each stay whole."""
    return map_tensors(lambda values: values[rows] if values.shape[:1] == (count,) else values, outputs)


class _MetricCollector:
    """Collects from each batch what the further metrics need: sums for each group, or all the logits to rank."""

    def __init__(
        self, metrics: Metrics, group_indices: np.ndarray, group_count: int, keeps_outputs: bool, has_masks: bool
    ) -> None:
        self._summed_metrics = {name: metric for name, metric in metrics.items() if isinstance(metric, Metric)}
        self._has_ranked_metric = any(isinstance(metric, RankedMetric) for metric in metrics.values())
        self._group_indices = group_indices
        self._group_count = group_count
        self._keeps_outputs = keeps_outputs
        self._has_masks = has_masks
        self.masks: dict[int, np.ndarray] = {}
        self._logits: list[Tensor] = []
        self._targets: list[Tensor] = []
        self.sums: dict[str, Values] = {name: {} for name in self._summed_metrics}

    def add(self, forward: _ForwardPass) -> None:
        outputs, targets, batch = forward
        groups = self._group_indices[batch.indices.cpu().numpy()]
        if batch.tokens:  # Then the outputs have a row for each token.
            groups = np.repeat(groups, (batch.targets != NO_TARGET).sum(dim=1).cpu().numpy())
        for name, metric in self._summed_metrics.items():
            batch_sums = sum_tallies_by_group(metric, outputs, targets, groups, self._group_count)
            self.sums[name] = {part: self.sums[name].get(part, 0) + total for part, total in batch_sums.items()}
        if self._has_ranked_metric:
            self._keep(logits_of(outputs), targets)
        elif self._keeps_outputs and self._has_masks:
            self._keep_some_masks(forward)
        elif self._keeps_outputs:
            self._keep_if_logits(outputs, targets)

    def join_outputs(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the logits and the targets that were kept, if any."""
        if not self._logits:
            return None
        return torch.cat(self._logits).numpy(), torch.cat(self._targets).numpy()

    def _keep_some_masks(self, forward: _ForwardPass) -> None:
        """Keep the predicted masks of a few examples, which are spread evenly over all that are evaluated."""
        shown = np.linspace(0, len(self._group_indices) - 1, SHOWN_MASKS).round()
        indices = forward.batch.indices.cpu().numpy()
        with suppress(ConfigError):  # A user's task may take any outputs.
            logits = pixel_logits_of(forward.outputs, forward.targets.shape[1:])
            for row in np.flatnonzero(np.isin(indices, shown)):
                self.masks[int(indices[row])] = logits[row].argmax(dim=0).to("cpu", torch.int16).numpy()

    def _keep_if_logits(self, outputs: Any, targets: Tensor) -> None:
        try:
            logits = logits_of(outputs)
        except ConfigError:  # A user's task may take any outputs.
            return
        if logits.shape[:1] == targets.shape[:1]:
            self._keep(logits, targets)

    def _keep(self, logits: Tensor, targets: Tensor) -> None:
        dtype = torch.promote_types(logits.dtype, torch.float32)
        self._logits.append(logits.reshape(len(targets), -1).to("cpu", dtype, copy=True))
        self._targets.append(targets.cpu())


def _run_batches(evaluator: Evaluator, examples: Examples, batch_size: int) -> Iterator[_ForwardPass]:
    for batch in evaluator.preprocessor.batches(examples, np.arange(len(examples)), batch_size):
        outputs, targets = evaluator.run_in_eval_mode(batch)
        yield _ForwardPass(mask_classes(outputs, examples.open_classes), targets, batch)


def _join_passes(passes: Iterable[_ForwardPass]) -> _ForwardPass:
    """Return the pass that all the batches would have made as one, without holding their inputs."""
    # An execution path may write the next batch's outputs over these, so they are cloned.
    results = [(map_tensors(Tensor.clone, outputs), targets, batch.indices) for outputs, targets, batch in passes]
    batch_lengths = [(len(indices),) for _, _, indices in results]
    tensors: list[list[Tensor]] = [
        [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)] for result in results
    ]
    columns = zip(*tensors, strict=True)

    def join_next_column(first: Tensor) -> Tensor:
        """Return one tensor joined over all the batches. If it has no row for each example, the first batch's stays."""
        column = next(columns)
        return torch.cat(column) if [values.shape[:1] for values in column] == batch_lengths else first

    outputs, targets, indices = map_tensors(join_next_column, results[0])
    return _ForwardPass(outputs, targets, Batch(None, targets, indices))


def _measure_within_clients(task: Task, whole: _ForwardPass, clients: np.ndarray) -> Values:
    """Measure each client's examples as one batch, and return the values in the examples' order."""

    def select_client(rows: Tensor) -> _ForwardPass:
        targets = whole.targets[rows]
        return _ForwardPass(select_examples(whole.outputs, rows, len(whole.batch)), targets, Batch(None, targets, rows))

    order = np.argsort(clients, kind="stable")
    rows_by_client = torch.from_numpy(order).to(whole.targets.device).split(np.bincount(clients).tolist())
    values_by_client = _measure_examples(task, map(select_client, rows_by_client))
    return {name: values[order.argsort()] for name, values in values_by_client.items()}


def _measure_examples(
    task: Task, passes: Iterable[_ForwardPass], observe: Callable[[_ForwardPass], None] | None = None
) -> Values:
    """Return the task's loss and each of its metrics for each example, in float64."""
    pieces: dict[str, list[Tensor]] = {}
    for forward in passes:
        outputs, targets, batch = forward
        measured = {"loss": task.loss(outputs, targets), **task.metrics(outputs, targets)}
        if observe:
            observe(forward)
        if batch.tokens:
            measured = _sum_over_tokens(measured, batch)
        for name, values in measured.items():
            if not isinstance(values, Tensor) or values.shape[:1] != (len(batch),):
                raise ValueError(
                    f"the task's {name!r} must be a tensor with one value for each example, "
                    "as reduction='none' gives, and not a mean over the batch"
                )
            pieces.setdefault(name, []).append(values.reshape(len(batch), -1).double().mean(dim=1))
    return {name: torch.cat(values).cpu().numpy() for name, values in pieces.items()}


def _sum_over_tokens(by_token: dict[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """Return each value's sum over each sentence's tokens, and under `TOKENS` the number of those."""
    is_target = batch.targets != NO_TARGET
    zeros = torch.zeros_like(is_target, dtype=torch.float64)
    sums = {name: zeros.masked_scatter(is_target, values.double()).sum(dim=1) for name, values in by_token.items()}
    sums[TOKENS] = is_target.sum(dim=1)
    return sums
