"""APFL (Deng et al. 2020): the personal model w = α·v + (1 − α)·y mixes a client's own with the shared one.

each batch, from the old values   y ← y − η·g(y);   v ← v − η·α·g(w);   α ← clamp(α − η·⟨v − y, g(w)⟩, 0, 1)

w has x in the place of y when it is evaluated, and running statistics of its own. Clipping, weight decay and
momentum act on the steps of both y and v, and `client.keep_state` keeps both momenta.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import raysim

State = tuple[raysim.Weights, float, *tuple[Tensor, ...]]
"""A client's own model v and its α, and under `client.keep_state` the momentum of v."""


class APFL(raysim.Algorithm):
    class Settings(raysim.Settings):
        alpha: Annotated[float, raysim.Range(0.1, 1)] = Field(default=0.5, ge=0, le=1)
        """The first share α of a client's own model in the mix."""
        adaptive: bool = True
        """Whether each client learns its α."""

    traits = raysim.Algorithm.traits.but(client_optimizers=("sgd",), features=(raysim.Effect.OWN_GRADIENTS,))
    draws_globally = False
    fixed_work = True

    def init_client(self, weights: raysim.Weights) -> State:
        if self.setup.config.client.keep_state:
            return weights, self.settings.alpha, torch.zeros_like(weights.parameters)
        return weights, self.settings.alpha

    def personal_model(self, weights: raysim.Weights, state: State) -> raysim.Weights:
        local, alpha, *_ = state
        return local.with_parameters(weights.parameters.lerp(local.parameters, alpha))

    def train_client(self, client: raysim.Client, state: State) -> raysim.ClientUpdate:
        settings = self.setup.config.client
        local, alpha, *kept = state
        velocity = kept[0] if kept else torch.zeros_like(local.parameters)

        def direction(step: raysim.LocalStep) -> Tensor:
            nonlocal alpha
            shared_gradient = step.gradient()
            difference = local.parameters - step.parameters
            mixture = local.with_parameters(step.parameters.add(difference, alpha=alpha))
            mixture_gradient = step.gradient(mixture)
            local_gradient = client.clip_and_decay(alpha * mixture_gradient, local.parameters)
            velocity.mul_(settings.momentum).add_(local_gradient)
            local_step = local_gradient.add(velocity, alpha=settings.momentum) if settings.nesterov else velocity
            local.parameters.sub_(local_step, alpha=step.lr)
            if self.settings.adaptive:
                alpha = min(1.0, max(0.0, alpha - step.lr * difference.dot(mixture_gradient).item()))
            return shared_gradient

        trained = client.train(direction=direction)
        return raysim.ClientUpdate(trained, (local, alpha, *kept), metrics={"alpha": alpha})
