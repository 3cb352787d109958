"""Client-level differential privacy (McMahan et al. 2018), for clipping norm C and noise multiplier σ.

    Δᵢ ← Δᵢ·min(1, C/‖Δᵢ‖)        G = (ΣΔᵢ + N(0, σ²C²)) / expected cohort

With noise at the client, each Δᵢ gets its own N(0, σ²C²), and the sum gets none. A Δᵢ that is not finite counts as
zero, or one client's data could move the sum without bound.
"""

import torch
from torch import Tensor

from raysim.config.protection_schema import PrivacyConfig
from raysim.core.deltas import Delta, norm
from raysim.core.secrecy import NoiseGenerator, standard_normal

# Rounding a scaled float32 vector can lengthen it by a few parts in 10⁸.
_MARGIN = 1 - 1e-6
# Below this, float32 no longer holds a factor to that precision.
_SMALLEST_FACTOR = 1e-37


def clip_factor(delta: Tensor | Delta, privacy: PrivacyConfig) -> float:
    """Return what brings `delta` within the clipping norm. With 0 it must be left out, since 0·NaN is NaN."""
    length = delta.norm() if isinstance(delta, Delta) else norm(delta)
    clip = float(privacy.clip)
    if length <= clip:
        return 1.0
    factor = clip / length * _MARGIN
    return factor if factor > _SMALLEST_FACTOR else 0.0


def noise(like: Tensor, privacy: PrivacyConfig, generator: NoiseGenerator) -> Tensor:
    """Draw N(0, σ²C²) for each value of `like`."""
    return standard_normal(like, generator).mul_(privacy.calibrated_multiplier * float(privacy.clip))


def as_sent(delta: Tensor, privacy: PrivacyConfig, generator: NoiseGenerator) -> Tensor:
    """Return what the server receives from one client."""
    if not privacy.is_on:
        return delta
    factor = clip_factor(delta, privacy)
    clipped = delta * factor if factor else torch.zeros_like(delta)
    return clipped.add_(noise(delta, privacy, generator)) if privacy.noise_at == "client" else clipped
