"""DP-SGD's kernel calls, for test_builds.py to replay."""

import numpy as np
import torch

from raysim.core.environment import CPU
from raysim.core.secrecy import Secret
from raysim.models.freezing import FROZEN_MARK
from raysim.training.compiled.clipped_network import ClippedNetwork
from raysim.training.compiled.noise import NoiseVector
from tests.training.compiled.networks import equipped, examples


def freeze_batch_norms(module):
    for layer in module.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            setattr(layer, FROZEN_MARK, True)
    return module


def record_a_clipped_sum(recording, module, shape, size):
    """The first example is left out, and the last keeps its whole gradient."""
    model_cache, weights = equipped(lambda: freeze_batch_norms(module), shape)
    network, block = model_cache.network, examples(shape, size).views[0]
    step = network.load(weights, network.packing.trained_size)
    fields = {"inputs": torch.from_numpy(block.inputs), "labels": torch.from_numpy(block.labels)}
    fields |= {"seeds": torch.arange(99 * size), "statistics": network._all_statistics}
    for name, values in fields.items():
        setattr(step, name, values.data_ptr())
    clipped = ClippedNetwork(network, network.all_names)
    plan = clipped.get_plan(size)
    plan.factors[:] = np.linspace(1, 0, size)[::-1]
    noise = NoiseVector(network.library, 1000 + size, torch.float32)
    noise.take_over(Secret.for_seed(size % 2).noise_generator(CPU, size), 0.5)
    programs = [plan.whole, plan.add_up, noise.source, noise.source]
    recording.add(programs, step, fields)
    for program in programs:
        program.run(step)
    assert clipped.total.isfinite().all() and np.isfinite(plan.squared_norms).all()
    recording.expected |= {recording.pointer(values): values.numpy() for values in (clipped.total, noise.values)}
    recording.expected[recording.pointer(plan.squared_norms)] = plan.squared_norms
