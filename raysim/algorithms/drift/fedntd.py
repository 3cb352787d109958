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

    # A blended example has no one true class.
    traits = raysim.Algorithm.traits.but(needs_classes=True, ignores=("client.mixup", "client.cutmix"))

    def check_model(self, module: nn.Module) -> None:
        if self.setup.data.num_classes < 3:
            raysim.notify("With two classes, only one is not the true one. FedNTD's term is 0, so it is FedAvg.")

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        if not self.settings.beta:
            return raysim.ClientUpdate(client.train())
        teacher = client.module(client.weights)
        classes = self.setup.data.num_classes

        def list_not_true(batch: raysim.Batch) -> Tensor:
            return _list_other_classes(batch.targets, classes)

        def teach(batch: raysim.Batch) -> Tensor:
            return raysim.logits_of(batch.through(teacher)).gather(1, list_not_true(batch))

        def loss(outputs: Any, batch: raysim.Batch) -> Tensor:
            logits = raysim.logits_of(outputs).gather(1, batch.per_example(list_not_true))
            term = raysim.distillation(logits, batch.per_example(teach), self.settings.temperature)
            return client.mean_loss(outputs, batch).add(term, alpha=self.settings.beta)

        return raysim.ClientUpdate(client.train(output_loss=loss))


def _list_other_classes(targets: Tensor, classes: int) -> Tensor:
    """Return a row for each target, with all the classes but that one."""
    columns = torch.arange(classes - 1, device=targets.device)
    return columns + (columns >= targets[:, None])
