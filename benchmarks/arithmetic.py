"""The machine's matrix rate, and the arithmetic that raysim does in a round."""

import os
import time

import torch
from torch.utils.flop_counter import FlopCounterMode

from raysim.data.blocks import BlockReader, LocalBlocks
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.group_job import Broadcast, Member, TrainGroup
from raysim.engine.worker import Worker
from raysim.training.environment import isolated
from raysim.training.trees import to_device

SIDE = 1024


def matrix_rate(device: str) -> float:
    """Floating-point operations a second in float32 products: the best of one core, times the cores, or of the GPU."""
    torch.set_num_threads(1)
    side = SIDE if device == "cpu" else 8 * SIDE
    values, seconds = torch.randn(side, side, device=device), []
    for _ in range(40):
        began = time.perf_counter()
        (values @ values)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds) * ((os.cpu_count() or 1) if device == "cpu" else 1)


def operations_per_unit(experiment: Experiment, data: FederatedData) -> float:
    """In the products and convolutions that the run's path does, for each example or token of one typical client."""
    client = int(abs(data.clients.sizes - 16).argmin()) if experiment.setup.data.is_text else 0
    worker = Worker(experiment, BlockReader(LocalBlocks([data.clients]), 0))
    job = TrainGroup([Member(client, data.clients.index.client_span(client), None)], 1)
    shared = to_device(Broadcast(1, experiment.model.weights, None, False, False), worker.device)
    in_place = {torch.ops.aten.addmm_: lambda to, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with isolated(experiment.config.resources), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        weight = job.run(worker, shared, []).result.totals.weight
    return counter.get_total_flops() / weight
