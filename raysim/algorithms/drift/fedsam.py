"""FedSAM (Qu et al. 2022; Caldarola et al. 2022): each step takes its gradient a little way uphill.

direction = g(y + ρ·g/‖g‖), on the same batch and dropout masks, with one norm over the whole model
"""

from typing import Annotated

import raysim


class FedSAM(raysim.Algorithm):
    class Settings(raysim.Settings):
        rho: Annotated[raysim.NonNegative, raysim.Range(0.005, 0.5)] = 0.1
        """How far uphill the gradient is taken."""

    traits = raysim.Algorithm.traits.but(features=(raysim.Effect.OWN_GRADIENTS,))
    fixed_work = True

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        direction = self._compute_uphill_gradient if self.settings.rho else None
        return raysim.ClientUpdate(client.train(vector_direction=direction))

    def _compute_uphill_gradient(self, step: raysim.VectorStep) -> raysim.Vector:
        return step.gradient(self._climb(step.parameters, step.gradient()))

    def _climb(self, parameters: raysim.Vector, gradient: raysim.Vector) -> raysim.Vector:
        factor = gradient.norm().reciprocal().nan_to_num(posinf=0) * self.settings.rho
        return parameters.add(gradient, alpha=factor)
