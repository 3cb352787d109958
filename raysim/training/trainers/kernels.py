"""The `kernels` path: the plain path's steps, through faster layers.

Images are channels-last there, and a large linear layer has only a first derivative.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from torch import nn

from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.operators.fast_layers import MemoryFormats, has_fast_equivalent, is_known_convolution
from raysim.training.requests import Request, Trained
from raysim.training.trainers.base import GroupSize, Prepared, TrainingFacts, Unsupported
from raysim.training.trainers.plain import train_module
from raysim.training.trainers.suitability import FastTrainer

_NEEDS_CPU = Unsupported("is for CPUs")


class KernelsTrainer(FastTrainer):
    """Trains one client at a time, on a module whose convolutions and large linear layers are replaced."""

    path = "kernels"
    group_sizes: ClassVar = {"cpu": GroupSize(256, 32)}

    def __init__(self, model_cache: ModelCache) -> None:
        self._model_cache = model_cache

    @classmethod
    def splits_batches(cls) -> bool:
        return True

    @classmethod
    def prepare(
        cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts
    ) -> Prepared | Unsupported:
        """Give the faster layers to all of the method's models, or to none."""
        prepared = super().prepare(model, other_models, facts)
        if isinstance(prepared, Unsupported):
            return prepared
        prepared_others = {}
        for name, other in other_models.items():
            prepared_other = cls.prepare_model(other, facts, cls.find_optimizer(facts))
            if isinstance(prepared_other, Unsupported):
                return prepared_other
            prepared_others[name] = prepared_other
        return replace(prepared, other_models=prepared_others)

    @classmethod
    def prepare_language_model(cls, model: ModelSpec, facts: TrainingFacts) -> ModelSpec | Unsupported:
        return replace(model, kernels=MemoryFormats()) if facts.device == "cpu" else _NEEDS_CPU

    @classmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        if facts.device != "cpu":
            return _NEEDS_CPU
        if not any(map(has_fast_equivalent, module.modules())):
            return Unsupported("speeds up none of this model's layers")
        rejection = cls.reject_if_impure(model, facts)
        if rejection:
            return rejection
        # A model may need contiguous outputs from no convolution, from its last one, or from all.
        convolutions = tuple(name for name, layer in module.named_modules() if is_known_convolution(layer))
        choices = dict.fromkeys([(), convolutions[-1:], convolutions])
        return [replace(model, kernels=MemoryFormats(contiguous)) for contiguous in choices]

    @staticmethod
    def accepts(request: Request) -> bool:
        return request.only_calls_model and not (request.optimizer and request.optimizer.torch_class)

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        return (train_module(self._model_cache.fastest, request) for request in requests)
