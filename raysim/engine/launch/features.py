"""Reusing features: the frozen body's outputs replace the inputs in the data, and the head replaces the model."""

import copy
import hashlib
import json
import logging
import time
from collections import OrderedDict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from raysim.algorithms.messages import GLOBAL_MODEL
from raysim.core.environment import isolated
from raysim.core.files import cache_folder, ensure_cached_file
from raysim.core.trees import map_tensors
from raysim.core.versions import get_installed_versions
from raysim.data.caching.frozen_features import FrozenFeatures
from raysim.data.clients.layout import Block, DataLayout
from raysim.data.description import Description
from raysim.data.federated import FederatedData
from raysim.engine.experiment import Experiment
from raysim.engine.transport.backend import Backend
from raysim.engine.work.feature_job import BATCH, ComputeFeatures
from raysim.models.freezing import make_sample_input
from raysim.models.introspection import features
from raysim.models.transfer import fingerprint_tensors
from raysim.storage import usercode
from raysim.training.flat_model import FlatModel
from raysim.training.model_spec import ModelSpec

log = logging.getLogger("raysim")

_EXAMPLES_A_JOB = 8 * BATCH
_SECONDS_BETWEEN_REPORTS = 30


def transform_to_features(data: FederatedData, experiment: Experiment, backend: Backend) -> FederatedData:
    """Return the data with each example's features for its input. The workers compute those that are not cached."""
    rows = np.unique(np.concatenate([layout.rows for layout in data.layouts]))
    examples = DataLayout.pooled(data.clients.data, rows)
    cache_file = cache_folder() / f"features-{_compute_cache_key(experiment, examples)}.npy"
    cache_file = ensure_cached_file(cache_file, partial(_write_features, experiment, data, examples, backend))
    decoded = FrozenFeatures.of(examples.data, cache_file, rows)
    inputs = experiment.setup.data
    unscaled_vectors = Description(
        decoded.input_shape, inputs.num_classes, inputs.classes, scale=1.0, mean=[0.0], std=[1.0], kind="vector"
    )
    return replace(data.with_layouts(partial(replace, data=decoded)), description=unscaled_vectors)


def restrict_to_head(experiment: Experiment, feature_data: FederatedData) -> Experiment:
    """Return the experiment that trains on the features. Its weights are the whole one's, since only the head trains.

    The method and the stages stay as they were built for the whole model, whose layers they may name.
    """
    algorithm = copy.copy(experiment.algorithm)
    algorithm.setup = replace(experiment.setup, data=feature_data.description)
    clients = feature_data.clients
    first_example = clients.gather_spans([clients.index.span(0, 1)])
    count = len(experiment.sample.labels)
    return replace(
        experiment,
        algorithm=algorithm,
        models={GLOBAL_MODEL: _specify_head(experiment, feature_data.description.input_shape[0])},
        sample=Block(np.repeat(first_example.inputs, count, 0), np.repeat(first_example.labels, count, 0)),
        public=feature_data.public.index if feature_data.public else None,
    )


def _specify_head(experiment: Experiment, inputs: int) -> ModelSpec:
    model = experiment.model
    weight, *biases = FlatModel(model.module(experiment.setup)).slots
    layer_name = weight.name.rpartition(".")[0]
    outputs = len(model.weights.parameters) // (inputs + len(biases))
    return ModelSpec(
        build=partial(_build_head, layer_name, inputs, outputs, has_bias=bool(biases)),
        weights=model.weights,
        frozen={},
        configuration=None,
        transfer=model.transfer,
        input_type=torch.float32,
        is_built_in=True,
    )


def _build_head(name: str, inputs: int, outputs: int, has_bias: bool) -> nn.Module:
    """Return a linear layer, nested so that it has the name that it has in the whole model."""
    module: nn.Module = nn.Linear(inputs, outputs, has_bias)
    for attribute in reversed(name.split(".")):
        module = nn.Sequential(OrderedDict({attribute: module}))
    return module


def _compute_cache_key(experiment: Experiment, examples: DataLayout) -> str:
    """Return a digest of what decides the features. The seed is left out, so that a study's runs share them."""
    config = experiment.config
    model = experiment.model
    resources = config.resources
    inputs = [
        examples.index.layout,
        asdict(experiment.setup.data),
        fingerprint_tensors(model.frozen),
        model.configuration,
    ]
    # An object has no text to tell its versions apart.
    name = time.time_ns() if "model.name" in config.python_objects() else config.model.name
    code = list(usercode.digest_files({"model.name": config.model.name}).values())
    if not (model.is_built_in or model.configuration):  # its code may depend on more than its files
        code.append(hashlib.sha256(_compute_probe_features(experiment).numpy().tobytes()).hexdigest())
    versions = get_installed_versions() | {"cuda": torch.version.cuda}
    numerics = [resources.device, resources.threads, resources.precision, resources.deterministic, versions]
    return hashlib.sha256(json.dumps([inputs, name, config.model.norm, code, numerics]).encode()).hexdigest()[:32]


@torch.no_grad()
def _compute_probe_features(experiment: Experiment) -> Tensor:
    """Return the features of two made-up examples, which are the same whatever the seed."""
    with isolated(experiment.config.resources):
        module = experiment.model.module(experiment.setup)
        module.eval()
        inputs = map_tensors(_make_ramp_like, make_sample_input(module, experiment.setup.data))
        return features(module, inputs)[1]


def _make_ramp_like(zeros: Tensor) -> Tensor:
    if not zeros.is_floating_point():
        return zeros
    return torch.linspace(-1, 1, zeros.numel()).view_as(zeros).to(zeros)


def _write_features(
    experiment: Experiment, data: FederatedData, examples: DataLayout, backend: Backend, target: Path
) -> None:
    """Have the workers compute the features of these examples, and write them as one array."""
    count = len(examples.rows)
    log.info("Computing the features of %s examples; later runs read them from the cache.", f"{count:,}")
    starts = range(0, count, _EXAMPLES_A_JOB)
    jobs = [ComputeFeatures(examples.index.span(start, min(start + _EXAMPLES_A_JOB, count))) for start in starts]
    pooled_data = replace(data, clients=examples, evaluation={}, personal={}, public=None, changes=None)
    array = None
    last_report = time.monotonic()
    with backend.pool(replace(experiment, public=None), pooled_data, len(jobs)) as pool:
        for job, outcome in zip(jobs, pool.map(jobs, len(jobs), experiment.model.weights), strict=True):
            if array is None:  # only now is the width known
                array = np.lib.format.open_memmap(target, "w+", np.float32, (count, outcome.result.shape[1]))
            array[job.span.start : job.span.stop] = outcome.result
            if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
                log.info("Features: %d%% done.", 100 * job.span.stop // count)
                last_report = time.monotonic()
    assert array is not None
    array.flush()
