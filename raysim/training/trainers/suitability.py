"""What every fast trainer asks of a model: pure Python, parameters of one type, and parity with plain autograd."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from raysim.config.schema import Config
from raysim.core.environment import CPU, seed_globals
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.tasks.base import Task
from raysim.tasks.supervised import Classification, MultiLabel, Regression
from raysim.training.batches import Preprocessor
from raysim.training.model_spec import ModelSetting, ModelSpec
from raysim.training.purity.hooks import has_global_hooks
from raysim.training.purity.inspection import ALTERED, Purity, inspect_model
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.base import Prepared, Trainer, TrainingFacts, Unsupported
from raysim.training.trainers.parity import ParityCheck


class FastTrainer(Trainer):
    """A trainer that takes only some models. A subclass says which in `list_variants`, and this class checks them."""

    @classmethod
    def allows(cls, model: ModelSpec, config: Config) -> bool:
        saves_memory = config.model.gradient_checkpointing or config.model.frozen_dtype != "float32"
        if saves_memory or config.resources.precision == "bf16":
            return False
        if config.client.micro_batch_size and not cls.splits_batches():
            return False
        # A model from transformers counts its tokens, which it cannot do for several clients at once.
        return not (cls.steps_together and model.configuration)

    @classmethod
    def splits_batches(cls) -> bool:
        """Return whether this trainer follows `client.micro_batch_size`."""
        return False

    @classmethod
    def prepare(
        cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts
    ) -> Prepared | Unsupported:
        if not any(map(cls.accepts, facts.dry_run.requests)):
            return Unsupported("takes none of the method's requests")
        if cls.steps_together and (facts.data.parts or not is_built_in_task(facts.task)):
            return Unsupported("is not for several inputs, or for a task that might mix the examples of clients")
        prepared_model = cls.prepare_model(model, facts, cls.find_optimizer(facts))
        if isinstance(prepared_model, Unsupported):
            return prepared_model
        return Prepared(prepared_model, other_models, cls.group_sizes[facts.device])

    @classmethod
    def prepare_model(
        cls, model: ModelSpec, facts: TrainingFacts, optimizer: LocalOptimizer | None
    ) -> ModelSpec | Unsupported:
        """Return one model with what this trainer needs to run it. The parity check steps with `optimizer`."""
        if has_global_hooks():
            reason = "is not for a process with hooks on every module, or with a replaced function of PyTorch"
            return Unsupported(reason, is_notable=True)
        if model.is_built_in and model.configuration:
            return cls.prepare_language_model(model, facts)
        module = model.module(facts)
        variants = cls.list_variants(model, module, facts)
        if isinstance(variants, Unsupported):
            return variants
        trained_types = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
        if trained_types != {model.weights.parameters.dtype}:
            return Unsupported("is not for half-precision, complex or mixed parameters", is_notable=True)
        del module  # The parity check builds its own, and a model may be large.
        if model.is_built_in and is_built_in_task(facts.task) and not facts.data.takes_ids:
            return variants[0]  # raysim's tests check its own models and tasks.
        return ParityCheck(cls, model, optimizer, facts).choose_variant(variants)

    @classmethod
    def prepare_language_model(cls, model: ModelSpec, facts: TrainingFacts) -> ModelSpec | Unsupported:
        """Judge one of raysim's own language models without building it, which would take seconds."""
        return Unsupported("is not for language models")

    @classmethod
    @abstractmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        """Return the ways in which this trainer could run the model, fastest first. `module` is a new copy of it."""

    @classmethod
    def find_optimizer(cls, facts: TrainingFacts) -> LocalOptimizer | None:
        """Return the optimizer of the first request in the dry run that this trainer accepts."""
        return next(filter(cls.accepts, facts.dry_run.requests)).optimizer

    @classmethod
    def is_named(cls, facts: TrainingFacts) -> bool:
        """Return whether the config asks for this very execution path."""
        return facts.config.resources.path == cls.path

    @classmethod
    def reject_model(cls, reason: str, facts: TrainingFacts) -> Unsupported:
        """Return a refusal for something that the model does. `reason` follows "it"."""
        return Unsupported(f"is not for this model: it {reason}")

    @classmethod
    def reject_if_impure(
        cls, model: ModelSpec, facts: TrainingFacts, largest_batch: float = math.inf
    ) -> Unsupported | None:
        """Return a refusal if a few steps would not show all that the model does on batches of up to this size.

        By default there is no bound, since a method may call a module on batches of any size.
        """
        objection = find_purity(model, facts).find_objection(largest_batch)
        return cls.reject_model(objection, facts) if objection else None


def is_built_in_task(task: Task) -> bool:
    """Return whether the task is known not to mix the examples of clients that step together."""
    return type(task) in (Classification, MultiLabel, Regression)


def find_purity(model: ModelSpec, facts: TrainingFacts) -> Purity:
    """Return what is known about a model's Python, and inspect it only if no trainer has yet."""
    if model.build not in facts.purity_cache:
        facts.purity_cache[model.build] = inspect_purity(model, facts, facts.sample)
    return facts.purity_cache[model.build]


def inspect_purity(model: ModelSpec, setup: ModelSetting, sample: Block) -> Purity:
    """Return what is known about a model's Python. That of the zoo and of Hugging Face's models is known to be pure."""
    if model.is_built_in or model.configuration:
        return Purity(ALTERED if has_global_hooks() else None)
    preprocessor = Preprocessor(setup.data, CPU, model.input_type)

    def make_inputs(count: int) -> Any:
        return next(preprocessor.batches(Examples([sample]), np.arange(count), count)).inputs

    module = model.module(setup)
    seed_globals(0, CPU)
    return inspect_model(module, make_inputs)
