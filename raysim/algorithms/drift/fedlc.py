"""FedLC (Zhang et al. 2022): logits are calibrated by the client's own class counts nₖ.

loss = CE of zₖ − τ·nₖ^(−1/4), with 1e-8 for a count of zero

Evaluation takes the raw logits.
"""

from typing import Annotated, Any

from torch import Tensor

import raysim


class FedLC(raysim.Algorithm):
    class Settings(raysim.Settings):
        tau: Annotated[raysim.NonNegative, raysim.Range(0.01, 3)] = 1.0
        """The strength of the calibration."""

    traits = raysim.Algorithm.traits.but(needs_classes=True, features=(raysim.Effect.READS_DATA,))
    draws_globally = False
    fixed_work = True

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        margins = self.settings.tau * client.class_counts.double().clamp(min=1e-8) ** -0.25

        def loss(outputs: Any, batch: raysim.Batch) -> Tensor:
            logits = raysim.logits_of(outputs)
            return client.mean_loss(logits - margins.to(logits), batch)

        return raysim.ClientUpdate(client.train(output_loss=loss if self.settings.tau else None))
