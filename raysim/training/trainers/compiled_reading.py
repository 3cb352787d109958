"""Training on the `compiled` path straight from a client's stored examples, where nothing but their scale changes.

Each step reads its own batch into one small buffer. To prepare a whole chunk of batches would push a small model out
of the processor's cache.
"""

import math
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from raysim.training.batches import Preprocessor, Scales, draw_epochs
from raysim.training.compiled.frozen_body import split_off_head
from raysim.training.compiled.graph import Graph
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.program import SingleCall
from raysim.training.requests import Request
from raysim.training.trainers.compiled_optimizer import PackedTraining

_INDEX_BYTES = 8
# A frozen body's features are kept for a client's epochs if they, and the inputs, are no more than so many values.
_MOST_KEPT_VALUES = 1 << 22


class _Source(NamedTuple):
    """The values that a request's steps read, and the layers that they then run."""

    values: np.ndarray
    scales: Scales
    graph: Graph | None = None
    """None stands for the whole network."""


class StoredSteps:
    """Takes steps of cross-entropy in the kernels, which also read and standardise the examples."""

    def __init__(self, network: CompiledNetwork, preprocessor: Preprocessor) -> None:
        self._network = network
        self._preprocessor = preprocessor
        self._find_head = lru_cache(partial(split_off_head, network.graph))
        self._scales = preprocessor.find_scale_of_each_value()
        self._read_examples = SingleCall(network.library, "read_examples")
        self._batch = torch.empty(0, dtype=network.dtype)
        self._stored_types = (np.uint8, self._batch.numpy().dtype)

    def accepts(self, request: Request) -> bool:
        """Return whether the request trains by the task's loss, on one array of examples that have valid classes."""
        data = request.data
        is_changed = request.augment or request.alter or request.mixing or data.is_random
        if self._scales is None or request.loss is not None or is_changed or len(data.views) != 1:
            return False
        graph = self._network.graph
        inputs = data.views[0].inputs
        labels = data.views[0].labels
        if inputs.shape[1:] != graph.input_shape or inputs.dtype not in self._stored_types:
            return False
        if not inputs.flags.c_contiguous or labels.shape != inputs.shape[:1] or labels.dtype.kind not in "iu":
            return False
        classes = labels.tolist()
        return bool(min(classes) >= 0 and max(classes) < graph.output_shape[0])

    def run_batches(self, training: PackedTraining) -> None:
        """Take a step for each of the request's batches. Without an optimizer, only add up their gradients."""
        network = self._network
        request = training.request
        step = training.step
        block = request.data.views[0]
        count = len(block.labels)
        batch_size = min(request.batch_size, count)
        values, scales, graph = self._choose_source(training)
        size = values.size // count
        if self._batch.shape[0] < batch_size * size:
            self._batch = self._batch.new_empty(batch_size * size)
        step.inputs = self._batch.data_ptr()
        source = (values.ctypes.data, values.dtype == np.uint8, size)
        target = (scales.mean.data_ptr(), scales.deviation.data_ptr(), step.inputs)
        is_bare_sgd = bool(request.optimizer and request.optimizer.is_bare_sgd)
        planned_rows = 0

        for epoch in draw_epochs(request.data, request.seed, request.augment):
            labels = block.labels[epoch.order].astype(np.int64, copy=False)
            order_address = epoch.order.ctypes.data
            labels_address = labels.ctypes.data
            for first in islice(range(0, count, batch_size), request.steps - training.steps_taken):
                rows = min(batch_size, count - first)
                if rows != planned_rows:
                    plan = network.plan(Mode(rows, training.trained_names, is_bare_sgd), graph=graph)
                    planned_rows = rows
                self._read_examples.run_with(*source, order_address + first * _INDEX_BYTES, rows, *target)
                step.labels = labels_address + first * _INDEX_BYTES
                training.begin_step(rows)
                _seeds = plan.draw_masks(step, request.seed, training.steps_taken)
                plan.whole.run(step)
                if request.optimizer:
                    plan.update.run(step)
                training.end_step(rows, step.loss)
                if training.counter_gains.size:
                    training.counter_gains += plan.counter_increments
            if training.steps_taken == request.steps:
                return

    def _choose_source(self, training: PackedTraining) -> _Source:
        """Return the stored examples or, where only the head trains for several epochs, the body's features."""
        assert self._scales is not None
        request = training.request
        inputs = request.data.views[0].inputs
        count = len(inputs)
        has_several_epochs = request.steps >= 2 * math.ceil(count / request.batch_size)
        head = self._find_head(training.trained_names) if request.mask and has_several_epochs else None
        if head is None or max(inputs.size, count * head.features.size) > _MOST_KEPT_VALUES:
            return _Source(inputs, self._scales)
        normalized = self._preprocessor.normalize(torch.from_numpy(inputs.copy()))  # stored arrays may be read-only
        _, features = self._network.evaluate(training.step, normalized, head.features)
        assert features is not None
        unscaled = Scales(torch.zeros_like(features[0]), torch.ones_like(features[0]))
        return _Source(features.numpy(), unscaled, head.graph)
