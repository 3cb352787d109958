"""FedProto (Tan et al. 2022): models stay private, and clients share each class's mean features cₖ.

client   loss = CE + weight·mean((h − c_label)²);   then it sends the mean h and the count of each class that it holds
server   cₖ ← their mean, weighted by the counts; a class that nobody reports keeps its own

A class with no prototype adds nothing to the loss. Of the classes that it holds, a client predicts the one with the
nearest prototype.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

import raysim

Prototypes = dict[int, Tensor]
"""The mean features of each class that has been reported."""
COUNT_BYTES = 8


class NearestPrototype(nn.Module):
    """A classifier whose logits are minus the mean squared distance. A class with no prototype comes last."""

    def __init__(self, model: nn.Module, prototypes: Prototypes, classes: int) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.prototypes = nn.Buffer(torch.stack(list(prototypes.values())))
        self.labels = nn.Buffer(torch.tensor(list(prototypes), device=self.prototypes.device))

    def forward(self, *inputs: Any) -> Tensor:
        _, features = raysim.features(self.model, inputs)
        features = features.flatten(1).to(self.prototypes)
        distances = torch.cdist(features, self.prototypes, compute_mode="donot_use_mm_for_euclid_dist")
        scores = -distances.square() / features.shape[1]
        logits = (scores.amin(dim=1, keepdim=True) - 1).repeat(1, self.classes)
        logits[:, self.labels] = scores
        return logits


class FedProto(raysim.Algorithm):
    class Settings(raysim.Settings):
        weight: Annotated[raysim.NonNegative, raysim.Range(0.1, 50)] = 1.0
        """The weight of the distance to the prototype."""
        predicts: Literal["own_classes", "all_classes"] = "own_classes"
        """A client predicts among the classes that it holds, as the authors' do, or among all, as PFLlib's do."""

    traits = raysim.Traits(
        ignores=("server.weighting", "client.mixup", "client.cutmix"),  # a blended example has no one prototype
        global_model=False,
        sends_delta=False,
        needs_classes=True,
        features=(raysim.Effect.READS_DATA,),
    )

    def init_server(self, weights: raysim.Weights) -> Prototypes:
        return {}

    def init_client(self, weights: raysim.Weights) -> raysim.Weights:
        return weights

    def broadcast(self, prototypes: Prototypes) -> Prototypes:
        return prototypes

    def personalize(self, client: raysim.Client, weights: raysim.Weights) -> raysim.Weights | nn.Module:
        prototypes: Prototypes = client.message
        if self.settings.predicts == "own_classes":
            counts = client.class_counts.tolist()
            prototypes = {label: prototype for label, prototype in prototypes.items() if counts[label]}
        if not prototypes:
            return weights
        return NearestPrototype(client.module(weights), prototypes, self.setup.data.num_classes)

    def train_client(self, client: raysim.Client, weights: raysim.Weights) -> raysim.ClientUpdate:
        has_term = client.message and self.settings.weight
        trained = client.train(weights, loss=self._make_loss(client) if has_term else None)
        counts = client.class_counts
        totals = _sum_features_by_class(client, trained.weights, len(counts))
        size = int(counts.count_nonzero()) * (totals[0].nbytes + COUNT_BYTES)
        return raysim.ClientUpdate(trained, trained.weights, sums={"totals": totals, "counts": counts}, bytes_up=size)

    def _make_loss(self, client: raysim.Client) -> Callable[[nn.Module, raysim.Batch], Tensor]:
        prototypes: Prototypes = client.message
        classes = range(self.setup.data.num_classes)
        blank = torch.zeros_like(next(iter(prototypes.values())))
        table = torch.stack([prototypes.get(label, blank) for label in classes])
        has_prototype = torch.tensor([[label in prototypes] for label in classes], device=table.device)

        def loss(module: nn.Module, batch: raysim.Batch) -> Tensor:
            outputs, features = raysim.features(module, batch.inputs)
            features = features.flatten(1).to(table)
            targets = table.index_select(0, batch.targets)
            if len(prototypes) < len(classes):  # An example whose class has no prototype is its own target.
                targets = targets.where(has_prototype[batch.targets], features.detach())
            distance = functional.mse_loss(features, targets)
            return client.mean_loss(outputs, batch).add(distance, alpha=self.settings.weight)

        return loss

    def update_server(self, round: raysim.Round, prototypes: Prototypes) -> raysim.ServerUpdate:
        counts = round.sums["counts"].tolist()
        reported = {label: round.sums["totals"][label] / count for label, count in enumerate(counts) if count}
        return raysim.ServerUpdate(round.weights, dict(sorted((prototypes | reported).items())))


def _sum_features_by_class(client: raysim.Client, weights: raysim.Weights, classes: int) -> Tensor:
    """Return a row for each class, with the sum of the features of the client's examples of it."""
    module = client.module(weights)
    totals = None
    with torch.no_grad():
        for batch in client.batches():
            _, features = raysim.features(module, batch.inputs)
            features = features.flatten(1).to(weights.parameters)
            if totals is None:
                totals = features.new_zeros(classes, features.shape[1])
            totals.index_add_(0, batch.targets, features)
    assert totals is not None
    return totals
