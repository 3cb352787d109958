"""A method's loss of the module on the `compiled` path, and the change to the plain path where the loss needs that."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from raysim.core.weights import Moments, Weights
from raysim.models.stand_ins import make_stand_in
from raysim.training.batches import Batch
from raysim.training.chunks import split_chunk
from raysim.training.directions import GradResult, ModuleOracle
from raysim.training.model_cache import ModelCache
from raysim.training.requests import Request, Trained
from raysim.training.stand_ins.students import Student
from raysim.training.steps import (
    BatchGradients,
    StepsResult,
    average_gradients,
    differentiate_batches,
    follow_batch_gradients,
)
from raysim.training.trainers.compiled_optimizer import PackedTraining
from raysim.training.trainers.plain import read_result


def _make_student(model_cache: ModelCache, request: Request) -> tuple[Student, nn.Module]:
    """Return the backend for a request, and the stand-in that its loss gets."""
    network = model_cache.network
    profile = model_cache.profile
    assert network and profile
    trained_names = request.mask.names if request.mask else network.all_names
    student = Student(network, profile, model_cache.plain.model, model_cache.handovers, trained_names, request.seed)
    return student, make_stand_in(profile.stand_in_class, student)


class ModuleLossTraining:
    """Carries out a request in the kernels, up to the step in which its loss needs the real module, if any does."""

    def __init__(self, model_cache: ModelCache, request: Request) -> None:
        assert model_cache.network
        self._model_cache = model_cache
        self._model = model_cache.plain.model
        self._request = request
        self._training = PackedTraining(model_cache.network, request)
        self._student, self._stand_in = _make_student(model_cache, request)
        self._compiled_part: Trained | None = None
        """The result of the steps in the kernels, once they are over."""

    def run(self) -> Trained:
        student = self._student
        student.read_weights = lambda: self._finish_compiled_part().weights
        try:
            with self._model.masked(self._request.mask):
                trained = self._take_steps()
        except BaseException:
            self._training.network.vectors.gradient.zero_()
            raise
        finally:
            student.end_step()
        student.read_weights = partial(_read_final_weights, self._model_cache, trained)
        return trained

    def _take_steps(self) -> Trained:
        request = self._request
        training = self._training
        student = self._student
        assert request.loss
        is_bare_sgd = bool(request.optimizer and request.optimizer.is_bare_sgd)
        chunks = request.iterate_chunks(self._model_cache.preprocessor)
        batches = chain.from_iterable(split_chunk(chunk, request.batch_size) for chunk in chunks)
        for batch in batches:
            examples = len(batch)
            training.begin_step(examples)
            student.begin_step(training.step, training.steps_taken, is_bare_sgd)
            loss = student.differentiate(request.loss, self._stand_in, batch)
            if student.module is not None or not (is_bare_sgd or self._can_rest(student.find_unreached())):
                return self._continue_by_autograd(loss, batch, batches)
            only_plan = student.run_backward_passes()
            if request.optimizer and only_plan and not training.resting_names:
                only_plan.update.run(training.step)
            elif request.optimizer:
                training.network.plan_update(training.trained_names - training.resting_names).run(training.step)
            if training.counter_gains.size:
                training.counter_gains += sum(plan.counter_increments for plan in student.list_plans())
            training.end_step(examples, loss.item())
            student.end_step()
        return training.finish()

    def _can_rest(self, unreached: frozenset[str]) -> bool:
        """Return whether the kernels can step as `torch.optim` does where the loss does not reach these parameters.

        They can if the same ones sit out every step, wholly. A proximal term or a shift would still move them.
        """
        optimizer = self._request.optimizer
        training = self._training
        if not optimizer or unreached == training.resting_names:
            return True
        if training.steps_taken or optimizer.mu or optimizer.shift is not None:
            return False
        training.resting_names = unreached
        return True

    def _finish_compiled_part(self) -> Trained:
        self._compiled_part = self._compiled_part or self._training.finish()
        return self._compiled_part

    def _continue_by_autograd(self, loss: Tensor, batch: Batch, later_batches: Iterator[Batch]) -> Trained:
        """Finish the step whose loss has been evaluated, and take the later ones, as the plain path does."""
        request = self._request
        model = self._model
        assert request.loss
        self._student.finish_by_autograd()
        self._student.end_step()
        earlier = self._finish_compiled_part()
        steps_taken = self._training.steps_taken
        examples_before = self._training.examples
        examples = [len(batch)]

        def count_examples(batch: Batch) -> Batch:
            examples.append(len(batch))
            return batch

        loss_of_stand_in = _bind(request.loss, self._stand_in)
        later_batches = map(count_examples, later_batches)
        gradients = chain(
            [BatchGradients(model.collect_gradients(), loss.detach(), batch.weight)],
            differentiate_batches(model, later_batches, loss_of_stand_in, request.seed, steps_taken + 1),
        )
        gradient = None
        with model.shared_state.isolated(request.seed):
            if optimizer := request.optimizer:
                optimizer = replace(optimizer, lr_factors=optimizer.lr_factors and optimizer.lr_factors[steps_taken:])
                frozen = ~request.mask if request.mask else None
                later = follow_batch_gradients(model, gradients, optimizer, earlier.moments, frozen)
            else:
                gradient, mean_loss = average_gradients(model, gradients)
                later = StepsResult(0, mean_loss, Moments())
        earlier_share = examples_before / (examples_before + sum(examples))
        if gradient is not None and earlier_share:
            gradient.lerp_(earlier.delta, earlier_share)
        mean_loss = earlier_share * earlier.loss + (1 - earlier_share) * later.mean_loss
        return read_result(model, request, StepsResult(earlier.steps + later.steps, mean_loss, later.moments), gradient)


class ModuleLossOracle(ModuleOracle):
    """A `GradientOracle` that differentiates in the kernels until the loss needs the real module.

    The worker's module holds the buffers and takes the steps, as on the plain path.
    """

    def __init__(self, model_cache: ModelCache, request: Request) -> None:
        assert model_cache.network and request.loss
        self._network = model_cache.network
        self._student, self._stand_in = _make_student(model_cache, request)
        self._student.read_weights = model_cache.plain.model.read
        self._users_loss = request.loss
        super().__init__(model_cache.plain.model, _bind(request.loss, self._stand_in), request.seed, defer=False)

    def compute_gradient(self, parameters: Tensor, batch: Batch, number: int) -> GradResult:
        student = self._student
        if student.module is not None:
            return super().compute_gradient(parameters, batch, number)
        network = self._network
        model = self._model
        weights = Weights(parameters, *self.read_buffers())
        student.read_weights = lambda: weights
        student.begin_step(network.load(weights, network.packing.live_size), number, is_plain_sgd=False)
        try:
            loss = student.differentiate(self._users_loss, self._stand_in, replace(batch, inputs=batch.copied_inputs()))
            if student.module is not None:
                student.finish_by_autograd()
                gradients = model.collect_gradients()
                unreached = model.find_unreached(gradients)
                return GradResult(model.flatten(gradients).clone(), loss.detach(), batch.weight, unreached)
            student.run_backward_passes()
            if weights.statistics.numel():
                gains = sum(torch.from_numpy(plan.counter_increments) for plan in student.list_plans())
                self.load_buffers(Weights(parameters, network.statistics, weights.counters + gains))
            unreached_names = student.find_unreached()
            unreached = {position for position, slot in enumerate(model.slots) if slot.name in unreached_names}
            return GradResult(network.take_gradient(), loss.detach(), batch.weight, unreached)
        finally:
            student.end_step()
            student.read_weights = model.read


def _read_final_weights(model_cache: ModelCache, trained: Trained) -> Weights:
    """Return the weights for a stand-in that the method has kept, and uses after its request."""
    model_cache.check_idle()
    return trained.weights


def _bind(loss: Callable[[nn.Module, Batch], Tensor], stand_in: nn.Module) -> Callable[[nn.Module, Batch], Tensor]:
    """Return a loss that always gets the same object, since a method may tell its module by its identity."""
    return lambda module, batch: loss(stand_in, batch)
