"""The timings of `gpu.py`: a round of FedAvg in raysim, in a plain loop, and in pfl-research if that is installed.

The plain loop and pfl have their data on the device beforehand, and PyTorch's fastest kernels. raysim has its defaults.
"""

import copy
import itertools
import os
import statistics
import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gpu_workloads import LORA, WORKLOADS, Bench, PeftClassifier
from torch import Tensor, nn
from torch.nn import functional

LR = 0.01
LEAST_SPEED_OVER_PFL = 3

Clients = list[tuple[Tensor, Tensor]]


def time_workload(name: str, bench: Bench) -> dict[str, Any]:
    workload = WORKLOADS[name]
    if bench.is_small:
        workload = workload._replace(clients=5, examples_per_client=4, batch_size=2)
    rounds = 2 if bench.is_small else 5
    sizes = [workload.examples_per_client] * workload.clients
    settings = {"rounds": rounds, "client": {"lr": LR, "batch_size": workload.batch_size}, "server.cohort": 1.0}
    if name == "lora":
        data, ids, labels = bench.write_texts(sizes)
        bert = bench.write_bert()
        run = bench.run(data, settings, {"model": {"name": bert, "lora": LORA}})
        module, inputs = PeftClassifier(bert), torch.from_numpy(ids)
    else:
        data, images, labels = bench.write_images(sizes, workload.image_shape)
        run = bench.run(data, settings, {"model": workload.model})
        module, inputs = run.model(0), run.preprocess(images)
    clients = list(zip(*(each.to(bench.device).split(sizes) for each in (inputs, torch.tensor(labels))), strict=True))

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # as in raysim
    seconds = {"raysim": _take_warm_median(run.metrics.seconds[1:].tolist())}
    peers = {"plain loop": _time_plain_loop} | ({"pfl": _time_pfl} if find_spec("pfl") else {})
    for peer, time_rounds in peers.items():
        own_module = copy.deepcopy(module).to(bench.device).train()
        seconds[peer] = _take_warm_median(
            np.diff(time_rounds(own_module, clients, workload.batch_size, rounds)).tolist()
        )
    speeds = {peer: seconds[peer] / seconds["raysim"] for peer in peers}
    misses_target = not bench.is_small and "pfl" in speeds and speeds["pfl"] < LEAST_SPEED_OVER_PFL
    return {
        "passed": not misses_target,
        "path": run.config.resources.path,
        "round_seconds": seconds,
        "speed_over": speeds,
    }


def _take_warm_median(seconds: list[float]) -> float:
    """The first rounds choose kernels and capture graphs."""
    return statistics.median(seconds[len(seconds) // 2 :])


def _read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time_plain_loop(module: nn.Module, clients: Clients, batch_size: int, rounds: int) -> list[float]:
    """Return the times at which the rounds begin and end."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    state = [tensor.detach() for tensor in (*trained, *module.buffers()) if tensor.is_floating_point()]
    optimizer = torch.optim.SGD(trained, LR)
    times = [_read_clock()]
    for _ in range(rounds):
        server = [tensor.clone() for tensor in state]
        mean = [torch.zeros_like(tensor) for tensor in state]
        for inputs, labels in clients:
            torch._foreach_copy_(state, server)
            for rows in torch.randperm(len(labels), device=labels.device).split(batch_size):
                optimizer.zero_grad()
                functional.cross_entropy(module(inputs[rows]), labels[rows]).backward()
                optimizer.step()
            torch._foreach_add_(mean, state, alpha=1 / len(clients))
        torch._foreach_copy_(state, mean)
        times.append(_read_clock())
    return times


def _time_pfl(module: Any, clients: Clients, batch_size: int, rounds: int) -> list[float]:
    os.environ["PFL_PYTORCH_DEVICE"] = clients[0][0].device.type
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    times = [_read_clock()]

    class Clock(TrainingProcessCallback):
        def after_central_iteration(self, *arguments: Any, **options: Any) -> tuple[bool, Metrics]:
            times.append(_read_clock())
            return False, Metrics()

    module.loss = lambda inputs, labels: functional.cross_entropy(module.train()(inputs), labels)
    module.metrics = lambda inputs, labels: {}
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    draws = itertools.cycle(range(len(clients)))
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, 10**9, len(clients), None),
        SimulatedBackend(FederatedDataset(lambda client: Dataset(clients[client]), lambda: next(draws)), None),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(trained, 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LR, local_batch_size=batch_size),
        NNEvalHyperParams(local_batch_size=batch_size),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    return times
