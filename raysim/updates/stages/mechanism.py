"""Client-level differential privacy (McMahan et al. 2018), for clipping norm C and noise multiplier σ.

    Δᵢ ← Δᵢ·min(1, C/‖Δᵢ‖)        G = (ΣΔᵢ + N(0, σ²C²)) / expected cohort

With noise at the client, each Δᵢ gets its own N(0, σ²C²), and the sum gets none.
"""

import torch
from torch import Tensor

from raysim.config.protection_schema import PrivacyConfig
from raysim.core.deltas import Delta, norm

# Rounding a scaled float32 vector can lengthen it by a few parts in 10⁸.
_MARGIN = 1 - 1e-6


def clip_factor(delta: Tensor | Delta, privacy: PrivacyConfig) -> float:
    length = delta.norm() if isinstance(delta, Delta) else norm(delta)
    return 1.0 if length <= (clip := float(privacy.clip)) else clip / length * _MARGIN


def noise(like: Tensor, privacy: PrivacyConfig, generator: torch.Generator) -> Tensor:
    values = torch.randn(like.shape, generator=generator, dtype=like.dtype, device=like.device)
    return values.mul_((privacy.noise_multiplier or 0) * float(privacy.clip))


def as_sent(delta: Tensor, privacy: PrivacyConfig, generator: torch.Generator) -> Tensor:
    """What the server receives from one client."""
    if not privacy.is_on:
        return delta
    clipped = delta * clip_factor(delta, privacy)
    return clipped.add_(noise(delta, privacy, generator)) if privacy.noise_at == "client" else clipped
