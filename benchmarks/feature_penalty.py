"""FedAvg with a penalty on the features, as a user would write it."""

from torch import Tensor, nn

import raysim


class FeaturePenalty(raysim.Algorithm):
    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        def loss(module: nn.Module, batch: raysim.Batch) -> Tensor:
            outputs, features = raysim.features(module, batch.inputs)
            return client.mean_loss(outputs, batch) + 0.01 * features.square().mean()

        return raysim.ClientUpdate(client.train(loss=loss))
