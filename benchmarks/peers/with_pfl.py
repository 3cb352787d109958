"""FedAvg in pfl-research. torchrun starts one process for each core."""

import itertools
import os
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from workload import from_arguments, now


class Clock(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends = [now()]

    def after_central_iteration(self, *arguments: Any, **keywords: Any) -> tuple[bool, Metrics]:
        self.ends.append(now())
        return False, Metrics()


class TrainingOnly(PyTorchModel):
    """pfl evaluates every client of its first round, whatever its settings."""

    def evaluate(self, *arguments: Any, **keywords: Any) -> Metrics:
        return Metrics()


if __name__ == "__main__":
    np.random.seed(0)
    work = from_arguments()
    network = work.model().train()
    network.loss = lambda inputs, labels: work.loss(network, inputs, labels)
    network.metrics = lambda inputs, labels: {}
    draws = itertools.cycle(client for cohort in work.cohorts for client in cohort)
    clients = FederatedDataset(lambda client: Dataset(work.client(client)), lambda: next(draws))
    clock = Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(len(work.cohorts), 10**9, len(work.cohorts[0]), None),
        SimulatedBackend(clients, None, [WeightByDatapoints()]),
        TrainingOnly(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=work.lr, local_batch_size=work.batch_size),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        work.report(network, clock.ends)
    if torch.distributed.is_initialized():  # otherwise gloo sometimes aborts at exit
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
