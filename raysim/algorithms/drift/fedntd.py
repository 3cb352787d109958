"""FedNTD (Lee et al. 2022): a client keeps the server's view of the classes that are not the true one.

loss = CE + β·T²·KL(softmax(z under x / T) ‖ softmax(z / T)), with the true class removed from both
"""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

import raysim


class FedNTD(raysim.Algorithm):
    class Settings(raysim.Settings):
        beta: Annotated[raysim.NonNegative, raysim.Range(0.1, 10)] = 1.0
        """The weight of the distillation."""
        temperature: Annotated[raysim.Positive, raysim.Range(0.5, 4)] = 1.0
        """Its temperature."""

    traits = raysim.Algorithm.traits.but(needs_classes=True)

    def check_model(self, module: nn.Module) -> None:
        if self.setup.data.num_classes < 3:
            raysim.notify("With two classes, only one is not the true one. FedNTD's term is 0, so it is FedAvg.")

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        if not self.settings.beta:
            return raysim.ClientUpdate(client.train())
        teacher = client.module(client.weights)

        def loss(outputs: Any, batch: raysim.Batch) -> Tensor:
            with torch.no_grad():
                taught = batch.through(teacher)
            others = torch.arange(self.setup.data.num_classes - 1, device=batch.targets.device)
            others = others + (others >= batch.targets[:, None])
            own, wanted = (raysim.logits_of(each).gather(1, others) for each in (outputs, taught))
            term: Tensor = self.settings.beta * raysim.distillation(own, wanted, self.settings.temperature)
            return client.mean_loss(outputs, batch) + term

        return raysim.ClientUpdate(client.train(output_loss=loss))
