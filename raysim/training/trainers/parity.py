"""The parity check: on the user's model, a fast trainer's steps on real examples must equal plain autograd's."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from raysim.core.deltas import norm
from raysim.core.environment import CPU, draw_from_global_generators, seed_globals
from raysim.core.errors import shorten_message
from raysim.core.weights import Weights
from raysim.data.clients.blocks import Examples
from raysim.training.evaluation import evaluate
from raysim.training.flat_model import FlatModel
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.requests import Request, Trained
from raysim.training.steps import LocalOptimizer
from raysim.training.trainers.base import Trainer, TrainingFacts, Unsupported
from raysim.training.trainers.chain import TrainerChain
from raysim.training.trainers.plain import PlainTrainer

_BATCH_SIZE = 3
# Batch norm over three values, as on maps of one pixel, would magnify rounding beyond the tolerance in a deep network.
_BATCH_NORM_BATCH_SIZE = 10
# For large inputs: the fewest examples that show whether a trainer mixes them up.
_SMALLEST_BATCH_SIZE = 2
# The rows of the sample that each client gets. The second has a short batch, and matters only where clients step
# together.
_CLIENT_ROWS = ((0, 6), (6, 10))
# Above these sizes the check stays in the model's own type, where it is faster and less sharp than in float64.
_MOST_FLOAT64_PARAMETERS = 20_000_000
_MOST_FLOAT64_INPUT_VALUES = 1 << 15
# The relative difference that is allowed in each tensor.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-2}
# A tensor that hardly moves may also differ by this share of the whole update's tolerance, and by so many roundings of
# its starting values.
_SHARE_OF_WHOLE_UPDATE = 1e-3
_ROUNDINGS = 8
_MOMENTUM_IN_PLACE_OF_ADAM = 0.9


@dataclass
class _Measurements:
    """What came of a few steps and an evaluation."""

    dtype: torch.dtype
    values: dict[str, Tensor] = field(default_factory=dict)
    """By the name that a notice gives them."""
    rounding: dict[str, float] = field(default_factory=dict)
    """The difference in each value that rounding alone can explain."""
    has_drawn: bool = False
    """Whether the model drew from the global generators."""

    def add_update(self, client: int, trained: Trained, start: Weights, model: FlatModel) -> None:
        least_rounding = _TOLERANCES[self.dtype] * _SHARE_OF_WHOLE_UPDATE * norm(trained.delta.nan_to_num())
        pieces = zip(model.slots, model.split(trained.delta), model.split(start.parameters), strict=False)
        for slot, delta, initial in pieces:
            name = f"{slot.name} of trial client {client}"
            self.values[name] = delta
            self.rounding[name] = least_rounding + _ROUNDINGS * torch.finfo(self.dtype).eps * norm(initial)
        self.values[f"the buffers of trial client {client}"] = trained.weights.statistics.double()

    def find_difference(self, other: "_Measurements") -> str | None:
        """Return the name of the first value in which `other` is not close to these."""
        for name, value in self.values.items():
            difference = norm(other.values[name].nan_to_num() - value.nan_to_num())
            allowed = _TOLERANCES[self.dtype] * norm(value.nan_to_num()) + self.rounding.get(name, 0)
            if not difference <= allowed:  # A NaN fails too.
                return name
        return None


@dataclass(frozen=True)
class ParityCheck:
    """Compares one trainer with the plain one, on one model."""

    trainer: type[Trainer]
    model: ModelSpec
    optimizer: LocalOptimizer | None
    """The optimizer of the method's requests, or None if they ask for gradients only."""
    facts: TrainingFacts

    def choose_variant(self, variants: Sequence[ModelSpec]) -> ModelSpec | Unsupported:
        """Return the first variant of the model on which the trainer passes, or else why the last one fails."""
        for variant in variants:
            mismatch = self.find_mismatch(variant)
            if mismatch is None:
                return variant
            rejection = Unsupported(mismatch, is_notable=True)
        return rejection

    def find_mismatch(self, variant: ModelSpec) -> str | None:
        """Return why the trainer must not run this variant of the model, as the end of a sentence."""
        expected = self._reference
        if expected is None:
            return "could not be checked, since the model fails in a trial step"
        # A graph draws the same masks. In transformers' models no layout changes, so they do as well.
        if expected.has_drawn and not (variant.graph or self.model.configuration):
            return "is not for a model that draws randomness besides nn.Dropout's, or that checkpoints a dropout"
        try:
            actual = self._measure(self.trainer, variant, expected.dtype)
        except Exception as error:
            return f"fails on this model ({type(error).__name__}: {shorten_message(str(error))})"
        name = expected.find_difference(actual)
        return f"differs from ordinary autograd on this model, in {name}" if name else None

    @property
    def _has_small_inputs(self) -> bool:
        return math.prod(self.facts.data.input_shape) <= _MOST_FLOAT64_INPUT_VALUES

    @property
    def _batch_size(self) -> int:
        if not self._has_small_inputs:
            return _SMALLEST_BATCH_SIZE
        return _BATCH_NORM_BATCH_SIZE if len(self.model.weights.statistics) else _BATCH_SIZE

    @cached_property
    def _reference(self) -> _Measurements | None:
        """The plain trainer's results, in float64 where the model is small and allows it."""
        parameters = self.model.weights.parameters
        size = len(parameters) + sum(tensor.numel() for tensor in self.model.frozen.values())
        dtypes = [parameters.dtype]
        if size <= _MOST_FLOAT64_PARAMETERS and self._has_small_inputs and parameters.dtype != torch.float64:
            dtypes.insert(0, torch.float64)
        for dtype in dtypes:
            with contextlib.suppress(Exception):  # A model may insist on its type. The run reports a real error.
                return self._measure(PlainTrainer, self.model, dtype)
        return None

    def _measure(self, trainer: type[Trainer], model: ModelSpec, dtype: torch.dtype) -> _Measurements:
        model_cache = self._build_cache(model, dtype)
        weights = model.weights
        start = Weights(weights.parameters.to(dtype), weights.statistics.to(dtype), weights.counters)
        chain = TrainerChain(trainer, model_cache)
        flat_model = model_cache.fastest.model
        measurements = _Measurements(dtype)

        def train_client(client: int, request: Request) -> None:
            measurements.add_update(client, chain.submit(request), start, flat_model)

        seed_globals(0, CPU)
        requests = enumerate(self._make_requests(start))
        chain.run_clients(
            (partial(train_client, client, request) for client, request in requests), restores_generators=True
        )
        model_cache.evaluator.load(start)
        examples = Examples([self.facts.sample.rows(0, self._batch_size)])
        losses = evaluate(model_cache.evaluator, examples, self._batch_size)["loss"]
        measurements.values["evaluation"] = torch.from_numpy(losses)
        draws_afterwards = draw_from_global_generators()
        seed_globals(0, CPU)
        measurements.has_drawn = draws_afterwards != draw_from_global_generators()
        return measurements

    def _build_cache(self, model: ModelSpec, dtype: torch.dtype) -> ModelCache:
        model_cache = model.model_cache(self.facts, CPU)
        if dtype == model.weights.parameters.dtype:
            return model_cache
        return replace(model_cache, build=lambda: model_cache.build().double(), dtype=dtype)

    def _make_requests(self, start: Weights) -> Iterator[Request]:
        is_float64 = start.parameters.dtype == torch.float64
        # With two steps, a layer that starts at zero hides nothing. In float32 they would magnify rounding.
        steps = 2 if is_float64 else 1
        optimizer = self.optimizer
        if optimizer:
            optimizer = replace(optimizer, lr=optimizer.lr if is_float64 else 1.0, anchor=start.parameters, shift=None)
            optimizer = replace(optimizer, lr_factors=None)
        if optimizer and optimizer.adam:  # Adam would make a whole step of a gradient that is only rounding.
            optimizer = replace(optimizer, momentum=_MOMENTUM_IN_PLACE_OF_ADAM, adam=None)
        client_rows = _CLIENT_ROWS if self.trainer.steps_together else _CLIENT_ROWS[:1]
        for seed, (start_row, stop_row) in enumerate(client_rows):
            examples = Examples([self.facts.sample.rows(start_row, max(stop_row, self._batch_size))])
            yield Request(
                examples, seed, steps, self._batch_size, augment=False, base=start, start=start, optimizer=optimizer
            )
