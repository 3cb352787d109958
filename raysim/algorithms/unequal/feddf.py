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
        """Their first learning rate."""
        server_batch_size: raysim.Count = 128
        """Public examples a step."""

    traits = raysim.Algorithm.traits.but(
        needs_classes=True,
        needs_public_data=True,
        features=(raysim.Effect.UPLOAD,),
        extras_follow_update=True,
    )
    server_trains = True
    draws_globally = False
    fixed_work = True

    def run_round(self, server: raysim.Server, moments: raysim.Moments) -> raysim.ServerUpdate:
        results = server.train(self.train_client)
        return server.on_worker(self.distil, results, moments)

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        trained = client.train()
        return raysim.ClientUpdate(trained, upload=trained.weights)

    def distil(
        self, worker: raysim.ServerWorker, results: raysim.Round, moments: raysim.Moments
    ) -> raysim.ServerUpdate:
        public = worker.public
        assert public and results.statistics is not None
        parameters, moments = self.server_step(results, moments)
        steps = self.settings.server_steps
        if not steps:
            return raysim.ServerUpdate(parameters, moments, statistics=results.statistics)

        teacher_logits = torch.stack([public.logits(model) for model in results.uploads.values()]).mean(dim=0)
        average = replace(results.weights, parameters=parameters, statistics=results.statistics)
        student = public.module(average).train()
        optimizer = torch.optim.Adam(student.parameters(), self.settings.server_lr)
        decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for batch in public.shuffled(self.settings.server_batch_size, steps=steps):
            loss = raysim.distillation(raysim.logits_of(batch.through(student)), teacher_logits[batch.indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            decay.step()
        fused = raysim.weights_of(student)
        return raysim.ServerUpdate(
            fused.parameters, moments, metrics={"server_loss": loss.item()}, statistics=fused.statistics
        )
