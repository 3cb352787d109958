"""Training on the `compiled` path straight from a client's stored examples, where nothing but their scale changes.

Each step reads its own batch into one small buffer. To prepare a whole chunk of batches would push a small model out
of the processor's cache.
"""

from itertools import islice

import numpy as np
import torch

from raysim.training.batches import Preprocessor, draw_epochs
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.program import SingleCall
from raysim.training.requests import Request
from raysim.training.trainers.compiled_optimizer import PackedTraining

_INDEX_BYTES = 8


class StoredSteps:
    """Takes steps of cross-entropy in the kernels, which also read and standardise the examples."""

    def __init__(self, network: CompiledNetwork, preprocessor: Preprocessor) -> None:
        self._network = network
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
        assert self._scales is not None
        network = self._network
        request = training.request
        step = training.step
        block = request.data.views[0]
        count = len(block.labels)
        batch_size = min(request.batch_size, count)
        size = network.graph.input_size
        if self._batch.shape[0] < batch_size * size:
            self._batch = self._batch.new_empty(batch_size * size)
        step.inputs = self._batch.data_ptr()
        source = (block.inputs.ctypes.data, block.inputs.dtype == np.uint8, size)
        target = (self._scales.mean.data_ptr(), self._scales.deviation.data_ptr(), step.inputs)
        is_bare_sgd = bool(request.optimizer and request.optimizer.is_bare_sgd)
        planned_rows = 0

        for epoch in draw_epochs(request.data, request.seed, request.augment):
            labels = block.labels[epoch.order].astype(np.int64, copy=False)
            order_address = epoch.order.ctypes.data
            labels_address = labels.ctypes.data
            for first in islice(range(0, count, batch_size), request.steps - training.steps_taken):
                rows = min(batch_size, count - first)
                if rows != planned_rows:
                    plan = network.plan(Mode(rows, training.trained_names, is_bare_sgd))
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
