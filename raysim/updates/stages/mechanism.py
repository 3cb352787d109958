"""The Gaussian mechanism (McMahan et al. 2018), for clipping norm C and noise multiplier σ.

    Δᵢ ← Δᵢ·min(1, C/‖Δᵢ‖)        G = (ΣΔᵢ + N(0, σ²C²)) / expected cohort

With noise at the client, each Δᵢ gets its own N(0, σ²C²), and the sum gets none. A Δᵢ that is not finite counts as
zero, or one client's data could move the sum without bound.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from raysim.config.protection_schema import PrivacyConfig
from raysim.core.deltas import Delta, norm
from raysim.core.secrecy import NoiseGenerator, standard_normal
from raysim.training.clipping import find_clip_factor


@dataclass(frozen=True)
class GaussianMechanism:
    clip: float
    noise_multiplier: float

    @classmethod
    def of(cls, privacy: PrivacyConfig) -> "GaussianMechanism":
        """Return the mechanism of settings with a fixed clipping norm."""
        return cls(float(privacy.clip), privacy.calibrated_multiplier)

    def clip_factor(self, delta: Tensor | Delta) -> float:
        """Return what brings `delta` within the clipping norm. With 0 it must be left out, since 0·NaN is NaN."""
        return find_clip_factor(delta.norm() if isinstance(delta, Delta) else norm(delta), self.clip)

    def clipped(self, vector: Tensor) -> Tensor:
        factor = self.clip_factor(vector)
        return vector * factor if factor else torch.zeros_like(vector)

    def noise(self, like: Tensor, generator: NoiseGenerator) -> Tensor:
        """Draw N(0, σ²C²) for each value of `like`."""
        return standard_normal(like, generator).mul_(self.noise_multiplier * self.clip)

    def noisy_sum(self, vectors: Iterable[Tensor], like: Tensor, generator: NoiseGenerator) -> Tensor:
        """Add up the clipped vectors and the noise."""
        total = self.noise(like, generator)
        for vector in vectors:
            factor = self.clip_factor(vector)
            if factor:
                total.add_(vector, alpha=factor)
        return total
