"""The `compiled` path: one client at a time, through the C++ kernels of a traced network."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from torch import nn

from raysim.core.errors import ConfigError
from raysim.tasks.base import has_own_forward
from raysim.training.compiled import library
from raysim.training.compiled.graph import UnsupportedError
from raysim.training.compiled.network import C_TYPES
from raysim.training.compiled.packing import find_packed_shapes
from raysim.training.compiled.tracing import trace_graph
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.requests import Request, Trained
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.base import DryRunRecord, GroupSize, Prepared, TrainingFacts, Unsupported
from raysim.training.trainers.compiled_clipping import ClippedSteps
from raysim.training.trainers.compiled_directions import train_by_oracle
from raysim.training.trainers.compiled_losses import ModuleLossOracle, ModuleLossTraining
from raysim.training.trainers.compiled_optimizer import OPTIMIZER_SETTINGS, PackedTraining
from raysim.training.trainers.compiled_reading import StoredSteps
from raysim.training.trainers.compiled_steps import CompiledSteps
from raysim.training.trainers.kernels import KernelsTrainer
from raysim.training.trainers.plain import train_module
from raysim.training.trainers.suitability import FastTrainer, find_purity

# The kernels have tables with an entry for each pixel and tap. Above this size they cost more than the path gains.
_MOST_INPUT_VALUES = 1 << 19
# A group's forward passes take about the usual number of multiplications. Its examples are a multiple of the unit,
# unless one unit would take more than the most.
_USUAL_GROUP_MULTIPLICATIONS = 1 << 30
_MOST_GROUP_MULTIPLICATIONS = 1 << 35
_GROUP_EXAMPLES_UNIT = 256
_ONE_THREAD_NOTICE = "The compiled path trains on one of a worker's resources.threads. More workers would use the rest."


class CompiledTrainer(FastTrainer):
    """Runs the forward pass, the backward pass and the optimizer in the kernels."""

    path = "compiled"
    group_sizes: ClassVar = {"cpu": GroupSize(3072, 128)}
    fallbacks = (KernelsTrainer,)

    def __init__(self, model_cache: ModelCache) -> None:
        assert model_cache.network
        self._model_cache = model_cache
        self._network = model_cache.network
        self._preprocessor = model_cache.preprocessor
        self._steps = CompiledSteps(self._network, model_cache.task, self._preprocessor)
        self._clipped_steps = ClippedSteps(self._steps, model_cache.task, self._preprocessor)
        self._stored_steps = StoredSteps(self._network, self._preprocessor)
        self.may_draw = not self._steps.has_compiled_loss or self._network.graph.draws_globally

    @classmethod
    def goes_first(cls, dry_run: DryRunRecord) -> bool:
        """No other fast path takes a loss of the module, or speeds up a teacher."""
        return dry_run.uses_module or any(request.has_module_loss for request in dry_run.requests)

    @classmethod
    def prepare(
        cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts
    ) -> Prepared | Unsupported:
        """Compile the clients' model, and speed up whatever else the method uses as far as that allows."""
        prepared = super().prepare(model, other_models, facts)
        if isinstance(prepared, Unsupported):
            return prepared
        model = prepared.model
        assert model.graph
        group_size = cls.find_group_size(model.graph.multiplications)
        optimizer = cls.find_optimizer(facts)
        # A built-in model needs no parity check, so it gets the faster layers in any case.
        if model.is_built_in or cls._needs_module(facts):
            model = _add_faster_layers(model, facts, optimizer)
        others = {name: cls._speed_up_other(other, facts, optimizer) for name, other in other_models.items()}
        notices = () if facts.config.resources.threads == 1 else (_ONE_THREAD_NOTICE,)
        return Prepared(model, others, group_size, notices)

    @classmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        data = facts.data
        if facts.device != "cpu" or model.input_type not in C_TYPES:
            return Unsupported("is for CPUs, and for models in float32 or float64")
        if data.parts or data.is_text or data.tokenizer:
            return Unsupported("is for models with one input of a fixed shape")
        if has_own_forward(facts.task):
            return Unsupported("does not know how this task runs its model")
        if math.prod(data.input_shape) > _MOST_INPUT_VALUES and not cls.is_named(facts):
            return Unsupported("would gain nothing on inputs of this size")
        if any(model.state_mutations.values()):
            return cls.reject_model("changes frozen parameters or the shapes of buffers", facts)
        rejection = cls.reject_if_impure(model, facts, _find_largest_batch(facts))
        if rejection:
            return rejection
        largest_batch = find_purity(model, facts).largest_batch
        try:
            graph = trace_graph(module, data.input_shape, largest_batch, model.is_built_in, data.takes_ids)
            find_packed_shapes(graph)  # This refuses weights that the kernels cannot hold.
            library.load_kernels(C_TYPES[model.input_type])
        except UnsupportedError as error:
            return cls.reject_model(str(error), facts)
        except library.UnavailableError as error:
            if cls.is_named(facts):
                raise ConfigError(f"resources.path: compiled cannot run on this machine: {error}.") from None
            return Unsupported(f"cannot run on this machine: {error}", is_notable=True)
        return [replace(model, graph=graph, largest_batch=largest_batch)]

    @classmethod
    def find_group_size(cls, multiplications: int) -> GroupSize:
        """Return the size of a group, where one example's forward pass takes so many multiplications."""
        largest = cls.group_sizes["cpu"]
        if not multiplications:
            return largest
        units = max(1, _USUAL_GROUP_MULTIPLICATIONS // multiplications // _GROUP_EXAMPLES_UNIT)
        most_examples = max(1, _MOST_GROUP_MULTIPLICATIONS // multiplications)
        return largest._replace(examples=min(largest.examples, units * _GROUP_EXAMPLES_UNIT, most_examples))

    @classmethod
    def _needs_module(cls, facts: TrainingFacts) -> bool:
        """Return whether the method does anything that a graph cannot, such as to take a module apart."""
        dry_run = facts.dry_run
        return facts.server_trains or dry_run.uses_module or not all(map(cls.accepts, dry_run.requests))

    @classmethod
    def _speed_up_other(cls, model: ModelSpec, facts: TrainingFacts, optimizer: LocalOptimizer | None) -> ModelSpec:
        """Return a model that clients do not train, with a graph and with faster layers where each suits it."""
        compiled = cls.prepare_model(model, facts, optimizer)
        return _add_faster_layers(model if isinstance(compiled, Unsupported) else compiled, facts, optimizer)

    @staticmethod
    def accepts(request: Request) -> bool:
        if request.gradient_source and request.mask and not ClippedSteps.suits(request):
            return False
        if request.moments and request.moments.skipped:
            return False
        if request.needs_real_module and request.has_module_loss:
            return False
        return request.optimizer is None or request.optimizer.uses_only(OPTIMIZER_SETTINGS)

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        return map(self._run, requests)

    def _run(self, request: Request) -> Trained:
        if request.has_module_loss:
            return self._run_with_module_loss(request)
        if self._clipped_steps.accepts(request):
            return self._clipped_steps.run(request)
        if request.gradient_source and request.mask:  # The oracle takes no mask.
            return train_module(self._model_cache.plain, request)
        if request.gradient_source:
            return train_by_oracle(self._steps, request, self._preprocessor)
        training = PackedTraining(self._network, request)
        reads_stored = self._steps.has_compiled_loss and self._stored_steps.accepts(request)
        steps = self._stored_steps if reads_stored else self._steps
        try:
            steps.run_batches(training)
        except BaseException:
            self._network.vectors.gradient.zero_()
            raise
        return training.finish()

    def _run_with_module_loss(self, request: Request) -> Trained:
        """Carry out a request whose loss takes the module. It gets a stand-in, if the model can have one."""
        model_cache = self._model_cache
        if not model_cache.profile:
            return train_module(model_cache.plain, request)
        if request.gradient_source:
            return train_module(model_cache.plain, request, oracle=ModuleLossOracle(model_cache, request))
        return ModuleLossTraining(model_cache, request).run()


def _add_faster_layers(model: ModelSpec, facts: TrainingFacts, optimizer: LocalOptimizer | None) -> ModelSpec:
    """Return the model with the `kernels` path's layers for whatever needs a module, if those suit it."""
    prepared = KernelsTrainer.prepare_model(replace(model, graph=None), facts, optimizer)
    return model if isinstance(prepared, Unsupported) else replace(prepared, graph=model.graph)


def _find_largest_batch(facts: TrainingFacts) -> float:
    """Return a bound on the batches that a graph gets, in training and in evaluation."""
    config = facts.config
    if config.client.batch_size == "full":  # A method may train on more examples than any client has.
        return math.inf
    requested = [request.batch_size for request in facts.dry_run.requests]
    return max(config.client.batch_size, config.evaluation.batch_size, *requested)
