"""The machine's peak, and the arithmetic that raysim does in a round."""

import ctypes
import os
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from raysim.core.environment import CPU, isolated
from raysim.core.trees import to_device
from raysim.data.clients.blocks import BlockReader, LocalBlocks
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.work.client_jobs import CallGroup
from raysim.engine.work.messages import AlgorithmFunction, ClientCall, ModelVersion
from raysim.engine.work.worker import Worker
from raysim.training.compiled import library
from raysim.training.compiled.graph import BLOCK
from raysim.training.compiled.layers.convolution import Convolution
from raysim.training.compiled.layers.transposed_convolution import TransposedConvolution
from raysim.training.compiled.passes import Mode
from raysim.training.compiled.program import Call

SIDE = 8192
_DENSE_KERNELS = ("convolve", "convolve_backward", "convolve_winograd_tiles", "convolve_winograd_tiles_backward")


class Counter(TorchDispatchMode):
    """PyTorch's own counter follows modules, which `autograd.grad` does not allow."""

    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **kwargs or {})
        name = torch.ops.aten.addmm if function.overloadpacket is torch.ops.aten.addmm_ else function.overloadpacket
        if name in flop_registry:
            self.total += flop_registry[name](*args, **kwargs or {}, out_val=result)
        return result


def peak_rate(device: str) -> float:
    """Floating-point operations a second in float32: of the GPU's products, or of all the cores' multiply-adds."""
    if device == "cuda":
        values = torch.randn(SIDE, SIDE, device=device)
        return 2 * SIDE**3 / _least_seconds(lambda: (values @ values)[0, 0].item())
    keep_busy, turns = library.load_kernels("float").keep_busy, ctypes.c_int64(5_000_000)
    keep_busy.restype = ctypes.c_int64
    return keep_busy(turns) / _least_seconds(lambda: keep_busy(turns)) * (os.cpu_count() or 1)


def _least_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=40))


def _count_compiled_operations(experiment: Experiment) -> float:
    """Return one example's operations, without Winograd's transforms and without the sparse backward pass."""
    network = experiment.model.model_cache(experiment.setup, CPU).network
    plan = network.plan(Mode(experiment.config.client.batch_size, network.all_names))
    multiplications = sum(_count_multiplications(call) for call in plan.whole.calls if call.kernel in _DENSE_KERNELS)
    for layer in network.graph.layers:
        if not isinstance(layer, Convolution | TransposedConvolution):
            multiplications += 3 * layer.multiplications
    return 2 * multiplications


def _count_multiplications(call: Call) -> int:
    """Return those that a call of a dense convolution's kernel does for one example."""
    _, output, input_channels, *rest = call.arguments
    table_position = next(position for position, value in enumerate(rest) if isinstance(value, np.ndarray))
    table, _, *sides = rest[table_position:]
    if "tiles" in call.kernel:
        tile_side, filter_side = sides[:2]
        pixel_pairs = len(table) * (tile_side + filter_side - 1) ** 2
    else:
        pixel_pairs = table[:, 1] @ (table[:, 2:] >= 0).sum(axis=1)
    products = 1
    if call.kernel.endswith("backward"):
        _, input_gradient, _, _, weight_gradient = rest[:5]
        products = sum(gradient is not None for gradient in (input_gradient, weight_gradient))
    return products * int(pixel_pairs) * input_channels * output.blocks * BLOCK


def operations_per_unit(experiment: Experiment, data: FederatedData) -> float:
    """In the products and convolutions that the run's path does, for each example or token of one typical client."""
    if experiment.model.graph:
        return _count_compiled_operations(experiment)
    if experiment.config.resources.path == "compiled_low_rank":
        # About three products for each matrix, but for the first, whose input needs no gradient.
        module = experiment.model.build()
        sizes = [parameter.numel() for parameter in module.parameters() if parameter.ndim == 2]
        return 2 * (3 * sum(sizes) - sizes[0])
    client = int(abs(data.clients.sizes - 16).argmin()) if experiment.setup.data.is_text else 0
    worker = Worker(experiment, BlockReader(LocalBlocks([data.clients]), 0))
    job = CallGroup([client], data.clients.index.client_spans([client]), [1.0], [0], [0], {}, 1)
    function = AlgorithmFunction.of(experiment.algorithm.train_client, experiment.algorithm)
    shared = to_device(
        ClientCall(1, function, "global", {0: ModelVersion(experiment.model.weights, sent_in=1)}), worker.device
    )
    with isolated(experiment.config.resources), Counter() as counter:
        weight = job.run(worker, shared, []).result.results.update_sums["server"].weight
    return counter.total / weight
