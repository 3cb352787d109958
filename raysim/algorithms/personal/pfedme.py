"""pFedMe (Dinh et al. 2020): the shared model follows a personal one θ, which solves a proximal problem.

each batch, from θ = y = x   `inner_steps` times θ ← θ − inner_lr·(g(θ) + pull·(θ − y));   then y ← y − η·pull·(y − θ)

The paper's β is `server.lr`. Weight decay belongs to the loss, so it is part of g(θ) and not of y's step. Every client
is scored by the θ that it trains from the newest x.
"""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

import raysim


class PFedMe(raysim.Algorithm):
    class Settings(raysim.Settings):
        pull: Annotated[raysim.Positive, raysim.Range(1, 30)] = 15.0
        """The paper's λ, which ties the personal model and the shared one together."""
        inner_steps: int = Field(default=5, ge=1, le=10**6)
        """The personal model's steps on each batch."""
        inner_lr: Annotated[raysim.Positive, raysim.Range(3e-3, 0.1)] = 0.01
        """Their learning rate."""
        refresh: bool = True
        """Every client trains its θ anew to be scored. False is quicker, and scores the θ of its last round."""

    traits = raysim.Algorithm.traits.but(
        client_optimizers=("sgd",),
        features=(raysim.Effect.OWN_GRADIENTS,),
        search_ranges={"client.lr": (0.01, 0.3)},
    )
    draws_globally = False
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        for key, lr in (("client.lr", self.setup.config.client.lr), ("algorithm.inner_lr", self.settings.inner_lr)):
            product = lr * self.settings.pull
            if product > 2:
                raysim.notify(
                    f"{key} times algorithm.pull is {product:g}. Above 2, pFedMe's steps can overshoot and grow."
                )

    def init_client(self, weights: raysim.Weights) -> raysim.Weights | None:
        return None if self.settings.refresh else weights

    def personalize(self, client: raysim.Client, last: raysim.Weights | None) -> raysim.Weights:
        if last is not None:
            return last
        _, personal = self._train_both(client)
        return personal

    def train_client(self, client: raysim.Client, last: raysim.Weights | None) -> raysim.ClientUpdate:
        shared, personal = self._train_both(client)
        return raysim.ClientUpdate(shared, None if self.settings.refresh else personal)

    def _train_both(self, client: raysim.Client) -> tuple[raysim.Trained, raysim.Weights]:
        """Return y and θ."""
        personal = client.weights.parameters.clone()
        pull = self.settings.pull

        def direction(step: raysim.LocalStep) -> Tensor:
            for _ in range(self.settings.inner_steps):
                gradient = client.clip_and_decay(step.gradient(personal), personal)
                personal.sub_(gradient.add_(personal - step.parameters, alpha=pull), alpha=self.settings.inner_lr)
            return pull * (step.parameters - personal)

        trained = client.train(direction=direction, weight_decay=0)
        return trained, trained.weights.with_parameters(personal)
