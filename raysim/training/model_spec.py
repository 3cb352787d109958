"""All that a process needs to make its own copies of a model."""

import copy
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from raysim.config.schema import Config
from raysim.core.weights import Weights
from raysim.data.description import Description
from raysim.models.building import build_seeded
from raysim.models.frozen_base import FrozenBase, load_frozen_tensors
from raysim.models.state_mutations import StateMutations
from raysim.models.transfer import TransferRecord
from raysim.models.zoo import Builder
from raysim.tasks.base import Task
from raysim.training.compiled.graph import Graph
from raysim.training.model_cache import ModelCache
from raysim.training.operators.fast_layers import MemoryFormats


class ModelSetting(Protocol):
    """The facts of a run that a model is built for."""

    @property
    def config(self) -> Config: ...

    @property
    def task(self) -> Task: ...

    @property
    def data(self) -> Description: ...


@dataclass(frozen=True)
class ModelSpec:
    """A model's constructor and initial values, and what the chosen trainer has prepared for it."""

    build: Builder
    weights: Weights
    frozen: dict[str, Tensor]
    """The tensors that do not change. A worker gets them once."""
    configuration: dict[str, Any] | None
    """The configuration of a Hugging Face model."""
    transfer: TransferRecord | None
    """The weights that were loaded, or None for a random initialisation."""
    input_type: torch.dtype
    is_built_in: bool
    state_mutations: StateMutations = field(default_factory=dict)
    """How the model changes its buffers and frozen parameters as it trains."""
    kernels: MemoryFormats | None = None
    """With this, modules that are only called get the faster layers of `training/operators`."""
    graph: Graph | None = None
    """With this, the model also runs as a compiled network, in training and in evaluation."""
    largest_batch: float = math.inf
    """The largest batch for which the model's Python is known to do as `graph` says."""
    base: FrozenBase | None = None
    """The frozen pretrained tensors that a run does not store, since it can load them again."""
    build_unfilled: Builder | None = None
    """A faster `build`, for a module whose every value is then loaded."""

    @property
    def stored_frozen(self) -> dict[str, Tensor]:
        """The frozen tensors that a run stores."""
        left_out = self.base.names if self.base else ()
        return {name: value for name, value in self.frozen.items() if name not in left_out}

    def module(self, setup: ModelSetting) -> nn.Module:
        """Return a new module with the frozen values in place, ready to load weights."""
        build = self._seed_builder(setup)
        return load_frozen_tensors(build(), self.frozen)

    def model_cache(self, setup: ModelSetting, device: torch.device) -> ModelCache:
        """Return an empty cache, which builds copies of this model on `device` as they are needed."""
        return ModelCache(
            build=self._seed_builder(setup),
            frozen=copy.copy(self.frozen),
            task=setup.task,
            data=setup.data,
            device=device,
            dtype=self.input_type,
            kernels=self.kernels,
            graph=self.graph,
            largest_batch=self.largest_batch,
            micro_batch=setup.config.client.micro_batch_size,
            group_bytes=setup.config.resources.group_memory_mb << 20,
        )

    def _seed_builder(self, setup: ModelSetting) -> Builder:
        return partial(build_seeded, self.build_unfilled or self.build, setup.config.seed, setup.data)
