"""FedGKT (He et al. 2020): small networks on the clients and a large one on the server teach each other.

A client trains its own ResNet-8, and uploads each example's features, logits and label. The server
trains on those features and answers with its own logits. No weights are averaged.

    KD(student; teacher) = T²·KL(softmax(teacher/T) ‖ softmax(student/T))
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import raysim

EXTRACTOR_CHANNELS = 16


@dataclass(frozen=True)
class Network:
    """A client's state."""

    weights: raysim.Weights
    moments: raysim.Moments


@dataclass(frozen=True)
class Knowledge:
    """An upload. Row k of each tensor is the client's example k, as in the server's reply."""

    features: Tensor
    logits: Tensor
    labels: Tensor
    network: raysim.Weights
    """For evaluation and the saved model only: it is not part of the protocol, or of the bytes sent."""


@dataclass(frozen=True)
class ServerState:
    moments: raysim.Moments
    cohort: list[raysim.Weights]
    """The networks of the latest cohort, whose extractors the server is evaluated behind."""


class FedGKT(raysim.Algorithm):
    class Settings(raysim.Settings):
        server_model: Literal["resnet49", "resnet55", "resnet11"] = "resnet55"
        """The server's network: 23.5, 0.59 or 0.03 million parameters."""
        temperature: raysim.Positive = 3.0
        """The temperature of both distillation losses."""
        client_ce_weight: raysim.NonNegative = 1.0
        """The weight of cross-entropy on the clients."""
        client_kd_weight: raysim.NonNegative = 0.5
        """The weight of distillation from the server's logits."""
        server_ce_weight: raysim.NonNegative = 1.0
        """The weight of cross-entropy on the server."""
        server_kd_weight: raysim.NonNegative = 0.0
        """The weight of distillation from the clients' logits. 0 is the loss CE; above 0, CE+KD."""
        server_epochs: int = Field(default=2, ge=1, le=10**6)
        """The server's passes over each round's uploads."""
        server_batch_size: raysim.Count = 32
        """Examples a server step."""
        server_lr: Annotated[raysim.Positive, raysim.Range(1e-3, 0.1)] = 0.01
        """The learning rate of the server's SGD."""
        server_momentum: raysim.Share = 0.9
        """The momentum of the server's SGD."""
        server_weight_decay: raysim.NonNegative = 0.0
        """The weight decay of the server's SGD."""
        server_order: Literal["shuffled", "by_client"] = "shuffled"
        """Mix the clients in the server's batches, or go client by client in a fixed order."""

    traits = raysim.Traits(
        # The server's logits are those of single examples, so they would not fit blended ones.
        ignores=("server.weighting", "diagnostics.every", "diagnostics.distance", "client.mixup", "client.cutmix"),
        implies={"model.name": "resnet8", "model.init": "random", "model.trainable": "all", "client.keep_state": True},
        defaults={"model.name": "resnet8", "client.lr": 0.05, "client.momentum": 0.9, "asynchrony.buffer": 1},
        asynchronous=True,
        needs_classes=True,
        features=(raysim.Effect.READS_DATA,),
        sends_delta=False,
        refuses={raysim.Effect.CHANGING_DATA: "the server's logits belong to single examples, which {} replaces."},
    )
    server_trains = True
    fixed_work = True
    headline_metrics = {"client_test_accuracy": "Test accuracy of the client models"}

    def __init__(self, settings: Settings, setup: raysim.Setup) -> None:
        super().__init__(settings, setup)
        if not setup.data.is_image:
            raise raysim.ConfigError("algorithm.name: fedgkt classifies images, and takes no other inputs.")

    def models(self) -> dict[str, str]:
        return {"global": self.settings.server_model, "client": "resnet8"}

    def check_model(self, module: nn.Module) -> None:
        self._extractor = self.part("extractor")

    def init_server(self, weights: raysim.Weights) -> ServerState:
        return ServerState(raysim.Moments(), [])

    def init_client(self, weights: raysim.Weights) -> Network:
        return Network(weights, raysim.Moments())

    def run_round(self, server: raysim.Server, state: ServerState) -> raysim.ServerUpdate:
        results = server.train(self.train_client)
        return server.on_worker(self.train_server, results, state)

    def train_client(self, client: raysim.Client, state: Network) -> raysim.ClientUpdate:
        settings = self.settings
        distillation_losses = []

        def loss(logits: Tensor, batch: raysim.Batch) -> Tensor:
            total: Tensor = settings.client_ce_weight * client.mean_loss(logits, batch)
            if client.reply is None:
                return total
            distillation = raysim.distillation(logits, client.reply[batch.indices], settings.temperature)
            distillation_losses.append(distillation.detach())
            return total.add(settings.client_kd_weight * distillation)

        trained = client.train(state.weights, output_loss=loss, moments=state.moments)
        knowledge = self._extract_knowledge(client, trained.weights)
        return raysim.ClientUpdate(
            trained,
            Network(trained.weights, trained.moments),
            upload=knowledge,
            metrics={"client_kd_loss": torch.stack(distillation_losses).mean().item()} if distillation_losses else {},
            bytes_up=knowledge.features.nbytes + knowledge.logits.nbytes + knowledge.labels.nbytes,
        )

    def train_server(
        self, worker: raysim.ServerWorker, results: raysim.Round, state: ServerState
    ) -> raysim.ServerUpdate:
        settings = self.settings
        uploads: list[Knowledge] = list(results.uploads.values())
        features = torch.cat([upload.features for upload in uploads])
        client_logits = torch.cat([upload.logits for upload in uploads])
        labels = torch.cat([upload.labels for upload in uploads])
        sizes = [len(upload.labels) for upload in uploads]
        server_logits = torch.empty_like(client_logits)

        def loss(module: Any, batch: raysim.Batch) -> Tensor:
            logits = module.classifier(batch.inputs)
            server_logits[batch.indices] = logits.detach()  # those of the last epoch remain
            total: Tensor = settings.server_ce_weight * self.setup.task.mean_loss(logits, batch.targets)
            if not settings.server_kd_weight:
                return total
            distillation = raysim.distillation(logits, client_logits[batch.indices], settings.temperature)
            return total.add(settings.server_kd_weight * distillation)

        trained = worker.train(
            results.weights,
            (raysim.Batch(features[rows], labels[rows], rows) for rows in self._draw_server_rows(worker, sizes)),
            loss,
            lr=settings.server_lr,
            momentum=settings.server_momentum,
            weight_decay=settings.server_weight_decay,
            moments=state.moments,
            forward_only=True,
        )
        return raysim.ServerUpdate(
            self._join_networks(uploads[0].network, trained.weights),
            ServerState(trained.moments, [upload.network for upload in uploads]),
            replies=dict(zip(results.uploads, server_logits.split(sizes), strict=True)),
            metrics={"server_loss": trained.loss, "extractor_client": next(iter(results.uploads))},
        )

    def evaluated_models(self, weights: raysim.Weights, state: ServerState) -> Iterator[raysim.Candidate]:
        if not state.cohort:
            yield raysim.Candidate(weights)
        for network in state.cohort:
            yield raysim.Candidate(self._join_networks(network, weights))
            yield raysim.Candidate(network, "client", is_client_model=True)

    def stored_bytes(self) -> int:
        reply_bytes = 4 * self.setup.data.num_classes * self.setup.examples // self.setup.clients
        return reply_bytes + self.setup.count_optimizer_bytes()

    def traffic(self, client: int, examples: int) -> tuple[int, int]:
        logit_bytes = 4 * self.setup.data.num_classes
        feature_bytes = 4 * EXTRACTOR_CHANNELS * math.prod(self.setup.data.input_shape[1:])
        label_bytes = 8
        return examples * logit_bytes, examples * (feature_bytes + logit_bytes + label_bytes)

    def server_passes(self) -> int:
        return int(self.settings.server_epochs)

    @torch.no_grad()
    def _extract_knowledge(self, client: raysim.Client, weights: raysim.Weights) -> Knowledge:
        module: Any = client.module(weights, forward_only=True)
        features = []
        logits = []
        labels = []
        for batch in client.batches(augment=self.setup.config.data.is_augmented):
            features.append(module.extractor(batch.inputs))
            logits.append(module.classifier(features[-1]))
            labels.append(batch.targets)
        return Knowledge(torch.cat(features), torch.cat(logits), torch.cat(labels), weights)

    def _draw_server_rows(self, worker: raysim.ServerWorker, sizes: list[int]) -> Iterator[Tensor]:
        """Yield the rows of each of the server's batches, among the uploads of clients of these sizes."""
        rng = worker.rng("order")
        batch_size = self.settings.server_batch_size
        for _ in range(self.settings.server_epochs):
            if self.settings.server_order == "shuffled":
                yield from torch.from_numpy(rng.permutation(sum(sizes))).to(worker.device).split(batch_size)
            else:
                for client_rows in torch.arange(sum(sizes), device=worker.device).split(sizes):
                    yield from client_rows.split(batch_size)

    def _join_networks(self, network: raysim.Weights, server: raysim.Weights) -> raysim.Weights:
        """Return the server's classifier behind a client's extractor. Both models begin with the extractor."""
        extractor = self._extractor.take(network)
        return raysim.Weights(
            torch.cat([extractor.parameters, server.parameters[len(extractor.parameters) :]]),
            torch.cat([extractor.statistics, server.statistics[len(extractor.statistics) :]]),
            torch.cat([extractor.counters, server.counters[len(extractor.counters) :]]),
        )
