"""A stored run's network as a module, with the final weights or those of a kept round.

A run stores only what it trained. Where it has a frozen base, as under LoRA, these functions take `base_start`, the
weights that the base came from, which `starts.find_base_start` finds.
"""

import safetensors.torch
from torch import nn

from raysim.core.errors import ConfigError, DataError
from raysim.core.weights import Weights
from raysim.models.building import build_seeded, load_some_tensors, load_tensors
from raysim.models.freezing import get_frozen_tensors
from raysim.models.frozen_base import describe_frozen_base
from raysim.models.starts import StartingWeights, read_weights
from raysim.models.transfer import load_starting_weights
from raysim.models.zoo import Builder, make_model_builder
from raysim.runs.checkpoints import Checkpoints
from raysim.runs.run_record import RunRecord
from raysim.training.flat_model import FlatModel


def load_final_model(run: RunRecord, base_start: StartingWeights | None) -> nn.Module:
    """Return the model in a finished run's `model.safetensors`."""
    module = _build_network(run)
    base_names = _load_base(run, module, base_start)
    file = run.directory.model_file
    try:
        load_tensors(module, safetensors.torch.load(run.directory.fetch_checked(file).read_bytes()), base_names)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise DataError(f"cannot load {file}: {error}") from None
    return module


def load_global_model(run: RunRecord, round_number: int, base_start: StartingWeights | None) -> nn.Module:
    """Return the server's model of a kept checkpoint, or of the best round."""
    module = build_with_frozen_values(run, base_start)
    return load_weights(module, read_global_weights(run, round_number))


def make_builder(run: RunRecord) -> Builder:
    """Return the constructor of the run's network."""
    record = run.record
    settings = run.model_settings
    configuration = record["model_configuration"]
    name = None  # a Hugging Face model is built from its configuration alone
    if not configuration:
        name = record["model"] or run.checked_config("model.name").model.name
    return make_model_builder(
        name, settings.norm, run.data, settings.trainable, configuration, record["habits"], settings
    )


def _build_network(run: RunRecord) -> nn.Module:
    """Return the run's network as its seed initialises it, in eval mode."""
    module = build_seeded(make_builder(run), run.settings["seed"], run.data)
    module.eval()
    return module


def build_with_frozen_values(run: RunRecord, base_start: StartingWeights | None) -> nn.Module:
    """Return the network with all that checkpoints leave out, ready for `load_weights`."""
    module = _build_network(run)
    base_names = _load_base(run, module, base_start)
    # Without a start and a base, the seed alone gives the frozen values.
    has_start = run.record["init"] or run.record.get("module")
    if (has_start or base_names) and get_frozen_tensors(module).keys() - base_names:
        load_some_tensors(module, read_weights(run.directory.fetch_checked(run.directory.frozen_file)))
    return module


def read_global_weights(run: RunRecord, round_number: int) -> Weights:
    """Return the server's weights of a kept checkpoint, or of the best round."""
    checkpoints = Checkpoints(run.directory.checkpoints)
    if round_number in checkpoints.rounds():
        run.directory.fetch_file(checkpoints.get_weights_file(round_number))
        return checkpoints.weights(round_number)
    run.directory.fetch_file(checkpoints.get_best_file(round_number))
    return checkpoints.read_best(round_number)


def load_weights(module: nn.Module, weights: Weights) -> nn.Module:
    """Load flat weights into a module, and return the module."""
    flat_model = FlatModel(module)
    if len(flat_model.flat) != len(weights.parameters):
        raise ConfigError(
            f"model.name: the model has {len(flat_model.flat):,} parameters, and the run's {len(weights.parameters):,}."
        )
    flat_model.load(weights)
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()  # as separate tensors, like any other model's
    return module


def _load_base(run: RunRecord, module: nn.Module, start: StartingWeights | None) -> frozenset[str]:
    """Load the frozen base, if there is one, and check that it is the run's. Return its tensors' names."""
    if not run.record["base"]:
        return frozenset()
    base = describe_frozen_base(module, load_starting_weights(start, module, run.data) if start else None)
    if base.fingerprint != run.record["base"]:
        raise DataError(
            f"model.init: {run.location} stores only what it trained, and {start.origin if start else 'the seed'} no "
            "longer gives the frozen base that it began on. Set model.init to a copy of that, or to an earlier "
            "revision as OWNER/NAME@REVISION. A random base needs the libraries' versions that run.json lists."
        )
    return base.names
