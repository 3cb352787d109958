"""The `vmap` path: one client at a time, whose examples' own gradients `torch.func` takes together, for DP-SGD."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from raysim.config.schema import Config
from raysim.core.weights import Weights
from raysim.training.batches import Preprocessor
from raysim.training.clipping import ClippedGradients, PreparedPiece, find_clip_factor
from raysim.training.directions import GradientOracle, GradResult
from raysim.training.layers import MaskKey
from raysim.training.model_cache import ModelCache
from raysim.training.model_spec import ModelSpec
from raysim.training.requests import Request, Trained
from raysim.training.trainers.base import Prepared, TrainingFacts, Unsupported
from raysim.training.trainers.parity import ParityCheck
from raysim.training.trainers.plain import PlainTrainer, train_module
from raysim.training.trainers.suitability import FastTrainer, is_built_in_task

# What goes through at once is bounded by these, and not by the free memory, which would change the result.
_GRADIENT_VALUES_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}
_INPUT_VALUES_AT_ONCE = 1 << 20
_MOST_EXAMPLES = 256
# With room for fewer examples' gradients than this, a loop over them is as quick.
_FEWEST_EXAMPLES = 4


class VmapTrainer(FastTrainer):
    """Sums `ClippedGradients` under `vmap`, where the model sees each example as a batch of one."""

    path = "vmap"
    group_sizes: ClassVar = PlainTrainer.group_sizes

    def __init__(self, model_cache: ModelCache) -> None:
        self._runner = model_cache.plain
        size = len(self._runner.model.flat)
        self._most_examples = _count_examples_at_once(size, model_cache.data.input_shape, model_cache.device.type)

    @classmethod
    def allows(cls, model: ModelSpec, config: Config) -> bool:
        is_wanted = config.privacy.unit == "example" or config.resources.path == cls.path
        return is_wanted and not model.configuration and super().allows(model, config)

    @classmethod
    def prepare(
        cls, model: ModelSpec, other_models: Mapping[str, ModelSpec], facts: TrainingFacts
    ) -> Prepared | Unsupported:
        if facts.data.parts or facts.data.is_text or not is_built_in_task(facts.task):
            return Unsupported("is for one input of a fixed shape, and for classes, tags or numbers as targets")
        room = _count_examples_at_once(len(model.weights.parameters), facts.data.input_shape, facts.device)
        if room < _FEWEST_EXAMPLES and not cls.is_named(facts):
            return Unsupported("would gain nothing on a model of this size")
        prepared = super().prepare(model, other_models, facts)
        if isinstance(prepared, Prepared):
            # The usual check takes ordinary steps, which this trainer leaves to the plain one.
            mismatch = _ClippedParityCheck(cls, model, cls.find_optimizer(facts), facts).find_mismatch(model)
            prepared = Unsupported(mismatch) if mismatch else prepared
        return replace(prepared, is_notable=cls.is_named(facts)) if isinstance(prepared, Unsupported) else prepared

    @classmethod
    def list_variants(cls, model: ModelSpec, module: nn.Module, facts: TrainingFacts) -> list[ModelSpec] | Unsupported:
        if any(isinstance(layer, nn.RNNBase) for layer in module.modules()):
            return Unsupported("is not for recurrent layers")
        return cls.reject_if_impure(model, facts) or [model]

    @staticmethod
    def accepts(request: Request) -> bool:
        return type(request.gradient_source) is ClippedGradients and not (request.loss or request.alter)

    def run(self, requests: Sequence[Request]) -> Iterator[Trained]:
        for request in requests:
            assert isinstance(request.gradient_source, ClippedGradients)
            gradient_source = partial(self._sum_gradients, request.gradient_source)
            yield train_module(self._runner, replace(request, gradient_source=gradient_source))

    def _sum_gradients(
        self,
        source: ClippedGradients,
        request: Request,
        parameters: Tensor,
        oracle: GradientOracle,
        preprocessor: Preprocessor,
    ) -> Iterator[GradResult]:
        """Yield what calling `source` would."""
        generator = source.make_noise_generator(request, parameters.device)
        for pieces in source.prepare_steps(request, preprocessor, self._most_examples):
            total = source.draw_noise(parameters, generator)
            losses = [total[:0]]
            for piece in pieces:
                gradients, piece_losses = self._differentiate(request, parameters, piece)
                oracle.load_buffers(request.start)
                _add_clipped(self._split_by_name(total), gradients, source.clip)
                losses.append(piece_losses)
            yield source.finish_step(request, total, torch.cat(losses))

    def _differentiate(self, request: Request, parameters: Tensor, piece: PreparedPiece) -> Any:
        """Return the trained parameters' gradients, by name and with a row for each example, and the losses."""
        model = self._runner.model
        draws: dict[MaskKey, Tensor] = {}

        def compute_loss(trained: dict[str, Tensor], example: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
            with model.dropout.under_vmap(example, draws):
                outputs = functional_call(model.module, trained, inputs[None].clone())
                return self._runner.task.mean_loss(outputs, targets[None])

        tensors = self._split_by_name(parameters.detach())
        trained = {name: tensor for name, tensor in tensors.items() if not request.mask or name in request.mask.names}
        batch = piece.batch
        examples = torch.arange(len(batch), device=model.device)
        model.dropout.begin_examples(request.seed, piece.numbers)
        differentiate = vmap(grad_and_value(compute_loss), in_dims=(None, 0, 0, 0), randomness="same")
        # `vmap` cannot batch fused attention. For another operation that it cannot batch, it loops, and warns.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return differentiate(trained, examples, batch.inputs, batch.targets)

    def _split_by_name(self, vector: Tensor) -> dict[str, Tensor]:
        model = self._runner.model
        return {slot.name: piece for slot, piece in zip(model.slots, model.split(vector), strict=False)}


class _ClippedParityCheck(ParityCheck):
    """Compares steps on clipped gradients, without noise."""

    def _make_requests(self, start: Weights) -> Iterator[Request]:
        source = ClippedGradients(clip=1.0, noise_multiplier=0.0)
        for request in super()._make_requests(start):
            yield replace(request, gradient_source=source, batch_size=len(request.data))


def _count_examples_at_once(parameter_count: int, input_shape: Sequence[int], device_type: str) -> int:
    room_for_gradients = _GRADIENT_VALUES_AT_ONCE[device_type] // parameter_count
    room_for_inputs = _INPUT_VALUES_AT_ONCE // math.prod(input_shape)
    return max(1, min(room_for_gradients, room_for_inputs, _MOST_EXAMPLES))


@torch.no_grad()
def _add_clipped(totals: dict[str, Tensor], gradients: dict[str, Tensor], clip: float) -> None:
    """Clip each example's gradient, which is one row of every tensor in `gradients`, and add it to the totals."""
    rows = {name: gradient.reshape(len(gradient), -1) for name, gradient in gradients.items()}
    norms = [torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float64) for matrix in rows.values()]
    lengths = torch.linalg.vector_norm(torch.stack(norms), dim=0)
    factor_list = [find_clip_factor(length, clip) for length in lengths.tolist()]
    factors = next(iter(totals.values())).new_tensor(factor_list)
    for name, matrix in rows.items():
        finite_rows = matrix if all(factor_list) else matrix.masked_fill(factors[:, None] == 0, 0)
        totals[name].view(-1).addmv_(finite_rows.T, factors)
