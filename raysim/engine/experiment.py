"""Everything that the coordinator and the workers need to know of a run. `assembly.py` builds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from raysim.algorithms.base import Algorithm, Setup
from raysim.algorithms.messages import CLIENT_MODEL, GLOBAL_MODEL
from raysim.config.schema import Config
from raysim.core.environment import CPU
from raysim.core.trees import copy_to_device
from raysim.data.clients.blocks import ExampleSource
from raysim.data.clients.layout import Block, LayoutIndex
from raysim.engine.costs import Costs
from raysim.engine.parts import Parts
from raysim.metrics.base import Metrics
from raysim.runs.outcomes.stopping import StoppingMetric
from raysim.storage import usercode
from raysim.training.model_spec import ModelSpec


@dataclass(frozen=True)
class Experiment:
    """A run's method, models and parts. It is sent to every actor, and holds no data beyond a few examples."""

    algorithm: Algorithm
    parts: Parts
    models: dict[str, ModelSpec]
    """The models that the method names."""
    client_bytes: int
    """The disk space that one client's state takes."""
    largest_client: int
    """The number of examples that the largest client holds."""
    sample: Block
    """The first training examples, on which the method and the model are tried before the run."""
    sources: tuple[usercode.ModuleSource, ...]
    """The user's files, for processes that cannot read them."""
    metrics: Metrics = field(default_factory=dict)
    """The metrics that are evaluated besides the task's own."""
    watched: StoppingMetric | None = None
    """The metric that `stopping` follows."""
    public: LayoutIndex | None = None
    """Where the examples of `data.public` are."""
    costs: Costs | None = None
    """What a client's round costs, where there is a simulated clock."""
    example_sources: Mapping[str, ExampleSource] = field(default_factory=dict)
    """By a layout's key, what draws its examples anew in every epoch. Only a worker that draws loads their data."""
    is_trial: bool = False
    """Whether only the run's scores are wanted. It then needs no checkpoint but those that a resume could gain from."""

    @property
    def setup(self) -> Setup:
        return self.algorithm.setup

    @property
    def config(self) -> Config:
        return self.setup.config

    @property
    def model(self) -> ModelSpec:
        """The run's model."""
        return self.models[GLOBAL_MODEL]

    @property
    def has_client_model(self) -> bool:
        """Whether the clients train a model of their own in place of the run's."""
        return CLIENT_MODEL in self.models

    @property
    def trained_model_name(self) -> str:
        return CLIENT_MODEL if self.has_client_model else GLOBAL_MODEL

    @property
    def trained_model(self) -> ModelSpec:
        """The model that the clients train, unless a call names another."""
        return self.models[self.trained_model_name]

    @property
    def is_personal(self) -> bool:
        """Whether each client is scored on a model of its own."""
        return scores_personal_models(type(self.algorithm), self.config)

    def on(self, device: torch.device) -> "Experiment":
        """Return a worker's copy, in which the tensors of the task, method, stages and metrics are on its device."""
        if device == CPU:
            return self
        algorithm = copy_to_device(self.algorithm, device)
        algorithm.setup = replace(self.setup, task=copy_to_device(self.setup.task, device))
        stages = {section: copy_to_device(stage, device) for section, stage in self.parts.stages.items()}
        metrics = {name: copy_to_device(metric, device) for name, metric in self.metrics.items()}
        return replace(self, algorithm=algorithm, parts=replace(self.parts, stages=stages), metrics=metrics)


def scores_personal_models(algorithm: type[Algorithm], config: Config) -> bool:
    """Tell whether each client is scored on a model of its own: the method's, or one that it has fine-tuned."""
    return algorithm.is_personal() or bool(config.evaluation.finetune)
