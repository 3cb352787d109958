"""Steps along `ClippedGradients` on the `compiled` path. A batch's examples go through the kernels together."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from raysim.core.environment import CPU
from raysim.core.randomness import derive_seed
from raysim.tasks.base import Task
from raysim.training.batches import Batch, Preprocessor
from raysim.training.clipping import ClippedGradients, PreparedPiece, count_expected_examples, find_clip_factor
from raysim.training.compiled.clipped_network import ClippedNetwork, ClippingPlan
from raysim.training.compiled.graph import UnsupportedError
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.compiled.program import StepState
from raysim.training.requests import Request, Trained
from raysim.training.steps import OutputLoss
from raysim.training.trainers.compiled_optimizer import PackedTraining
from raysim.training.trainers.compiled_steps import CompiledSteps
from raysim.training.trainers.suitability import is_built_in_task

# Each set of trained tensors has vectors of the model's size.
_CACHED_MASKS = 4


class ClippedSteps:
    """Takes a request's steps in the packed weights: the noise, then the clipped gradients, then the optimizer."""

    def __init__(self, steps: CompiledSteps, task: Task, preprocessor: Preprocessor) -> None:
        self._steps = steps
        self._network = steps.network
        self._task = task
        self._preprocessor = preprocessor
        self._get_clipped = functools.lru_cache(_CACHED_MASKS)(functools.partial(_build_clipped, self._network))
        self._inputs = torch.empty(0)
        """Those of the present chunk of examples, as the kernels read them."""
        self._takes_loss = False
        """Whether the kernels can take that chunk's loss."""

    @staticmethod
    def suits(request: Request) -> bool:
        """Return whether the request asks for clipped gradients of a loss of the outputs, on unaltered examples."""
        return type(request.gradient_source) is ClippedGradients and not (request.alter or request.has_module_loss)

    def accepts(self, request: Request) -> bool:
        """Return whether the request suits, and this network can take its examples together."""
        if not self.suits(request):
            return False
        return self._get_clipped(request.mask.names if request.mask else self._network.all_names) is not None

    def run(self, request: Request) -> Trained:
        """Carry out a request that this accepts."""
        training = PackedTraining(self._network, request, steps_move_idle=True)
        step = training.step
        clipped = self._get_clipped(training.trained_names)
        source = request.gradient_source
        assert clipped and isinstance(source, ClippedGradients)
        weight = 1 / count_expected_examples(request)
        clipped.noise.take_over(source.make_noise_generator(request, CPU), source.noise_std * weight)
        # A loss that draws from the global generator, as the masks do, must have its turn after each example's.
        takes_turns = self._network.graph.draws_globally and not self._has_known_loss(request)
        most_examples = 1 if takes_turns else clipped.most_examples
        for pieces in source.prepare_steps(request, self._preprocessor, most_examples):
            clipped.noise.draw(step)
            clipped.load_noise.run(step)
            loss_sum = 0.0
            examples = 0
            for piece in pieces:
                plan = clipped.get_plan(len(piece.numbers))
                step.gradient_weight = 1
                loss_sum += self._measure_examples(plan, step, request, piece)
                examples += len(piece.numbers)
                lengths = map(math.sqrt, plan.squared_norms.tolist())
                plan.factors[:] = [find_clip_factor(length, source.clip) for length in lengths]
                step.gradient_weight = weight
                plan.add_up.run(step)
            training.begin_step(examples)
            clipped.update.run(step)
            training.end_step(examples, loss_sum / max(1, examples))
        return training.finish()

    def _has_known_loss(self, request: Request) -> bool:
        """Return whether the loss is known to be a mean of the examples' own, and to draw nothing."""
        is_the_tasks = request.loss is None or (isinstance(request.loss, OutputLoss) and request.loss.is_the_tasks)
        return is_the_tasks and is_built_in_task(self._task)

    def _measure_examples(self, plan: ClippingPlan, step: StepState, request: Request, piece: PreparedPiece) -> float:
        """Run both passes, which leave the examples' squared norms in the plan, and return the sum of their losses."""
        chunk = piece.chunk
        if not piece.first:  # A new chunk begins.
            self._inputs = self._network.check_inputs(chunk.inputs)
            self._takes_loss = self._steps.can_take_loss(request, chunk)
        step.inputs = self._inputs.data_ptr() + piece.first * self._network.example_bytes
        _seeds = _draw_dropout_masks(plan, step, request.seed, piece.numbers)
        plan.squared_norms.fill(0)
        if self._takes_loss:
            step.labels = chunk.targets.data_ptr() + piece.first * chunk.targets.itemsize
            plan.whole.run(step)
            return float(step.loss)
        plan.forward.run(step)
        raw_outputs = plan.outputs.clone().requires_grad_()
        loss_sum = self._sum_losses(request, raw_outputs, piece.batch)
        plan.output_gradient.copy_(torch.autograd.grad(loss_sum, raw_outputs)[0])
        plan.backward.run(step)
        return loss_sum.item()

    def _sum_losses(self, request: Request, raw_outputs: Tensor, batch: Batch) -> Tensor:
        """Return the sum of the examples' losses. A user's loss could mix the examples, so it gets one at a time."""
        if self._has_known_loss(request):
            return self._compute_mean_loss(request, raw_outputs, batch) * len(batch)
        rows = enumerate(raw_outputs.split(1))
        losses = [self._compute_mean_loss(request, outputs, batch.rows(row, row + 1)) for row, outputs in rows]
        return torch.stack(losses).sum()

    def _compute_mean_loss(self, request: Request, raw_outputs: Tensor, batch: Batch) -> Tensor:
        outputs = self._network.apply_ending(raw_outputs.clone())  # The loss may change them in place.
        if isinstance(request.loss, OutputLoss):
            return request.loss.of_outputs(outputs, batch)
        return self._task.mean_loss(outputs, batch.targets)


def _build_clipped(network: CompiledNetwork, trained_names: frozenset[str]) -> ClippedNetwork | None:
    """Return the network's plans for clipping, or None if its examples cannot go through together."""
    try:
        return ClippedNetwork(network, trained_names)
    except UnsupportedError:
        return None


def _draw_dropout_masks(plan: ClippingPlan, step: StepState, seed: int, numbers: list[int]) -> np.ndarray | None:
    """Draw the masks that each example would get alone. The caller must hold the result until the step has run."""
    for example in range(len(numbers) if plan.torch_masks else 0):
        for mask, values in plan.torch_masks:
            mask.draw(values, example)
    if not plan.seed_keys:
        return None
    seeds = np.array([derive_seed(seed, "dropout", number, *key) for key in plan.seed_keys for number in numbers])
    step.seeds = seeds.ctypes.data
    return seeds
