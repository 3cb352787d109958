"""Local steps along the noisy sum of the examples' clipped gradients, as in DP-SGD (Abadi et al. 2016).

each example joins a step with the chance q = min(1, B/n);   g = (Σ clip(g_example, C) + N(0, σ²C²))/(q·n)
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raysim.core.deltas import norm
from raysim.core.errors import ConfigError
from raysim.core.secrecy import NoiseGenerator, Secret, standard_normal
from raysim.training.augmentation import Draws, draw_augmentations
from raysim.training.batches import Batch, Preprocessor
from raysim.training.directions import GradientOracle, GradResult
from raysim.training.requests import Request

# Rounding a scaled float32 vector can lengthen it by a few parts in 10⁸.
_MARGIN = 1 - 1e-6
# Below this, float32 no longer holds a factor to that precision.
_SMALLEST_FACTOR = 1e-37
# Small batches are prepared together, up to about so many examples, since the cost of a call outweighs the arithmetic.
_CHUNK_EXAMPLES = 256
_NO_SECRET = Secret.for_seed(0)


def find_clip_factor(length: float, clip: float) -> float:
    """Return what brings a vector of this length within the norm `clip`. With 0 it must be left out: 0·NaN is NaN."""
    if length <= clip:
        return 1.0
    factor = clip / length * _MARGIN
    return factor if factor > _SMALLEST_FACTOR else 0.0


def sampling_rate(batch_size: int, examples: int) -> float:
    """Return the chance that an example joins a step."""
    return min(1.0, batch_size / examples)


class PoissonSample(NamedTuple):
    """The examples that have joined a step, or some of them."""

    rows: np.ndarray
    """Their indices in the request's data."""
    augmentations: Draws | None
    numbers: list[int]
    """For each example, what seeds its dropout masks. It does not depend on which others have joined."""

    def split(self, most_examples: int) -> list["PoissonSample"]:
        """Return the fewest pieces of at most so many examples, in nearly equal sizes. An empty sample has none."""
        size = len(self.rows)
        count = math.ceil(size / most_examples)
        if count == 1:
            return [self]
        spans = [slice(size * piece // count, size * (piece + 1) // count) for piece in range(count)]
        draws = self.augmentations
        return [PoissonSample(self.rows[span], draws[span] if draws else None, self.numbers[span]) for span in spans]


class PreparedPiece(NamedTuple):
    """Some examples of one step, as the model takes them."""

    chunk: Batch
    """It may hold those of other steps too."""
    first: int
    """The row in `chunk` of the first of them."""
    numbers: list[int]
    """As in `PoissonSample`."""

    @property
    def batch(self) -> Batch:
        return self.chunk.rows(self.first, self.first + len(self.numbers))


@dataclass(frozen=True)
class ClippedGradients:
    """A request's `gradient_source` that clips each example's gradient, in Poisson batches, and adds noise to the sum.

    Calling it takes one example at a time, which is right for any model and any loss. A trainer may get the same
    gradients in a faster way. It counts no ε: that is for the stage that sets it.
    """

    clip: float
    """The largest norm of an example's gradient. One that is not finite counts as zero."""
    noise_multiplier: float
    """The noise's standard deviation, over `clip`."""
    secret: Secret = _NO_SECRET
    """What the batches and the noise follow besides `seed`. Without one, whoever has the config knows them."""

    def __post_init__(self) -> None:
        if not (self.clip > 0 and self.noise_multiplier >= 0):
            raise ConfigError(
                f"ClippedGradients: clip must be above 0, and noise_multiplier at least 0 "
                f"(got {self.clip}, {self.noise_multiplier})."
            )

    @property
    def noise_std(self) -> float:
        return self.noise_multiplier * self.clip

    def __call__(
        self, request: Request, parameters: Tensor, oracle: GradientOracle, preprocessor: Preprocessor
    ) -> Iterator[GradResult]:
        generator = self.make_noise_generator(request, parameters.device)
        for sample in self.draw_samples(request):
            start = parameters.clone()
            total = self.draw_noise(start, generator)
            losses = []
            examples = preprocessor.batches(request.data, sample.rows, 1, sample.augmentations)
            for number, example in zip(sample.numbers, examples, strict=True):
                result = oracle.compute_gradient(start, request.alter(example) if request.alter else example, number)
                oracle.load_buffers(request.start)  # They would otherwise carry an example to the next.
                losses.append(result.loss)
                factor = find_clip_factor(norm(result.gradient), self.clip)
                if factor:
                    total.add_(result.gradient, alpha=factor)
            yield self.finish_step(request, total, torch.stack(losses) if losses else start[:0])

    def draw_samples(self, request: Request) -> Iterator[PoissonSample]:
        """Yield the examples of each of the request's steps."""
        if request.mixing:
            raise ConfigError("ClippedGradients needs each example's own gradient, and mixup and CutMix blend two.")
        count = len(request.data)
        chance = sampling_rate(request.batch_size, count)
        rng = self.secret.generator(request.seed, "poisson")
        for step in range(request.steps):
            (rows,) = (rng.random(count) < chance).nonzero()
            augmentations = draw_augmentations(request.data, len(rows), rng, request.augment)
            yield PoissonSample(rows, augmentations, (rows + step * count).tolist())

    def prepare_steps(
        self, request: Request, preprocessor: Preprocessor, most_examples: int
    ) -> Iterator[Iterator[PreparedPiece]]:
        """Yield each step's examples in pieces of a bounded size. The caller must use up one step before the next."""
        samples = self.draw_samples(request)
        steps_at_once = max(1, _CHUNK_EXAMPLES // request.batch_size)
        while steps := [sample.split(most_examples) for sample in islice(samples, steps_at_once)]:
            pieces = _prepare_pieces([piece for step in steps for piece in step], request, preprocessor)
            for step in steps:
                yield islice(pieces, len(step))

    def make_noise_generator(self, request: Request, device: torch.device) -> NoiseGenerator:
        """Return the generator from which the request's steps draw their noise, one after another."""
        return self.secret.noise_generator(device, request.seed, "noise")

    def draw_noise(self, like: Tensor, generator: NoiseGenerator) -> Tensor:
        """Return one step's noise, to which the clipped gradients are then added."""
        return standard_normal(like, generator).mul_(self.noise_std)

    def finish_step(self, request: Request, total: Tensor, losses: Tensor) -> GradResult:
        """Return a step's gradient from its noisy sum, which is changed in place, and from its examples' losses."""
        if request.mask:
            (~request.mask).clear(total)  # The noise there would count towards `client.clip`.
        loss = losses.mean() if len(losses) else total.new_zeros(())
        return GradResult(total.div_(count_expected_examples(request)), loss, len(losses), set())


def count_expected_examples(request: Request) -> int:
    """Return the mean size of a request's Poisson batches, by which each step's sum is divided."""
    return min(request.batch_size, len(request.data))


def _prepare_pieces(
    pieces: list[PoissonSample], request: Request, preprocessor: Preprocessor
) -> Iterator[PreparedPiece]:
    """Yield the pieces as the model takes them. Neighbours are read, augmented and normalised together."""
    if not pieces:
        return
    pieces_at_once = max(1, _CHUNK_EXAMPLES // max(len(piece.rows) for piece in pieces))
    for start in range(0, len(pieces), pieces_at_once):
        neighbours = pieces[start : start + pieces_at_once]
        rows = np.concatenate([piece.rows for piece in neighbours])
        draws = [piece.augmentations for piece in neighbours if piece.augmentations]
        (chunk,) = preprocessor.batches(request.data, rows, len(rows), Draws.join(draws) if draws else None)
        first = 0
        for piece in neighbours:
            yield PreparedPiece(chunk, first, piece.numbers)
            first += len(piece.rows)
