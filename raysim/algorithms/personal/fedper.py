"""FedPer (Arivazhagan et al. 2019): the body is shared, and each client keeps its own head.

client   y = (x's body, its own head) trains as a whole;   it sends the body's Δ
"""

import raysim


class FedPer(raysim.Algorithm):
    sends = "body"
    draws_globally = False
    fixed_work = True

    def init_client(self, weights: raysim.Weights) -> raysim.Weights:
        return self._private_part.take(weights)

    def personal_model(self, weights: raysim.Weights, private: raysim.Weights) -> raysim.Weights:
        return self._private_part.put(weights, private)

    def train_client(self, client: raysim.Client, private: raysim.Weights) -> raysim.ClientUpdate:
        trained = self.train(client, self.personal_model(client.weights, private))
        return raysim.ClientUpdate(trained, self._private_part.take(trained.weights))

    def train(self, client: raysim.Client, start: raysim.Weights) -> raysim.Trained:
        """Train the joined model. A subclass may train its parts in turn."""
        return client.train(start)

    @property
    def _private_part(self) -> raysim.Part:
        return self.part(f"~{self.sends}")
