"""Running batches through a compiled network, for the `compiled` path."""

import numpy as np

from raysim.core.errors import ConfigError
from raysim.tasks.base import Task
from raysim.tasks.supervised import Classification
from raysim.training.backward import run_backward
from raysim.training.batches import Batch, Preprocessor
from raysim.training.chunks import split_chunk
from raysim.training.compiled.network import CompiledNetwork, ExecutionPlan
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.program import StepState
from raysim.training.compiled.task_losses import TaskLoss, are_class_labels
from raysim.training.requests import Request
from raysim.training.steps import OutputLoss
from raysim.training.trainers.compiled_optimizer import PackedTraining


class CompiledSteps:
    """Differentiates batches in the kernels. They take cross-entropy themselves, and PyTorch takes any other loss."""

    def __init__(self, network: CompiledNetwork, task: Task, preprocessor: Preprocessor) -> None:
        self.network = network
        self._task_loss = TaskLoss(task, network.library, network.dtype)
        self._preprocessor = preprocessor
        graph = network.graph
        has_logits = graph.ending in (None, "log_softmax") and len(graph.output_shape) == 1
        self.has_compiled_loss = has_logits and type(task) is Classification
        """Whether the task's loss is the kernels' cross-entropy."""

    def run_batches(self, training: PackedTraining) -> None:
        """Take a step for each of the request's batches. Without an optimizer, only add up their gradients."""
        network = self.network
        request = training.request
        step = training.step
        optimizer = request.optimizer
        batch_size = request.batch_size
        is_bare_sgd = bool(optimizer and optimizer.is_bare_sgd)
        for chunk in request.iterate_chunks(self._preprocessor):
            inputs = network.check_inputs(chunk.inputs)
            labels = chunk.targets
            chunk_size = len(chunk)
            takes_loss = self.can_take_loss(request, chunk)
            batches = split_chunk(chunk, batch_size)
            for first in range(0, chunk_size, batch_size):
                rows = min(batch_size, chunk_size - first)
                plan = network.plan(Mode(rows, training.trained_names, is_bare_sgd))
                step.inputs = inputs.data_ptr() + first * network.example_bytes
                training.begin_step(rows)
                _seeds = plan.draw_masks(step, request.seed, training.steps_taken)
                if takes_loss:
                    step.labels = labels.data_ptr() + first * labels.itemsize
                    plan.whole.run(step)
                else:
                    self._differentiate_in_pytorch(plan, step, request, next(batches))
                if optimizer:
                    plan.update.run(step)
                training.end_step(rows, step.loss)
                if training.counter_gains.size:
                    training.counter_gains += plan.counter_increments

    def differentiate(self, request: Request, step: StepState, batch: Batch, step_number: int) -> np.ndarray:
        """Leave one batch's gradient in the network and its loss in `step`, and return what the counters gain."""
        plan = self.network.plan(Mode(len(batch), self.network.all_names, False))
        inputs = self.network.check_inputs(batch.inputs)
        step.inputs = inputs.data_ptr()
        _seeds = plan.draw_masks(step, request.seed, step_number)
        if self.can_take_loss(request, batch):
            step.labels = batch.targets.data_ptr()
            plan.whole.run(step)
        else:
            self._differentiate_in_pytorch(plan, step, request, batch)
        return plan.counter_increments

    def can_take_loss(self, request: Request, batch: Batch) -> bool:
        """Return whether the kernels can take this loss. If not, PyTorch does, or says what is wrong with a label."""
        if request.loss is not None or not self.has_compiled_loss:
            return False
        return are_class_labels(batch.targets, len(batch), self.network.graph.output_shape[0])

    def _differentiate_in_pytorch(self, plan: ExecutionPlan, step: StepState, request: Request, batch: Batch) -> None:
        """Run the forward and backward passes in the kernels, and the loss between them in PyTorch."""
        plan.forward.run(step)
        raw_outputs = plan.outputs.clone().requires_grad_()
        outputs = self.network.apply_ending(raw_outputs.clone())  # The loss may change them in place.
        if isinstance(request.loss, OutputLoss):
            loss = request.loss.of_outputs(outputs, batch)
        else:
            loss = self._task_loss.compute_mean(outputs, batch.targets)
        run_backward(loss)
        if raw_outputs.grad is None:
            raise ConfigError("client.train: output_loss does not depend on the outputs. Give such a loss as loss=.")
        plan.output_gradient.copy_(raw_outputs.grad)
        step.loss = loss.item()
        plan.backward.run(step)
