"""FedRep (Collins et al. 2021): FedPer, with the head and the body trained in turn.

client   its own head trains alone for `head_epochs`;   then the body trains alone;   it sends the body's Δ
"""

from typing import Annotated

from pydantic import Field

import raysim
from raysim.algorithms.personal.fedper import FedPer


class FedRep(FedPer):
    class Settings(raysim.Settings):
        head_epochs: Annotated[int, raysim.Range(1, 10)] = Field(default=5, ge=1, le=10**6)
        """The head's epochs, before the body's."""

    draws_globally = False
    fixed_work = True

    def train(self, client: raysim.Client, start: raysim.Weights) -> raysim.Trained:
        with_head = client.train(start, mask=self.part("head"), epochs=self.settings.head_epochs)
        return client.train(with_head.weights, mask=self.part("body"))
