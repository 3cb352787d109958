"""FedDF (Lin et al. 2020): the cohort's models teach their own average, on unlabelled public data.

server   from FedAvg's result, minimise KL(softmax(mean of the cohort's logits) ‖ softmax(z)), by Adam with cosine decay

The authors stop early on labelled data. This takes a fixed number of steps.
"""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field

import raysim


class FedDF(raysim.Algorithm):
    class Settings(raysim.Settings):
        server_steps: int = Field(default=100, ge=0, le=10**8)
        """The steps of distillation a round."""
        server_lr: Annotated[raysim.Positive, raysim.Range(1e-5, 0.01)] = 1e-3
        """Their first rate."""
        server_batch_size: raysim.Count = 128
        """Public examples a step."""

    traits = raysim.Algorithm.traits.but(
        needs_classes=True,
        needs_public_data=True,
        features=("upload",),
        extras_follow_update=True,
    )
    server_trains = True
    fixed_work = True

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        trained = client.train()
        return raysim.ClientUpdate(trained, upload=trained.weights)

    def update_server(self, round: raysim.Round, moments: raysim.Moments) -> raysim.ServerUpdate:
        assert round.public and round.statistics is not None
        (parameters, moments), steps = self.server_step(round, moments), self.settings.server_steps
        if not steps:
            return raysim.ServerUpdate(parameters, moments, statistics=round.statistics)
        taught = torch.stack([round.public.logits(model) for model in round.uploads.values()]).mean(dim=0)
        student = round.public.module(
            replace(round.weights, parameters=parameters, statistics=round.statistics)
        ).train()
        optimizer = torch.optim.Adam(student.parameters(), self.settings.server_lr)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for batch in round.public.shuffled(self.settings.server_batch_size, steps=steps):
            loss = raysim.distillation(raysim.logits_of(batch.through(student)), taught[batch.indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            decay.step()
        fused = raysim.weights_of(student)
        return raysim.ServerUpdate(
            fused.parameters, moments, metrics={"server_loss": loss.item()}, statistics=fused.statistics
        )
