"""pFedMe (Dinh et al. 2020): the shared model follows a personal one θ, which solves a proximal problem.

each batch, from θ = y = x   `inner_steps` times θ ← θ − inner_lr·(g(θ) + pull·(θ − y));   then y ← y − η·pull·(y − θ)

The paper's β is `server.lr`.
"""

from pydantic import Field
from torch import Tensor, nn

import raysim


class PFedMe(raysim.Algorithm):
    class Settings(raysim.Settings):
        pull: raysim.Positive = 15.0
        """The paper's λ, which ties the personal model and the shared one together."""
        inner_steps: int = Field(default=5, ge=1, le=10**6)
        """The personal model's steps on each batch."""
        inner_lr: raysim.Positive = 0.01
        """Their rate."""

    traits = raysim.Algorithm.traits.but(
        client_optimizers=("sgd",),
        features=("own gradients",),
        search_ranges={"client.lr": (0.01, 0.3), "algorithm.pull": (1, 15), "algorithm.inner_lr": (3e-3, 0.1)},
    )
    fixed_work = True

    def check_model(self, module: nn.Module) -> None:
        for key, rate in (("client.lr", self.setup.config.client.lr), ("algorithm.inner_lr", self.settings.inner_lr)):
            if (product := rate * self.settings.pull) > 2:
                raysim.notify(
                    f"{key} times algorithm.pull is {product:g}. Above 2, pFedMe's steps can overshoot and grow."
                )

    def init_client(self, weights: raysim.Weights) -> raysim.Weights:
        return weights

    def personal_model(self, weights: raysim.Weights, own: raysim.Weights) -> raysim.Weights:
        return own

    def train_client(self, client: raysim.Client, own: raysim.Weights) -> raysim.ClientUpdate:
        personal, pull = client.weights.parameters.clone(), self.settings.pull

        def direction(step: raysim.LocalStep) -> Tensor:
            for _ in range(self.settings.inner_steps):
                pulled = step.gradient(personal).add_(personal - step.parameters, alpha=pull)
                personal.sub_(pulled, alpha=self.settings.inner_lr)
            return pull * (step.parameters - personal)

        trained = client.train(direction=direction)
        return raysim.ClientUpdate(trained, trained.weights.with_parameters(personal))
