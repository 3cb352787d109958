"""The `compiled_low_rank` path: the `low_rank` path's commonest case in C++. `low_rank_kernels` makes the calls."""

import platform
from collections.abc import Iterator, Sequence

from torch import nn

from raysim.core.errors import ConfigError
from raysim.tasks.base import Task
from raysim.tasks.supervised import Classification
from raysim.training.compiled.library import UnavailableError
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.requests import Request, Trained
from raysim.training.trainers.base import TrainingFacts, Unsupported
from raysim.training.trainers.dense_networks import list_dense_layers
from raysim.training.trainers.low_rank import LowRankTrainer
from raysim.training.trainers.low_rank_kernels import DenseKernels, load_dense_kernels

_OPTIMIZER_SETTINGS = frozenset({"lr", "mu", "anchor"})


class CompiledLowRankTrainer(LowRankTrainer):
    """Trains a classifier of linear layers and ReLU by SGD or FedProx, from the server's whole model."""

    path = "compiled_low_rank"
    fallbacks = (LowRankTrainer,)
    mixes_versions = True

    def __init__(self, model_cache: ModelCache) -> None:
        super().__init__(model_cache)
        try:
            self._kernels = DenseKernels(self._runner.model.module, self._runner.preprocessor)
        except UnavailableError as error:
            raise ConfigError(
                f"resources.path: this run is on the {self.path} path, which the node {platform.node()} cannot run: "
                f"{error}. Mend that, or start a new run with resources.path=low_rank."
            ) from None

    @classmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        if facts.device != "cpu" or facts.config.resources.threads != 1:
            return Unsupported("is for workers with one thread of a CPU")
        variants = super().list_variants(model, module, facts)
        if isinstance(variants, Unsupported):
            return variants
        if not _is_relu_classifier(module, facts.task):
            return Unsupported("is for a classifier of linear layers and ReLU")
        try:
            load_dense_kernels(model.weights.parameters.dtype)
        except UnavailableError as error:
            if cls.is_named(facts):
                raise ConfigError(f"resources.path: {cls.path} cannot run on this machine: {error}.") from None
            return Unsupported(f"cannot run on this machine: {error}", is_notable=True)
        return variants

    @staticmethod
    def accepts(request: Request) -> bool:
        optimizer = request.optimizer
        if not (optimizer and LowRankTrainer.accepts(request) and optimizer.uses_only(_OPTIMIZER_SETTINGS)):
            return False
        base = request.base.parameters
        return request.start.parameters is base and (not optimizer.mu or optimizer.anchor is base) and not request.mask

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        return self._kernels.train(requests)


def _is_relu_classifier(module: nn.Module, task: Task) -> bool:
    kinds = [type(layer) for layer in list_dense_layers(module)]
    has_known_layers = set(kinds) <= {nn.Linear, nn.ReLU} and kinds[0] is kinds[-1] is nn.Linear
    return has_known_layers and type(task) is Classification and not task.label_smoothing
