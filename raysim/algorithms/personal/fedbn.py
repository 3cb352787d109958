"""FedBN (Li et al. 2021): each client keeps its own BatchNorm layers, statistics included.

client   y = (x, with its own BatchNorm layers) trains as a whole;   it sends the Δ of the rest
"""

from torch import nn

import raysim
from raysim.algorithms.personal.fedper import FedPer


class FedBN(FedPer):
    sends = "~batch_norm"
    draws_globally = False
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        if not self.part("batch_norm").names:
            raise raysim.ConfigError(
                "model.name: fedbn keeps the BatchNorm layers, and this model's hold nothing that trains."
            )
