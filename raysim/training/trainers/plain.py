"""The `plain` path: one client at a time, through the worker's module and ordinary autograd."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from raysim.core.weights import Moments
from raysim.training.directions import GradientOracle, ModuleOracle
from raysim.training.model_cache import ModelCache, ModelRunner
from raysim.training.model_spec import ModelSpec
from raysim.training.requests import Request, Trained
from raysim.training.steps import Loss, StepsResult, compute_mean_gradient, run_local_steps
from raysim.training.trainers.base import GroupSize, Prepared, Trainer, TrainingFacts
from raysim.training.worker_model import WorkerModel


class PlainTrainer(Trainer):
    """The reference, which takes any model and any request."""

    path = "plain"
    group_sizes: ClassVar = {"cpu": GroupSize(512, 32), "cuda": GroupSize(2048, 64)}

    def __init__(self, model_cache: ModelCache, bf16: bool = False) -> None:
        self._model_cache = model_cache
        self._bf16 = bf16

    @classmethod
    def prepare(cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts) -> Prepared:
        return Prepared(model, other_models, cls.group_sizes[facts.device])

    @staticmethod
    def accepts(request: Request) -> bool:
        return True

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        return (train_module(self._model_cache.plain, request, self._bf16) for request in requests)


def train_module(
    runner: ModelRunner, request: Request, bf16: bool = False, oracle: GradientOracle | None = None
) -> Trained:
    """Carry out one request on the runner's module, by autograd. A `GradientSource` may get another `oracle`."""
    model = runner.model
    loss = request.loss or runner.mean_loss
    if bf16:
        loss = torch.autocast(model.device.type, torch.bfloat16)(loss)
    model.load(request.start)
    gradient = None
    with model.masked(request.mask), model.shared_state.isolated(request.seed):
        if request.optimizer:
            result = _take_steps(runner, request, loss, oracle)
        else:
            batches = request.batches(runner.preprocessor)
            gradient, mean_loss = compute_mean_gradient(model, batches, loss, request.seed, request.only_calls_model)
            result = StepsResult(0, mean_loss, Moments())
    return read_result(model, request, result, gradient)


def read_result(model: WorkerModel, request: Request, result: StepsResult, gradient: Tensor | None) -> Trained:
    """Return the result of a request that the model has just carried out. A mean `gradient` becomes its delta."""
    weights = model.read(copy=False)
    view = model.delta_views.create(request.base.parameters, weights.parameters)
    buffers = request.restore_frozen_buffers(weights.statistics, weights.counters)
    delta = view if gradient is None else gradient
    return Trained.unread(view.parameters, buffers, delta, result.steps, result.mean_loss, result.moments)


def _take_steps(runner: ModelRunner, request: Request, loss: Loss, oracle: GradientOracle | None) -> StepsResult:
    assert request.optimizer
    model = runner.model
    step_gradients = None
    if request.gradient_source:
        oracle = oracle or ModuleOracle(model, loss, request.seed, request.only_calls_model)
        step_gradients = request.gradient_source(request, model.flat, oracle, runner.preprocessor)
    return run_local_steps(
        model,
        request.batches(runner.preprocessor),
        loss,
        request.optimizer,
        request.seed,
        request.moments,
        defer=request.only_calls_model,
        frozen=~request.mask if request.mask else None,
        step_gradients=step_gradients,
    )
