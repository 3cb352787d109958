"""FedRS (Li and Zhan 2021): a client damps the logits of the classes that it lacks.

loss = CE, with zₖ multiplied by α where the client has no example of class k

Evaluation takes the raw logits.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

import raysim


class FedRS(raysim.Algorithm):
    class Settings(raysim.Settings):
        alpha: Annotated[float, raysim.Range(0.05, 1)] = Field(default=0.5, ge=0, le=1)
        """The factor on the logits of missing classes."""

    traits = raysim.Algorithm.traits.but(needs_classes=True, features=(raysim.Effect.READS_DATA,))
    draws_globally = False
    fixed_work = True

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        has_class = client.class_counts > 0

        def loss(outputs: Any, batch: raysim.Batch) -> Tensor:
            logits = raysim.logits_of(outputs)
            return client.mean_loss(logits.where(has_class, self.settings.alpha * logits), batch)

        return raysim.ClientUpdate(client.train(output_loss=loss if self.settings.alpha < 1 else None))
