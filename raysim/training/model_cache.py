"""The copies of one model that a worker holds, and the ways to run them."""

import copy
import math
import platform
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from raysim.core.errors import ConfigError
from raysim.core.weights import Weights
from raysim.data.clients.blocks import Examples
from raysim.data.description import Description
from raysim.models.frozen_base import load_frozen_tensors
from raysim.tasks.base import Task
from raysim.training.batches import Batch, Preprocessor
from raysim.training.compiled.graph import Graph
from raysim.training.compiled.library import UnavailableError
from raysim.training.compiled.network import CompiledNetwork
from raysim.training.compiled.task_losses import TaskLoss
from raysim.training.flat_model import FlatModel
from raysim.training.layers import guard_batch_norm
from raysim.training.operators.fast_layers import FastLayers, MemoryFormats
from raysim.training.purity.hooks import is_altered
from raysim.training.stand_ins.handovers import Handovers
from raysim.training.stand_ins.profile import ModuleProfile, profile_module
from raysim.training.stand_ins.teachers import Teachers
from raysim.training.worker_model import WorkerModel


def run_forward(task: Task, module: nn.Module, batch: Batch) -> tuple[Any, Tensor]:
    """Return the module's outputs and the batch's targets, as the task's loss and metrics take them."""
    return task.run_model(module, batch.inputs, batch.targets)


@dataclass(frozen=True)
class ModelRunner:
    """A worker's module, with all that it takes to train or evaluate it."""

    task: Task
    model: WorkerModel
    preprocessor: Preprocessor

    def predict(self, module: nn.Module, batch: Batch) -> tuple[Any, Tensor]:
        """Return the outputs and the targets, in whichever mode the module is."""
        return run_forward(self.task, module, batch)

    def mean_loss(self, module: nn.Module, batch: Batch) -> Tensor:
        return self.task.mean_loss(*self.predict(module, batch))

    def load(self, weights: Weights) -> None:
        self.model.load(weights)

    def run_in_eval_mode(self, batch: Batch) -> tuple[Any, Tensor]:
        """Return the outputs and the targets in eval mode."""
        with self.model.shared_state.isolated():
            self.model.module.eval()
            return self.predict(self.model.module, batch)


@dataclass
class NetworkEvaluator:
    """Evaluates a compiled network, with no module."""

    task: Task
    network: CompiledNetwork
    preprocessor: Preprocessor

    def load(self, weights: Weights) -> None:
        self._step = self.network.load(weights, self.network.packing.live_size, keep_copy=True)

    def run_in_eval_mode(self, batch: Batch) -> tuple[Any, Tensor]:
        outputs, _ = self.network.evaluate(self._step, batch.inputs)
        return outputs, batch.targets


@dataclass(frozen=True)
class ModuleEvaluator:
    """Evaluates a module that a method has made."""

    task: Task
    module: nn.Module
    preprocessor: Preprocessor

    def run_in_eval_mode(self, batch: Batch) -> tuple[Any, Tensor]:
        return run_forward(self.task, self.module.eval(), batch)


Evaluator = ModelRunner | NetworkEvaluator | ModuleEvaluator


