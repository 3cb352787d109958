"""Per-FedAvg (Fallah et al. 2020): the shared model is trained to be good after one step of size a.

each step, on fresh batches   u = g₂(y − a·g₁(y));   y ← y − η·u
with `hessian`, first         u ← u − a·(g₃(y + δu) − g₃(y − δu))/(2δ)

Clients have equal weight. The personal model is x after one step at the learning rate a on a training batch.
"""

from typing import Annotated

import raysim

DELTA = 1e-3
"""δ, the step of the finite differences."""


class PerFedAvg(raysim.Algorithm):
    class Settings(raysim.Settings):
        inner_lr: Annotated[raysim.NonNegative, raysim.Range(0.01, 0.5)] | None = None
        """The learning rate a of the adapting step. By default the client's."""
        hessian: bool = False
        """Include the second-order term, by finite differences."""

    traits = raysim.Algorithm.traits.but(
        client_optimizers=("sgd",),
        implies={"server.weighting": "uniform"},
        features=(raysim.Effect.OWN_GRADIENTS,),
    )
    draws_globally = False

    def personalize(self, client: raysim.Client, state: None) -> raysim.Weights:
        settings = self.setup.config.client
        first_step_gain = 1 + settings.momentum if settings.nesterov else 1
        return client.train(steps=1, lr=self._get_inner_lr(client) / first_step_gain).weights

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        inner_lr = self._get_inner_lr(client)

        def direction(step: raysim.VectorStep) -> raysim.Vector:
            adapted = step.parameters.add(step.gradient(), alpha=-inner_lr)
            step.next_batch()
            meta_gradient = step.gradient(adapted)
            if not self.settings.hessian:
                return meta_gradient
            step.next_batch()
            ahead = step.gradient(step.parameters + DELTA * meta_gradient)
            behind = step.gradient(step.parameters - DELTA * meta_gradient)
            return meta_gradient - inner_lr * (ahead - behind) / (2 * DELTA)

        return raysim.ClientUpdate(client.train(vector_direction=direction), weight=1)

    def _get_inner_lr(self, client: raysim.Client) -> float:
        return client.lr if self.settings.inner_lr is None else float(self.settings.inner_lr)
