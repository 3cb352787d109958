"""LG-FedAvg (Liang et al. 2020): the head is shared, and each client keeps its own body.

client   y = (its own body, x's head) trains as a whole;   it sends the head's Δ

The authors start from a model that FedAvg has trained. Give that run as `model.init`.
"""

import raysim
from raysim.algorithms.personal.fedper import FedPer


class LGFedAvg(FedPer):
    class Settings(raysim.Settings):
        shared_layers: raysim.Count = 1
        """How many of the last layers with parameters are the shared head. The authors share 2 or 3 of 5."""

    draws_globally = False
    fixed_work = True

    def __init__(self, settings: Settings, setup: raysim.Setup) -> None:
        super().__init__(settings, setup)
        self.sends = f"head:{settings.shared_layers}"