@dataclass
class ModelCache:
    """The copies of one model on one device. Each is built when it is first needed, and all share frozen parameters.

    `ModelSpec.model_cache` makes it, and explains the fields that come from there.
    """

    build: Callable[[], nn.Module]
    frozen: dict[str, Tensor]
    task: Task
    data: Description
    device: torch.device
    dtype: torch.dtype
    """The type of the model's inputs."""
    kernels: MemoryFormats | None = None
    graph: Graph | None = None
    public: Callable[[], Examples] | None = None
    """Reads the examples of `data.public`."""
    micro_batch: int | None = None
    largest_batch: float = math.inf
    group_bytes: int = 0
    """The memory for clients that train together, `resources.group_memory_mb`."""
    is_training: bool = False
    """Whether a trainer is in the middle of a request."""
    handovers: Handovers = field(default_factory=Handovers)
    _frozen_on_device: dict[str, Tensor] = field(default_factory=dict)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.data, self.device, self.dtype)

    @cached_property
    def network(self) -> CompiledNetwork | None:
        """The compiled network, if the model has a graph."""
        if not self.graph:
            return None
        try:
            return CompiledNetwork(self.graph, self.frozen, self.dtype)
        except UnavailableError as error:
            raise ConfigError(
                f"resources.path: this run is on the compiled path, which the node {platform.node()} cannot run: "
                f"{error}. Mend that, or start a new run with resources.path=kernels."
            ) from None

    @cached_property
    def profile(self) -> ModuleProfile | None:
        """What it takes for the compiled network to stand in for the module, if it can."""
        if not (self.graph and self.network):
            return None
        return profile_module(
            partial(self._deep_copy_template, {}), self.graph, self.network.input_type, self.largest_batch
        )

    @cached_property
    def fastest(self) -> ModelRunner:
        """The module for code that only calls it, with faster layers if the model has them."""
        return self._build_runner(self.kernels)

    @cached_property
    def plain(self) -> ModelRunner:
        """The module with PyTorch's own layers, for code that differentiates it or takes it apart."""
        return self.fastest if self.kernels is None else self._build_runner(None)

    @cached_property
    def evaluator(self) -> ModelRunner | NetworkEvaluator:
        """The fastest way to evaluate weights."""
        return NetworkEvaluator(self.task, self.network, self.preprocessor) if self.network else self.fastest

    @cached_property
    def compute_mean_loss(self) -> Callable[[Any, Tensor], Tensor]:
        """Returns the task's mean loss of outputs and targets. Beside a compiled network, a kernel may take it."""
        if not self.network:
            return self.task.mean_loss
        return TaskLoss(self.task, self.network.library, self.dtype).compute_mean

    def check_idle(self) -> None:
        """Refuse to use the model from within its own training."""
        if self.is_training:
            raise ConfigError(
                "A loss called client.train, gradient, loss or outputs, which need the model that is training. "
                "Use a client.module instead."
            )

    def prepare_evaluator(self, model: Weights | nn.Module) -> Evaluator:
        """Return an evaluator for these weights or this module. It is valid until the next request or evaluation."""
        if isinstance(model, nn.Module):
            return ModuleEvaluator(self.task, model, self.preprocessor)
        self.check_idle()
        self.evaluator.load(model)
        return self.evaluator

    def build_module(self, weights: Weights, forward_only: bool, is_constant: bool = False) -> nn.Module:
        """Return a module in eval mode. It is new each time, so that nothing one client does to it reaches another.

        `is_constant` says that nobody changes these weights in place, so that all their modules can share one copy.
        """
        build_real_module = partial(self._build_real_module, forward_only)
        if self.profile:
            return self._teachers.make(weights, is_constant, build_real_module)
        return build_real_module(weights, {})

    def list_changed_attributes(self) -> list[str]:
        """Return the names of the plain attributes that training has changed, in the modules built so far."""
        runners = (vars(self)[name] for name in ("fastest", "plain") if name in vars(self))
        return sorted({name for runner in runners for name in runner.model.state_guard.changed})

    @cached_property
    def _teachers(self) -> Teachers:
        assert self.profile and self.graph
        return Teachers(self.profile, partial(CompiledNetwork, self.graph, self.frozen, self.dtype))

    def _build_real_module(self, forward_only: bool, weights: Weights, parameters: Mapping[str, Tensor]) -> nn.Module:
        module = self._deep_copy_template(parameters) if parameters else self._copy_template()
        FlatModel(module, self.device).load(weights)
        guard_batch_norm(module)
        if forward_only and self.kernels:
            FastLayers(module, self.kernels)
        module.eval()
        return module

    def _build_runner(self, layout: MemoryFormats | None) -> ModelRunner:
        model = WorkerModel(self._build_sharing_frozen(), self.device, layout, self.micro_batch)
        return ModelRunner(self.task, model, self.preprocessor)

    @cached_property
    def _template(self) -> nn.Module:
        """A module that never runs, since copying it is faster than building one."""
        return self._build_sharing_frozen()

    @cached_property
    def _is_template_altered(self) -> bool:
        return is_altered(self._template)

    def _copy_template(self) -> nn.Module:
        # A copy would lose its tensors' hooks, and its layers' hooks would still act on the original.
        if self._is_template_altered:
            return self._build_sharing_frozen()
        try:
            return self._deep_copy_template({})
        except (RuntimeError, TypeError):  # A module that holds a lock, for example, cannot be copied.
            return self._build_sharing_frozen()

    def _deep_copy_template(self, parameters: Mapping[str, Tensor]) -> nn.Module:
        """Return a copy of the template that shares its frozen parameters, and has these in place of its own."""
        already_copied: dict[int, Any] = {}
        for name, parameter in self._template.named_parameters():
            if name in self.frozen:
                already_copied[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False)
            elif name in parameters:
                already_copied[id(parameter)] = parameters[name]
        return copy.deepcopy(self._template, already_copied)

    def _build_sharing_frozen(self) -> nn.Module:
        """Return a new module whose frozen parameters are the very tensors of the first one that was built."""
        module = load_frozen_tensors(self.build(), self.frozen, self.device)
        for name, parameter in module.named_parameters():
            if name in self.frozen:
                shared = self._frozen_on_device.setdefault(name, parameter.data)
                parameter.data = shared
                self.frozen[name] = shared
        return module
